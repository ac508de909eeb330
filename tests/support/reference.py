"""A slow ledger of every market rule in plain Python, written from docs/market.md and not from the engine.

It shares no code with tradesim. Bars are a list of dicts, and settings are a dict with tradesim's names.
"""

import math
from dataclasses import dataclass
from types import SimpleNamespace

DEFAULTS = {
    "cash": 10_000.0,
    "sizing": "equity",
    "no_trade_band": 0.0,
    "fee_bps": 5.0,
    "fee_per_unit": 0.0,
    "fee_fixed": 0.0,
    "spread_bps": 0.0,
    "slippage_bps": 0.0,
    "impact_bps": 0.0,
    "borrow_bps_per_day": 0.0,
    "interest_bps_per_day": 0.0,
    "multiplier": 1.0,
    "lot_size": None,
    "tick_size": None,
    "maintenance_margin": 0.0,
    "stop_loss": None,
    "take_profit": None,
    "trailing_stop": None,
    "max_drawdown": None,
    "vol_target": None,
    "max_leverage": None,
    "loss_aversion": 1.5,
    "halts": True,
}
PRICES = ("open", "high", "low", "close")
WEIGHTS = {"v6": 1.0, "pnl": 0.0, "drawdown": 0.0, "ruin": 0.0, "sharpe": 0.0}
ROUNDING = 1e-9  # 0.3 / 0.1 is three lots, although it comes out as 2.9999999999999996


@dataclass
class Fill:
    bar: int
    units: float
    price: float
    fee: float
    reason: str


def sign(x):
    return (x > 0) - (x < 0)


def known(value):
    return value is not None and not math.isnan(value)


def average_true_ranges(bars):
    ranges, averages = [], []
    for t, bar in enumerate(bars):
        prices = [bar["high"], bar["low"]] + ([bars[t - 1]["close"]] if t else [])
        ranges.append(max(prices) - min(prices))
        averages.append(sum(ranges) / len(ranges) if t < 14 else (13 * averages[-1] + ranges[-1]) / 14)
    return averages


def volatility(atr, close):
    return max(atr / abs(close), 1e-4) if close else math.inf


def is_halt(bars, t):
    prices, before = [bars[t][name] for name in PRICES], bars[t - 1]
    still = prices in ([before["close"]] * 4, [before[name] for name in PRICES])
    return still and not bars[t].get("volume") and any(earlier.get("volume") for earlier in bars[:t])


def yearly_volatility(bars, t):
    """It is for bars without a suspension of more than ten days."""
    bars = [bars[k] for k in range(t + 1) if not is_halt(bars, k)]
    t = len(bars) - 1
    if t < 20:
        return None
    variances = []
    for days in (28, 112):
        ages = [(bars[t]["timestamp"] - bar["timestamp"]).total_seconds() / 86_400 for bar in bars[: t + 1]]
        start = min(next(k for k, age in enumerate(ages) if age <= days), t - 20)
        squares = sum((bars[k]["close"] / bars[k - 1]["close"] - 1) ** 2 for k in range(start + 1, t + 1))
        variances.append(squares * 365.25 / ages[start])
    return math.sqrt(sum(variances) / 2)


def v6(segment_return, vol, bars_held, loss_aversion=1.5):
    x = 10 * segment_return / (vol * math.sqrt(max(bars_held, 1)))
    return 10 * math.tanh((x * loss_aversion if x < 0 else x) / 10)


def squash(change, vol):
    return 100 * math.tanh(10 * change / vol / 100)


class Ledger:
    """One episode, whose first decision is at the close of bar `start`."""

    def __init__(self, bars, settings, start=0):
        self.bars, self.t = bars, start
        self.rules = SimpleNamespace(**DEFAULTS | settings)
        self.weights = WEIGHTS | settings.get("reward", {})
        self.moments = 0.0, 0.5
        self.atr = average_true_ranges(bars)
        self.cash = self.peak = self.rules.cash
        self.units = self.target = self.entry = self.best = 0.0
        self.deepest = self.shortfall = self.costs = self.financing = 0.0
        self.segment = None
        self.ruined = self.terminated = False
        self.equity, self.held, self.rewards, self.fills = [self.cash], [0.0], [], []

    def worth(self, price):
        return self.cash + self.units * self.rules.multiplier * price

    def step(self, target, last=False):
        before = self.bars[self.t]
        self.vol = volatility(self.atr[self.t], before["close"])
        self.leverage, self.cap = 1.0, self.rules.max_leverage or (10 if self.rules.vol_target else math.inf)
        if self.rules.vol_target:
            yearly = yearly_volatility(self.bars, self.t)
            self.leverage = yearly and self.rules.vol_target / yearly
            largest = max(map(abs, getattr(self.rules, "positions", [1])))
            self.vol *= min(self.leverage, self.cap / largest) if yearly else 1
        self.t += 1
        self.scored = 0.0
        bar = self.bars[self.t]
        self.pay_carry(before, bar)
        self.halted = self.rules.halts and is_halt(self.bars, self.t)
        if not self.halted and self.leverage:
            self.at_the_open(self.wanted_target(target), bar["open"])
        if known(bar.get("funding_rate")) and (self.halted or not (self.units and self.reached_at(bar["open"]))):
            self.finance(self.units * self.rules.multiplier * abs(bar["open"]) * bar["funding_rate"])
        if self.units and not self.halted:
            self.inside_the_bar(bar)
        self.at_the_close(bar["close"], last)

    def finance(self, amount):
        self.cash -= amount
        self.financing += amount

    def pay_carry(self, before, bar):
        days = (bar["timestamp"] - before["timestamp"]).total_seconds() / 86_400
        short = max(-self.units, 0) * self.rules.multiplier * abs(before["close"])
        borrowed = max(-self.cash, 0)
        self.finance(days * (self.rules.borrow_bps_per_day * short + self.rules.interest_bps_per_day * borrowed) / 1e4)

    def wanted_target(self, target):
        return self.target if target != 0 and abs(target - self.target) <= self.rules.no_trade_band else target

    def at_the_open(self, target, quote):
        only_resizes = self.units != 0 and sign(target) == sign(self.units)
        dropped = self.worth(quote) <= 0 or (only_resizes and self.reached_at(quote))
        if target != self.target and not dropped:
            self.order(target, quote)
        elif not dropped:
            exact, wanted = self.size(target, quote)
            too_large = abs(self.units * quote) * self.rules.multiplier / self.worth(quote) > 1.01 * self.cap
            if too_large or (self.rules.vol_target and abs(self.units - exact) > 0.2 * abs(exact)):
                self.trade(wanted, quote, "resize")

    def size(self, target, quote):
        """In units, before and after rounding to lots."""
        rules, whole = self.rules, self.worth(quote) / (quote * self.rules.multiplier)
        exact = target if rules.sizing == "units" else target * self.leverage * whole
        exact = sign(exact) * min(abs(exact), self.cap * abs(whole))
        lots = rules.lot_size and math.floor(abs(exact) / rules.lot_size + ROUNDING)
        wanted = sign(exact) * lots * rules.lot_size if rules.lot_size else exact
        value = abs((wanted - self.units) * quote) * rules.multiplier
        closes = self.units and sign(wanted) != sign(self.units)
        too_small = rules.sizing == "equity" and value < 5 * rules.fee_fixed and not closes
        return exact, self.units if too_small else wanted

    def order(self, target, quote):
        equity, (_, wanted) = self.worth(quote), self.size(target, quote)
        change = wanted - self.units
        reducing = min(abs(change), abs(self.units)) if sign(change) == -sign(self.units) else 0.0
        cost = self.trade(wanted, quote, "order")
        boundary = equity - (cost * reducing / abs(change) if change else 0.0)
        self.close_segment(boundary)
        self.target = target
        if target and boundary > 0:
            self.segment = SimpleNamespace(start=boundary, bars=0)

    def fill_price(self, change, quote):
        rules, bar = self.rules, self.bars[self.t]
        spread = bar["spread_bps"] if known(bar.get("spread_bps")) else rules.spread_bps
        volumes = [earlier["volume"] for earlier in self.bars[: self.t] if earlier.get("volume", 0) > 0]
        impact = rules.impact_bps * math.sqrt(abs(change) / volumes[-1]) if volumes else 0.0
        price = quote + sign(change) * abs(quote) * min(spread / 2 + rules.slippage_bps + impact, 1e4) / 1e4
        if rules.tick_size:
            price = sign(change) * math.ceil(sign(change) * price / rules.tick_size - ROUNDING) * rules.tick_size
        return price

    def trade(self, wanted, quote, reason):
        """Returns what the trade cost: its fee, and its distance from the quote."""
        rules, change = self.rules, wanted - self.units
        if change == 0:
            return 0.0
        price = self.fill_price(change, quote)
        fee = abs(change * price) * rules.multiplier * rules.fee_bps / 1e4
        fee += abs(change) * rules.fee_per_unit + rules.fee_fixed
        if sign(wanted) != sign(self.units):
            self.entry = self.best = price
        elif abs(wanted) > abs(self.units):
            self.entry = (self.entry * self.units + price * change) / wanted
        self.cash -= change * rules.multiplier * price + fee
        self.units = wanted
        self.fills.append(Fill(self.t, change, price, fee, reason))
        cost = fee + change * rules.multiplier * (price - quote)
        self.costs += cost
        return cost

    def levels_against(self):
        """The prices at which the position is closed, by reason."""
        rules, side, size = self.rules, sign(self.units), self.units * self.rules.multiplier
        levels = {"ruin": -self.cash / size}
        if rules.maintenance_margin:
            # cash + size × p = margin × |size × p|, where p has the sign of the level of ruin.
            levels["margin"] = -self.cash / (size - rules.maintenance_margin * abs(size) * sign(levels["ruin"]))
        if rules.stop_loss:
            levels["stop_loss"] = self.entry - side * rules.stop_loss * abs(self.entry)
        if rules.trailing_stop:
            levels["trailing_stop"] = self.trail(self.best)
        return levels

    def trail(self, best):
        return best - sign(self.units) * self.rules.trailing_stop * abs(best)

    def profit_level(self):
        side = sign(self.units)
        return (
            self.entry + side * self.rules.take_profit * abs(self.entry) if self.rules.take_profit else side * math.inf
        )

    def nearest_level(self):
        return max(self.levels_against().items(), key=lambda item: sign(self.units) * item[1])

    def reached_at(self, price):
        side, (reason, level) = sign(self.units), self.nearest_level()
        if side * price <= side * level:
            return reason
        return "take_profit" if side * price >= side * self.profit_level() else None

    def inside_the_bar(self, bar):
        side = sign(self.units)
        worst, best = (bar["low"], bar["high"]) if side > 0 else (bar["high"], bar["low"])
        self.best = side * max(side * self.best, side * bar["open"])
        reason, level = self.nearest_level()
        if at_once := self.reached_at(bar["open"]):
            self.force_exit(bar["open"], "ruin" if self.worth(bar["open"]) <= 0 else at_once)
        elif side * worst <= side * level:
            self.force_exit(level, reason)
        elif side * best >= side * self.profit_level():
            self.force_exit(self.profit_level(), "take_profit")
        else:
            self.best = side * max(side * self.best, side * best)
            if self.rules.trailing_stop and side * bar["close"] <= side * self.trail(self.best):
                self.force_exit(bar["close"], "trailing_stop")

    def force_exit(self, quote, reason):
        self.trade(0.0, quote, reason)
        self.target = 0.0
        if reason == "ruin" or self.cash <= 0:
            self.shortfall += max(-self.cash, 0.0)
            self.cash, self.ruined = 0.0, True
        self.close_segment(self.cash)

    def close_segment(self, equity):
        if self.segment:
            gain = max(equity, 0.0) / self.segment.start - 1
            self.scored += v6(gain, self.vol, self.segment.bars, self.rules.loss_aversion)
        self.segment = None

    def at_the_close(self, close, last):
        self.peak = max(self.peak, self.worth(close))
        limit = self.rules.max_drawdown
        if self.worth(close) <= 0:
            self.force_exit(close, "ruin")
        elif limit and not self.halted and self.worth(close) <= self.peak * (1 - limit):
            self.force_exit(close, "max_drawdown")
            self.terminated = True
        self.terminated |= self.ruined
        equity = self.worth(close)
        if self.segment:
            self.segment.bars += 1
        if last:
            self.close_segment(equity)
        deepest = max(self.deepest, 1 - equity / self.peak)
        move, (mean, square) = max(min((equity / self.equity[-1] - 1) / self.vol, 100), -100), self.moments
        self.moments = mean + (move - mean) / 64, square + (move**2 - square) / 64
        square += 0.01
        terms = {
            "sharpe": squash((square * (move - mean) - mean * (move**2 - square) / 2) / (square - mean**2) ** 1.5, 1),
            "v6": self.scored,
            "pnl": squash(equity / self.equity[-1] - 1, self.vol),
            "drawdown": -squash(deepest - self.deepest, self.vol),
            "ruin": -float(self.ruined),
        }
        self.deepest = deepest
        self.rewards.append(sum(self.weights[name] * term for name, term in terms.items()))
        self.equity.append(equity)
        self.held.append(self.units)


def play(bars, targets, start=0, **settings):
    """One episode: targets[k] is decided at the close of bar start + k. It stops early when terminated."""
    ledger = Ledger(bars, settings, start)
    targets = list(targets)[: len(bars) - 1 - start]
    for k, target in enumerate(targets):
        ledger.step(float(target), last=k == len(targets) - 1)
        if ledger.terminated:
            break
    return ledger
