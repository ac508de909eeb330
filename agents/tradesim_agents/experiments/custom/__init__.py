"""Custom models, given as `fit=`. Each is fitted in a worker, and only the decisions that it then makes are kept."""
