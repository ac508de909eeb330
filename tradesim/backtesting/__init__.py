"""Runs a policy over bars, and records its equity, holdings and fills. Nothing here loads torch."""
