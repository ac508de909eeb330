"""The registry on disk."""
