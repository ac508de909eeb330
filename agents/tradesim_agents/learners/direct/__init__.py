"""`--algo direct`: maximises the Sharpe ratio after costs, by gradient ascent through a differentiable backtest."""
