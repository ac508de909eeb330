"""Bars as they arrive: read from files and pipes, and admitted once they can be trusted."""
