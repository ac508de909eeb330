"""vectorbt and backtesting.py, replaying the `target` column or a table of weights at next opens, with fees."""

import time

import numpy as np
import workloads as w


def vectorbt(bars, engine):
    import vectorbt as vbt

    vbt.settings["engine"], table = engine, w.indexed(bars)
    held = table["target"].shift(fill_value=0)
    sizes = held.where(held.diff() != 0).to_numpy()  # NaN is no order, which is its fast path

    def work():
        terms = {"price": table["open"], "fees": w.FEE, "init_cash": w.CASH, "freq": "1min"}
        return vbt.Portfolio.from_orders(table["close"], sizes, size_type="targetamount", **terms).value()

    return {"rate": w.median_rate(work, len(table)), "equity": float(work().iloc[-1])}


def vectorbt_weights(bars, engine):
    import vectorbt as vbt

    vbt.settings["engine"], (table, weights) = engine, w.panel(bars)
    opens, closes = (table.pivot(index="timestamp", columns="symbol", values=name) for name in ("open", "close"))
    sizes, terms = weights.shift(), {"price": opens, "val_price": opens, "fees": w.FEE, "init_cash": w.CASH}

    def work():
        return vbt.Portfolio.from_orders(closes, sizes, size_type="targetpercent", cash_sharing=True, **terms).value()

    return {"rate": w.median_rate(work, len(table)), "weights_equity": float(work().iloc[-1])}


def backtesting(bars):
    from backtesting import Backtest, Strategy

    table = w.indexed(bars)
    orders = np.diff(table["target"], prepend=0).astype(int).tolist()

    class Follow(Strategy):
        def init(self):
            self.sizes = iter(orders[1:])  # it first calls `next` on the second bar

        def next(self):
            if size := next(self.sizes):
                (self.buy if size > 0 else self.sell)(size=abs(size))

    test = Backtest(table[w.OHLCV].rename(columns=str.title), Follow, cash=w.CASH, commission=w.FEE)
    began = time.perf_counter()
    equity = float(test.run()["Equity Final [$]"])
    return {"rate": len(table) / (time.perf_counter() - began), "equity": equity}


w.serve(vectorbt, vectorbt_weights, backtesting)
