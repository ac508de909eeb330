"""backtesting.py, holding one unit by the `target` column with limit orders or ATR stops. It gives its trades."""

import numpy as np
import pandas as pd
import workloads as w
from backtesting import Backtest, Strategy


def trades(bars, limit_bps=None, stop_atr=None, take_profit_atr=None):
    table = w.indexed(bars)
    before = table["close"].shift().fillna(table["close"])
    ranges = np.maximum(table["high"], before) - np.minimum(table["low"], before)
    atr = pd.concat([ranges[:14].expanding().mean()[-1:], ranges[14:]]).ewm(alpha=1 / 14, adjust=False).mean()
    atr, targets = np.r_[np.full(13, np.nan), atr], table["target"].to_numpy()

    class Follow(Strategy):
        def init(self):
            pass

        def next(self):
            at, close = len(self.data) - 1, self.data.Close[-1]
            for order in self.orders:
                if not order.is_contingent:
                    order.cancel()
            if not (size := int(targets[at] - self.position.size)):
                return
            for trade in self.trades:  # or it would let a level inside the next bar come before this order at its open
                trade.sl = trade.tp = None
            side, terms = np.sign(size), {}
            if limit_bps is not None:
                terms["limit"] = close * (1 - side * limit_bps / 1e4)
            if stop_atr and targets[at]:  # its levels are prices, set before the fill, so it is told the next open
                entry = table["open"].iloc[min(at + 1, len(table) - 1)]
                terms |= {"sl": entry - side * stop_atr * atr[at], "tp": entry + side * take_profit_atr * atr[at]}
            order = (self.buy if size > 0 else self.sell)(size=abs(size), limit=terms.get("limit"))
            order._replace(sl_price=terms.get("sl"), tp_price=terms.get("tp"))  # past a check against the close

    found = Backtest(table[w.OHLCV].rename(columns=str.title), Follow, cash=1e9).run()["_trades"]
    return found[["EntryBar", "ExitBar", "Size", "EntryPrice", "ExitPrice"]].to_numpy().tolist()


w.serve(trades)
