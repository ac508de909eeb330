"""Live trading: a real account that follows the book of paper trading. The manual describes it.

A `session` hands a venue's bars, from the `feed`, to the same runner as paper trading. Once a decision is committed,
the `follower` works out what the book will hold at the venue's current prices, and `sizing` scales that to the real
money. The `desk` then sends orders through one of the `brokers`, and keeps its `records` of them.
"""
