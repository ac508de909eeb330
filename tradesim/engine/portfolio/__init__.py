"""Simulates a portfolio, in which many symbols share one account, with target weights, shared limits and one margin."""
