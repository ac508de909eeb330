"""Hold the sample's two strongest symbols each month, from one account."""

import tradesim

closes = tradesim.load_bars().pivot(index="timestamp", columns="symbol", values="close")
leaders = closes.pct_change(60, fill_method=None).rank(axis=1, ascending=False) <= 2
result = tradesim.backtest(policy=leaders / 2, portfolio=True, rebalance="1mo", fee_bps=2)
print(result.verdict, result.metrics["sharpe"])
print(result.weights.tail(1))
