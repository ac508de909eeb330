"""Fits the forecast of the next return that learners start from, chooses its band rule, and attaches it to a market.

`attach` is the way in. The simulator's `tradesim.market.forecast` only evaluates the result.
"""
