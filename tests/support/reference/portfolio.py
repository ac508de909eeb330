"""The ledger of an account that trades many symbols from one cash balance."""

import math

from tests.support.reference.instrument import Instrument, days_between, rules_from, sign
from tests.support.reference.leg import Account, Leg, risk_free_interest

CAP_SLACK = 1.01  # how far past `max_leverage` a leg may drift
MIN_ROOM = 0.01  # with room for a smaller share of the purchases than this, they wait whole
NEGLIGIBLE = 1e-12


class PortfolioLedger:
    """One episode over all the times at which any symbol has a bar. `bars` maps each symbol to its list of bars."""

    def __init__(self, bars, settings):
        self.rules = rules_from({"long_only": settings.get("cash_account", False)} | settings)
        self.instruments = {symbol: Instrument(rows, settings, symbol) for symbol, rows in bars.items()}
        self.times = sorted({bar["timestamp"] for rows in bars.values() for bar in rows})
        self.now = 0  # an index into `times`
        self.account = Account(self.rules.cash)
        self.legs = {}  # by symbol, for those that have listed and not yet ended
        self.orders = {}  # by symbol, the weights that are waiting to be filled
        self.last_orders = {}  # by symbol, the weight that it last traded to
        self.target_weights = {}  # by symbol, the weight that a target of 1 means at the latest close
        self.peak = self.rules.cash
        self.terminated = False
        self.equity = [self.rules.cash]  # at each close
        self.held = [{}]  # units by symbol at each close
        self._list_new_symbols()

    def equity_at(self, prices):
        return self.account.cash + sum(leg.value(prices[symbol]) for symbol, leg in self.legs.items())

    def marks(self):
        return {symbol: leg.mark for symbol, leg in self.legs.items()}

    def step(self, decision):
        """Act on the targets decided at this close, and run to the next close. A symbol without one is kept."""
        self._replace_orders(self._limited(decision))
        trading = self._go_to_the_open()
        opens = self.marks() | {symbol: leg.bar["open"] for symbol, leg in trading.items()}
        equity = self.equity_at(opens)
        call = self._account_call(opens)
        self._sell_delisted()

        if call:
            self._liquidate(trading, opens, call)
        elif self.rules.limit_bps is None:
            self._trade(trading, opens, equity)
        else:
            self._trade(trading, self.marks(), self.equity[-1])
        for symbol, leg in trading.items():
            leg.pay_funding(collateral=None)
            if leg.act_on_exits(collateral=None) == "session_end":
                self.orders.setdefault(symbol, self.last_orders[symbol])
        self._at_the_close(trading, ruined=call == "ruin")
        self._list_new_symbols()

    # Decisions

    def _limited(self, decision):
        """Return the weights after `vol_target`, `long_only` and the caps on each. A leg that is kept is left out."""
        rules = self.rules
        weights = {}
        for symbol, leg in self.legs.items():
            self.target_weights[symbol] = 1.0
            if rules.vol_target:
                self.target_weights[symbol] = (leg.instrument.leverage(leg.t) or 0.0) / len(self.legs)
            if symbol not in decision:
                continue
            weight = decision[symbol] * self.target_weights[symbol]
            cap = min(rules.max_weight or math.inf, leg.instrument.leverage_cap)
            weights[symbol] = min(max(weight, 0.0 if rules.long_only else -cap), cap)
        return weights

    def _replace_orders(self, weights):
        """Scale the weights back to what `max_gross` leaves beside the legs that are kept, and queue them."""
        kept_gross = 0.0
        for symbol, leg in self.legs.items():
            if symbol not in weights:
                kept_gross += abs(self.orders.get(symbol, leg.value(leg.mark) / self.equity[-1]))
        room = max(self.rules.max_gross - kept_gross, 0.0)
        gross = sum(map(abs, weights.values()))
        scale = min(1.0, room / gross) if gross else 1.0
        self.orders |= {symbol: scale * weight for symbol, weight in weights.items()}

    # From a close to the next open

    def _list_new_symbols(self):
        for symbol, instrument in self.instruments.items():
            if instrument.bars[0]["timestamp"] == self.times[self.now]:
                self.legs[symbol] = Leg(instrument, self.account, 0)

    def _go_to_the_open(self):
        """Move to the next time, pay interest and carry, and return the legs that have a bar then."""
        days = days_between(self.times[self.now], self.times[self.now + 1])
        self.now += 1
        debt = max(-self.account.cash, 0.0)
        long_value = sum(max(leg.value(leg.mark), 0.0) for leg in self.legs.values())

        trading = {}
        for symbol, leg in self.legs.items():
            if not self._has_ended(leg) and leg.instrument.bars[leg.t + 1]["timestamp"] == self.times[self.now]:
                leg.advance()
                trading[symbol] = leg
        equity = self.equity_at(self.marks())
        self.account.cash += risk_free_interest(self.legs.values(), equity, self.rules.risk_free, days)
        for leg in trading.values():
            leg.pay_carry(debt * leg.value(leg.mark) / long_value if leg.units > 0 else 0.0)
        return trading

    def _has_ended(self, leg):
        return leg.instrument.bars[-1]["timestamp"] < self.times[self.now]

    def _sell_delisted(self):
        for symbol, leg in list(self.legs.items()):
            if self._has_ended(leg):
                leg.close_out(leg.mark, "delisted")
                del self.legs[symbol]
                self.orders.pop(symbol, None)

    # Orders

    def _trade(self, trading, prices, equity):
        """Place the waiting orders, and trim legs that have drifted past the cap on leverage."""
        weights = {symbol: leg.value(prices[symbol]) / equity for symbol, leg in self.legs.items()}
        open_legs = {symbol: leg for symbol, leg in trading.items() if leg.instrument.is_open(leg.t)}
        growth_share = self._growth_share(open_legs, weights, prices, equity)
        wanted = {}  # by symbol: the signed units to trade, and whether that is a limit order
        waiting = set()  # the symbols whose orders were cut, and stay in place
        for symbol, leg in open_legs.items():
            units, is_limit = self._order_for(leg, weights[symbol], prices[symbol], equity)
            growth = abs(leg.units + units) - abs(leg.units)
            if growth > 0 and growth_share < 1:
                allowed = sign(leg.units + units) * (abs(leg.units) + growth_share * growth)
                units = leg.order_for(allowed, prices[symbol])
                waiting.add(symbol)
            wanted[symbol] = units, is_limit
        if self.rules.cash_account:
            waiting |= self._cut_to_cash(wanted, weights)

        for symbol, (units, is_limit) in wanted.items():
            leg = self.legs[symbol]
            execution = leg.execute(units, is_limit, collateral=None, capped=symbol in self.orders)
            keeps_side = leg.units * (leg.units + execution.units) > NEGLIGIBLE * leg.units**2
            leg.fill(execution, "resize" if keeps_side else "order")
            if execution.units:
                self.last_orders[symbol] = self.orders.get(symbol, leg.value(prices[symbol]) / equity)
            if execution.complete and symbol not in waiting:
                self.orders.pop(symbol, None)

    def _ordered_weight(self, symbol, weight):
        """Return the weight that a leg is ordered to, or None if it has no order outside the no-trade band."""
        target = self.orders.get(symbol)
        band = self.rules.no_trade_band * self.target_weights[symbol]
        if target is None or (target != 0 and abs(target - weight) <= band + NEGLIGIBLE):
            return None
        return target

    def _order_for(self, leg, weight, price, equity):
        """Return the signed units that a leg of this weight should trade, and whether that is a limit order."""
        target = self._ordered_weight(leg.instrument.symbol, weight)
        is_limit = self.rules.limit_bps is not None
        if target is None:
            self.orders.pop(leg.instrument.symbol, None)
            cap = leg.instrument.leverage_cap
            if abs(weight) <= CAP_SLACK * cap:
                return 0.0, False
            target = leg.side * cap
            is_limit = False
        if sign(target) == leg.side and leg.units and leg.exit_reached(leg.bar["open"], collateral=None):
            return 0.0, False
        return leg.order_for(target * equity / (price * leg.rules.multiplier), price), is_limit

    def _growth_share(self, open_legs, weights, prices, equity):
        """Return the share of each position's growth that fits within `max_gross` while sales are held up."""
        growth = 0.0
        held_up = 0.0
        gross = 0.0
        for symbol, leg in self.legs.items():
            held = weights[symbol]
            ordered = self._ordered_weight(symbol, held)
            ordered = held if ordered is None else ordered
            side = sign(ordered - held)
            if symbol not in open_legs or leg.instrument.is_locked_against(side, leg.t):
                reached = held
            elif abs(ordered) > abs(held):
                reached = ordered
            elif self.rules.limit_bps is not None:
                reached = held
            else:
                max_change = leg.instrument.volume_cap(leg.t, False) * prices[symbol] * leg.rules.multiplier / equity
                reached = held + side * min(abs(ordered - held), max_change)
            growth += max(abs(reached) - abs(held), 0.0)
            held_up += max(abs(reached) - abs(ordered), 0.0)
            gross += abs(reached)

        excess = min(held_up, gross - self.rules.max_gross)  # so drift alone holds no purchase up
        if excess <= NEGLIGIBLE:
            return 1.0
        return 1 - excess / growth if excess <= (1 - MIN_ROOM) * growth else 0.0

    def _cut_to_cash(self, wanted, weights):
        """Share the cash among the purchases in proportion, and return the symbols that wait for a sale's proceeds."""
        cash = self.account.cash
        costs = {}
        sales_held_up = any(order < weights[symbol] for symbol, order in self.orders.items() if symbol not in wanted)
        for symbol, (units, is_limit) in wanted.items():
            leg = self.legs[symbol]
            if units > 0 and leg.instrument.can_trade(1, leg.t):
                _, costs[symbol] = leg.purchase_cost(units, is_limit)
            elif units < 0:
                sold = 0.0 if is_limit else leg.execute(units, is_limit, None, capped=symbol in self.orders).units
                sales_held_up |= sold != units
                if sold:
                    price = leg.instrument.market_price(sold, leg.bar["open"], leg.t)
                    cash += -sold * price * leg.rules.multiplier - leg.instrument.fee(sold, price)

        if sum(costs.values()) <= max(cash, 0.0):
            return set()
        share = max(cash, 0.0) / sum(costs.values())
        if sales_held_up and share < MIN_ROOM:
            share = 0.0
        for symbol, cost in costs.items():
            units, is_limit = wanted[symbol]
            wanted[symbol] = self.legs[symbol].affordable(units, share * cost, is_limit), is_limit
        return set(costs) if sales_held_up else set()

    # Margin, ruin and the drawdown limit

    def _account_call(self, prices):
        """Return why the whole account must be closed at these prices, or None."""
        equity = self.equity_at(prices)
        margin = sum(leg.rules.maintenance_margin * abs(leg.value(prices[symbol])) for symbol, leg in self.legs.items())
        if equity <= 0:
            return "ruin"
        return "margin" if equity <= margin else None

    def _liquidate(self, legs, prices, reason):
        """Close those of these legs that can trade, and cancel the orders."""
        for symbol, leg in legs.items():
            if leg.can_exit():
                leg.close_out(prices[symbol], reason)
        self.orders.clear()

    def _at_the_close(self, trading, ruined):
        marks = self.marks()
        call = "ruin" if ruined else self._account_call(marks)
        floor = self.peak * (1 - (self.rules.max_drawdown or 1))
        if call != "ruin" and self.equity_at(marks) <= floor:
            call = "max_drawdown"
        if call == "ruin":
            for leg in self.legs.values():
                leg.close_out(leg.mark, "ruin")
        elif call:
            self._liquidate(trading, marks, call)

        equity = self.equity_at(marks)
        if call == "ruin" or equity <= 0:
            self.account.shortfall = max(-equity, 0.0)
            equity = 0.0
        self.terminated = equity <= floor
        self.peak = max(self.peak, equity)
        self.equity.append(equity)
        self.held.append({symbol: leg.units for symbol, leg in self.legs.items()})


def play_portfolio(bars, weights, **settings):
    """Return the ledger after one episode, in which the dict `weights[k]` is decided at the close of the k-th time."""
    ledger = PortfolioLedger(bars, settings)
    latest = {}  # the weights given since the last rebalance
    for step, row in enumerate(weights[: len(ledger.times) - 1]):
        latest |= {symbol: weight for symbol, weight in row.items() if not math.isnan(weight)}
        if step % ledger.rules.rebalance == 0:
            ledger.step(latest)
            latest = {}
        else:
            ledger.step({})
        if ledger.terminated:
            break
    return ledger
