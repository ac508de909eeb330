"""Saved runs and policies, backtests and their statistics. Nothing here loads torch."""
