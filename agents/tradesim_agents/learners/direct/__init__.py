"""`--algo direct`: the net Sharpe ratio, climbed by gradient through a ledger that can be differentiated."""
