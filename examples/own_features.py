"""Give the agent a feature of your own: any column whose name begins with feature_."""

import tradesim
import tradesim_agents

bars = tradesim.load_bars()  # the sample; give a path for your own
closes = bars.groupby("symbol", observed=True)["close"]
# A row may use only its own bar and earlier ones.
bars["feature_stretch"] = bars["close"] / closes.transform(lambda close: close.rolling(50).mean()) - 1

run = tradesim_agents.train(bars, algo="forecast", fee_bps=2, out="runs/own-features", overwrite=True)
print(run.verdict, run.metrics["total_return"])
