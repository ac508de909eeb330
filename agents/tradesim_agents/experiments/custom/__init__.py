"""`fit=`: the user's own model, fitted in a worker. Only what it then decides is kept."""
