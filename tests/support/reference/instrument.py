"""One symbol's bars and settings: when it can trade, what an order costs, and how volatile it is."""

import math
from datetime import timedelta
from types import SimpleNamespace

DEFAULTS = {
    "cash": 10_000.0,
    "positions": (-1, 0, 1),
    "sizing": "equity",
    "no_trade_band": 0.0,
    "fee_bps": 5.0,
    "maker_fee_bps": None,
    "fee_per_unit": 0.0,
    "fee_fixed": 0.0,
    "fee_min": 0.0,
    "spread_bps": 0.0,
    "slippage_bps": 0.0,
    "slippage_ticks": 0.0,
    "impact_bps": 0.0,
    "borrow_bps_per_day": 0.0,
    "interest_bps_per_day": 0.0,
    "multiplier": 1.0,
    "futures": None,
    "lot_size": None,
    "tick_size": None,
    "price_limit": None,
    "maintenance_margin": 0.0,
    "stop_loss": None,
    "take_profit": None,
    "trailing_stop": None,
    "stop_atr": None,
    "take_profit_atr": None,
    "max_drawdown": None,
    "vol_target": None,
    "max_leverage": None,
    "halts": True,
    "session": None,
    "flat_overnight": False,
    "limit_bps": None,
    "max_volume_share": None,
    "cash_account": False,
    "risk_free": 0.0,
    "rebalance": 1,
    "max_gross": 1.0,
    "max_weight": None,
    "long_only": False,
    "loss_aversion": 1.5,
    "reward": {},
}
PRICES = ("open", "high", "low", "close")
BPS = 1e4
DAYS_IN_YEAR = 365.25
ATR_BARS = 14
MIN_VOL = 1e-4
MIN_RETURNS = 20  # for an estimate of volatility
ROUNDING = 1e-9  # 0.3 / 0.1 is three lots, although it comes out as 2.9999999999999996


def sign(number):
    return int(number > 0) - int(number < 0)


def days_between(earlier, later):
    return (later - earlier) / timedelta(days=1)


def volatility(atr, close):
    """Return the reward's unit of volatility."""
    return max(atr / abs(close), MIN_VOL) if close else math.inf


def rules_from(settings, symbol=None):
    """Return the settings that apply to a symbol, with defaults filled in, as attributes."""
    return SimpleNamespace(**DEFAULTS | settings | settings.get("per_symbol", {}).get(symbol, {}))


class Instrument:
    """Answers questions about one symbol. Every `t` is an index into its own bars."""

    def __init__(self, bars, settings, symbol=None):
        self.bars = bars
        self.symbol = symbol
        self.rules = rules_from(settings, symbol)
        self.halted = [self._is_halt(t) for t in range(len(bars))]

    def column(self, name, t, default=0.0):
        """Return an optional column's value in a bar, or the default if it is absent or blank."""
        value = self.bars[t].get(name)
        return default if value is None or math.isnan(value) else value

    @property
    def is_future(self):
        rules = self.rules
        if rules.futures is not None:
            return rules.futures
        looks_like_one = rules.multiplier != 1 or "contract" in self.bars[0] or "funding_rate" in self.bars[0]
        return looks_like_one and not rules.cash_account

    @property
    def leverage_cap(self):
        return self.rules.max_leverage or (10 if self.rules.vol_target else math.inf)

    # Dividends, splits and rolls

    def rolls(self, t):
        return t > 0 and self.bars[t].get("contract") != self.bars[t - 1].get("contract")

    def price_ratio(self, t):
        """Return the factor that restates a price from before bar `t` in that bar's terms."""
        close = self.bars[t - 1]["close"]
        if self.rolls(t):
            return self.bars[t]["open"] / close
        split = self.column("split", t, 1.0)
        dividend = self.column("dividend", t)
        return 1 / split - (dividend / close if dividend else 0.0)

    def previous_close(self, t):
        """Return the close before bar `t`, restated for any dividend, split or roll in between."""
        return self.bars[t - 1]["close"] * self.price_ratio(t)

    # When it trades

    def _is_halt(self, t):
        if self.column("volume", t) or not any(self.column("volume", earlier) for earlier in range(t)):
            return False
        prices = [self.bars[t][name] for name in PRICES]
        before = self.bars[t - 1]
        return prices in ([before["close"]] * 4, [before[name] for name in PRICES])

    def session_day(self, time):
        """Return the date on which the session that holds this time began, or None if it is outside the hours."""
        opens, closes = (
            timedelta(hours=int(time[:2]), minutes=int(time[3:])) for time in self.rules.session.split("-")
        )
        shifted = time - opens
        since_open = shifted - shifted.normalize()
        return shifted.date() if since_open < (closes - opens) % timedelta(days=1) else None

    def ends_session(self, t):
        """Return whether bar `t` is the last that its session has."""
        time = self.bars[t]["timestamp"]
        if t + 1 < len(self.bars):
            next_time = self.bars[t + 1]["timestamp"]
        else:
            next_time = time + (time - self.bars[t - 1]["timestamp"])
        return self.session_day(time) not in (None, self.session_day(next_time))

    def is_open(self, t):
        if self.rules.session and self.session_day(self.bars[t]["timestamp"]) is None:
            return False
        return not (self.rules.halts and self.halted[t])

    def is_locked_against(self, side, t):
        """Return whether daily bar `t` stands at the price limit that blocks a purchase (1) or a sale (-1)."""
        limit = self.rules.price_limit
        bar = self.bars[t]
        if not limit or t == 0 or bar["high"] != bar["low"]:
            return False
        reference = self.previous_close(t)
        short_of_limit = limit * reference - side * (bar["close"] - reference)
        return short_of_limit < max(limit * reference / 20, self.rules.tick_size or 0)

    def can_trade(self, side, t):
        return self.is_open(t) and not self.is_locked_against(side, t)

    # Volatility

    def atr(self, t, skip_halts=False):
        """Return Wilder's average true range at the close of bar `t`."""
        average = self.bars[0]["high"] - self.bars[0]["low"]
        count = 1
        for later in range(1, t + 1):
            average *= self.price_ratio(later)
            if skip_halts and self.halted[later]:
                continue
            prices = (self.bars[later]["high"], self.bars[later]["low"], self.previous_close(later))
            count += 1
            average += (max(prices) - min(prices) - average) / min(count, ATR_BARS)
        return average

    def yearly_volatility(self, t):
        """Return the estimate that `vol_target` uses, or None if it is too early. No gap may exceed ten days."""
        traded = [index for index in range(t + 1) if not self.halted[index]]
        if len(traded) <= MIN_RETURNS:
            return None
        now = self.bars[traded[-1]]["timestamp"]
        ages = [days_between(self.bars[index]["timestamp"], now) for index in traded]
        variances = []
        for window_days in (28, 112):
            first = next(place for place, age in enumerate(ages) if age <= window_days)
            first = min(first, len(traded) - 1 - MIN_RETURNS)
            returns = [self.bars[index]["close"] / self.previous_close(index) - 1 for index in traded[first + 1 :]]
            variances.append(sum(change**2 for change in returns) * DAYS_IN_YEAR / ages[first])
        return math.sqrt(sum(variances) / len(variances))

    def leverage(self, t):
        """Return the share of equity that a target of 1 means at the close of bar `t`, or None if orders must wait."""
        if not self.rules.vol_target:
            return 1.0
        yearly = self.yearly_volatility(t)
        return yearly and self.rules.vol_target / yearly

    # Orders and their costs

    def whole_lots(self, units):
        """Return the units rounded toward zero to the lot size."""
        lot = self.rules.lot_size
        return sign(units) * math.floor(abs(units) / lot + ROUNDING) * lot if lot else units

    def on_tick(self, price, direction):
        """Return the price rounded up (1) or down (-1) to the tick size."""
        tick = self.rules.tick_size
        return direction * math.ceil(direction * price / tick - ROUNDING) * tick if tick else price

    def is_too_small(self, units, price):
        """Return whether an order is worth less than five times its fixed or minimum fee."""
        rules = self.rules
        value = abs(units * price) * rules.multiplier
        return rules.sizing == "equity" and value < 5 * max(rules.fee_fixed, rules.fee_min)

    def latest_volume(self, known, t):
        """Return the latest volume above zero up to bar `known`, as the units of bar `t` that have the same value."""
        for earlier in reversed(range(known + 1)):
            if volume := self.column("volume", earlier):
                return volume / math.prod(self.price_ratio(later) for later in range(earlier + 1, t + 1))
        return math.inf

    def impact_bps(self, units, t):
        return self.rules.impact_bps * math.sqrt(abs(units) / self.latest_volume(t - 1, t))

    def market_price(self, units, quote, t):
        """Return the price at which a market order for these signed units fills in bar `t`."""
        rules = self.rules
        spread = self.column("spread_bps", t, rules.spread_bps)
        cost_bps = min(spread / 2 + rules.slippage_bps + self.impact_bps(units, t), BPS)
        distance = abs(quote) * cost_bps / BPS + rules.slippage_ticks * (rules.tick_size or 0)
        return self.on_tick(quote + sign(units) * distance, sign(units))

    def limit(self, side, t):
        """Return the limit of an order to buy (1) or sell (-1) that rests in bar `t`."""
        close = self.previous_close(t)
        return self.on_tick(close - side * abs(close) * self.rules.limit_bps / BPS, -side)

    def limit_price(self, units, quote, t):
        """Return the price at which a limit order for these signed units fills in bar `t`."""
        return quote + sign(units) * abs(quote) * min(self.impact_bps(units, t), BPS) / BPS

    def fee(self, units, price, is_limit=False):
        rules = self.rules
        rate = rules.maker_fee_bps if is_limit and rules.maker_fee_bps is not None else rules.fee_bps
        fee = abs(units * price) * rules.multiplier * rate / BPS + abs(units) * rules.fee_per_unit + rules.fee_fixed
        return max(fee, rules.fee_min) if rules.fee_min else fee

    def volume_cap(self, t, is_limit):
        """Return the most units that one order can fill in bar `t`."""
        if self.rules.max_volume_share:
            return self.rules.max_volume_share * self.column("volume", t)
        return self.latest_volume(t, t) if is_limit else math.inf
