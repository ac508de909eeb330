"""One symbol's position, with the rules that single symbols and portfolios share: fills, events and stops."""

import math
from dataclasses import dataclass, field

from tests.support.reference.instrument import BPS, DAYS_IN_YEAR, ROUNDING, days_between, sign


@dataclass
class Fill:
    symbol: str | None
    bar: int  # an index into the symbol's own bars
    reason: str
    units: float  # negative for a sale
    price: float
    fee: float


@dataclass
class Account:
    """The cash that all legs pay from, and a record of what they paid."""

    cash: float
    fills: list = field(default_factory=list)
    trading_costs: float = 0.0  # fees, and the distance of fills from their quotes
    financing: float = 0.0  # carry and funding
    shortfall: float = 0.0

    def pay_financing(self, amount):
        self.cash -= amount
        self.financing += amount

    def write_off(self):
        """Leave a ruined account with nothing, and note what it could not pay."""
        self.shortfall += max(-self.cash, 0.0)
        self.cash = 0.0


@dataclass
class Execution:
    """What the market does with an order."""

    units: float  # filled; negative for a sale
    quote: float
    is_limit: bool
    complete: bool  # whether all of the order filled
    inside_bar: bool = False  # it filled after the open


def risk_free_interest(legs, equity, rate, days):
    """Return what the account earns on its equity, less what its long positions tie up."""
    tied_up = sum(max(leg.value(leg.mark), 0.0) for leg in legs if not leg.instrument.is_future)
    return (equity - tied_up) * ((1 + rate) ** (days / DAYS_IN_YEAR) - 1)


class Leg:
    """A position in one instrument. `t` is the index of its latest bar, and `mark` is its latest close."""

    def __init__(self, instrument, account, t):
        self.instrument = instrument
        self.rules = instrument.rules
        self.account = account
        self.t = t
        self.mark = self.bar["close"]
        self.units = 0.0
        self.entry_price = 0.0
        self.entry_atr = 0.0
        self.best_price = 0.0  # since entry, for the trailing stop
        self.filled_inside_bar = None  # the side of a limit order that filled after this bar's open
        self.units_before_fill = 0.0

    @property
    def bar(self):
        return self.instrument.bars[self.t]

    @property
    def side(self):
        return sign(self.units)

    def value(self, price):
        return self.units * self.rules.multiplier * price

    def can_exit(self):
        return self.instrument.can_trade(-self.side, self.t)

    # From a close to the next open

    def advance(self):
        """Move to the next bar, through any roll, split or dividend."""
        instrument = self.instrument
        self.t += 1
        self.filled_inside_bar = None
        if self.units and instrument.rolls(self.t):
            self._roll()
        self.units *= instrument.column("split", self.t, 1.0)
        self.account.cash += self.units * self.rules.multiplier * instrument.column("dividend", self.t)
        ratio = instrument.price_ratio(self.t)
        self.mark *= ratio
        self.entry_price *= ratio
        self.entry_atr *= ratio
        self.best_price *= ratio

    def _roll(self):
        fees = 0.0
        opening = self.bar["open"]
        for units, quote, t in ((-self.units, self.mark, self.t - 1), (self.units, opening, self.t)):
            price = self.instrument.market_price(units, quote, t)
            fees += self._pay_for(units, price, quote, is_limit=False)
        self.account.fills.append(Fill(self.instrument.symbol, self.t, "roll", 0.0, opening, fees))

    def pay_carry(self, debt):
        """Pay for the days since the last bar: borrow on a short, and interest on this much borrowed cash."""
        days = days_between(self.instrument.bars[self.t - 1]["timestamp"], self.bar["timestamp"])
        short_value = abs(self.value(self.mark)) if self.units < 0 else 0.0
        daily = self.rules.borrow_bps_per_day * short_value + self.rules.interest_bps_per_day * debt
        self.account.pay_financing(days * daily / BPS)

    def pay_funding(self, collateral):
        """Pay this bar's funding on what is held just after its open."""
        opening = self.bar["open"]
        if self.filled_inside_bar:
            units = self.units_before_fill
        elif self.units and self.can_exit() and self.exit_reached(opening, collateral):
            units = 0.0
        else:
            units = self.units
        rate = self.instrument.column("funding_rate", self.t)
        self.account.pay_financing(units * self.rules.multiplier * abs(opening) * rate)

    # Orders

    def sizing_price(self):
        return self.bar["open"] if self.rules.limit_bps is None else self.mark

    def order_for(self, exact_units, price):
        """Return the signed units to trade to hold `exact_units`, in whole lots, or 0 if that is too small to place."""
        wanted = self.instrument.whole_lots(exact_units)
        if sign(wanted) != self.side and self.units:
            return wanted - self.units
        change = wanted - self.units
        lot = self.rules.lot_size
        if lot:  # the nearest whole number of lots, since a split's odd units go only when the position is closed
            change = lot * math.floor(change / lot + 0.5 + ROUNDING)
        return 0.0 if self.instrument.is_too_small(change, price) else change

    def purchase_cost(self, units, is_limit):
        """Return the price per unit that a purchase may pay, and its whole cost with the fee."""
        instrument = self.instrument
        if is_limit:
            price = instrument.limit_price(units, instrument.limit(1, self.t), self.t)
        else:
            price = instrument.market_price(units, self.bar["open"], self.t)
        return price, units * price * self.rules.multiplier + instrument.fee(units, price, is_limit)

    def affordable(self, units, budget, is_limit):
        """Return as much of a purchase as the budget pays for, at the price per unit of the whole order."""
        price, cost = self.purchase_cost(units, is_limit)
        if cost <= budget:
            return units
        low, high = 0.0, units
        for _ in range(100):
            middle = (low + high) / 2
            if middle * price * self.rules.multiplier + self.instrument.fee(middle, price, is_limit) <= budget:
                low = middle
            else:
                high = middle
        units = self.instrument.whole_lots(low)
        return 0.0 if self.instrument.is_too_small(units, self.bar["open"]) else units

    def execute(self, units, is_limit, collateral, capped):
        """Return how much of an order for these signed units fills in this bar, and at what quote.

        The policy's orders are `capped` by the bar's volume. Resizes for risk are not.
        """
        instrument = self.instrument
        side = sign(units)
        opening = self.bar["open"]
        unfilled = Execution(0.0, opening, is_limit, complete=False)
        if not units:
            return Execution(0.0, opening, is_limit, complete=True)
        if not instrument.can_trade(side, self.t):
            return unfilled

        cap = instrument.volume_cap(self.t, is_limit) if capped else math.inf
        complete = abs(units) <= cap
        if not complete:
            units = side * instrument.whole_lots(cap)
            if not units or instrument.is_too_small(units, opening):
                return unfilled
        if not is_limit:
            return Execution(units, opening, is_limit, complete)

        limit = instrument.limit(side, self.t)
        toward, away = self.extremes(side)
        if side * toward > side * limit - ROUNDING:  # touching the limit is not enough
            return unfilled
        if side * opening <= side * limit:
            return Execution(units, opening, is_limit, complete)
        if self._stopped_before(limit, away, collateral):
            return unfilled
        return Execution(units, limit, is_limit, complete, inside_bar=True)

    def _stopped_before(self, limit, far_extreme, collateral):
        """Return whether the position may have been forced out before the price came to a resting order's limit."""
        if not self.units:
            return False
        self._raise_best_price(self.bar["open"])
        _, level = self.nearest_stop(collateral)
        stopped = self.side * far_extreme <= self.side * level
        return stopped or self.exit_reached(self.bar["open"], collateral) or self.exit_reached(limit, collateral)

    def fill(self, execution, reason):
        """Book an execution, and return its cost: the fee, and the distance from the quote."""
        instrument = self.instrument
        units = execution.units
        if not units:
            return 0.0
        pricing = instrument.limit_price if execution.is_limit else instrument.market_price
        price = pricing(units, execution.quote, self.t)
        costs_before = self.account.trading_costs
        fee = self._pay_for(units, price, execution.quote, execution.is_limit)
        self.account.fills.append(Fill(instrument.symbol, self.t, reason, units, price, fee))
        self.units_before_fill = self.units
        self._update_position(units, price)
        if execution.inside_bar:
            self.filled_inside_bar = sign(units)
        return self.account.trading_costs - costs_before

    def close_out(self, quote, reason):
        self.fill(Execution(-self.units, quote, is_limit=False, complete=True), reason)

    def _pay_for(self, units, price, quote, is_limit):
        fee = self.instrument.fee(units, price, is_limit)
        self.account.cash -= units * self.rules.multiplier * price + fee
        self.account.trading_costs += fee + units * self.rules.multiplier * (price - quote)
        return fee

    def _update_position(self, units, price):
        after = self.units + units
        if abs(after) < 1e-12 * abs(units):
            after = 0.0
        atr = 0.0
        if self.rules.stop_atr or self.rules.take_profit_atr:
            atr = self.instrument.atr(self.t - 1, skip_halts=True) * self.instrument.price_ratio(self.t)
        if sign(after) != self.side:
            self.entry_price = price
            self.entry_atr = atr
            self.best_price = price
        elif sign(units) == self.side:
            self.entry_price = (self.entry_price * self.units + price * units) / after
            self.entry_atr = (self.entry_atr * self.units + atr * units) / after
        self.units = after

    # Forced exits. `collateral` is the cash that backs this leg alone. It is None in a portfolio, where margin and
    # ruin are the account's business.

    def extremes(self, side):
        """Return this bar's worst price and its best, for a position on that side."""
        low, high = self.bar["low"], self.bar["high"]
        return (low, high) if side > 0 else (high, low)

    def nearest_stop(self, collateral):
        """Return the reason and the price of the first exit that a move against the position would reach."""
        rules = self.rules
        levels = [(None, -self.side * math.inf)]
        if collateral is not None:
            size = self.units * rules.multiplier
            ruin = -collateral / size
            levels.append(("ruin", ruin))
            if rules.maintenance_margin:
                # collateral + size × p = margin × |size × p|, where p has the sign of the level of ruin.
                levels.append(("margin", -collateral / (size - rules.maintenance_margin * abs(size) * sign(ruin))))
        if rules.stop_loss:
            levels.append(("stop_loss", self.entry_price - self.side * rules.stop_loss * abs(self.entry_price)))
        if rules.stop_atr:
            levels.append(("stop_loss", self.entry_price - self.side * rules.stop_atr * self.entry_atr))
        if rules.trailing_stop:
            levels.append(("trailing_stop", self._trailing_level()))
        return max(levels, key=lambda level: self.side * level[1])

    def _trailing_level(self):
        return self.best_price - self.side * self.rules.trailing_stop * abs(self.best_price)

    def _profit_level(self):
        distances = [math.inf]
        if self.rules.take_profit:
            distances.append(self.rules.take_profit * abs(self.entry_price))
        if self.rules.take_profit_atr:
            distances.append(self.rules.take_profit_atr * self.entry_atr)
        return self.entry_price + self.side * min(distances)

    def exit_reached(self, price, collateral):
        """Return the reason why a trade at this price forces the position out, or None."""
        reason, level = self.nearest_stop(collateral)
        if collateral is not None and collateral + self.value(price) <= 0:
            return "ruin"
        if self.side * price <= self.side * level:
            return reason
        return "take_profit" if self.side * price >= self.side * self._profit_level() else None

    def _raise_best_price(self, price):
        self.best_price = self.side * max(self.side * self.best_price, self.side * price)

    def find_exit(self, collateral):
        """Follow the price through this bar, and return the reason and quote of a forced exit, or None."""
        side = self.side
        first = self.bar["open"]
        close = self.bar["close"]
        worst, best = self.extremes(side)
        if self.filled_inside_bar:
            first = self.instrument.limit(self.filled_inside_bar, self.t)
            if self.filled_inside_bar == side:  # the best price may have come before the fill
                best = side * max(side * first, side * close)

        self._raise_best_price(first)
        if reason := self.exit_reached(first, collateral):
            return reason, first
        reason, level = self.nearest_stop(collateral)
        if side * worst <= side * level:
            return reason, close if self.bar.get("delisted") else level
        if side * best >= side * self._profit_level():
            return "take_profit", close if self.bar.get("delisted") else self._profit_level()
        self._raise_best_price(best)
        if self.rules.trailing_stop and side * close <= side * self._trailing_level():
            return "trailing_stop", close
        return None

    def act_on_exits(self, collateral):
        """Close the position if a stop or the session's end requires it, mark it, and return the reason or None."""
        self.mark = self.bar["close"]
        if not self.units:
            return None
        found = None
        if self.can_exit():
            found = self.find_exit(collateral)
        else:
            self._raise_best_price(self.extremes(self.side)[1])
        ends_session = self.rules.flat_overnight and self.instrument.ends_session(self.t)
        if not found and ends_session and not self.instrument.is_locked_against(-self.side, self.t):
            found = "session_end", self.mark  # even in a halt
        if not found:
            return None
        reason, quote = found
        self.close_out(quote, reason)
        return reason
