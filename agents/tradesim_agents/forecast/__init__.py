"""Fits the return forecast that learners start from, chooses a no-trade band for it, and adds it to a simulation.

The entry points are in `attach.py`. The simulator's `tradesim.market.forecast` only evaluates a fitted forecast.
"""
