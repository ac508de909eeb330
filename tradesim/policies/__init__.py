"""What decides: the `Actor`, the one compiled forward pass, and saved policies. Nothing here loads torch."""
