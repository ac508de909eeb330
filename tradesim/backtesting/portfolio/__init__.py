"""A portfolio's side of a backtest: the user's weights, the baselines, the replay and its figures."""
