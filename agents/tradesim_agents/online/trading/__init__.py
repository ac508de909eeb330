"""The trading loop, and its two specialisations: an account for each symbol, or one account for a portfolio."""
