"""One training run: its settings, its loop, its checkpoints and its test."""
