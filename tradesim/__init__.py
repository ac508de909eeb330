"""A compiled trading simulator: `load_bars`, `backtest` and the Gymnasium env `tradesim/Trading-v0`."""
