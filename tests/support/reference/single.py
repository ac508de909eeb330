"""The ledger of an account that trades one symbol."""

from tests.support.reference.instrument import Instrument, days_between, sign, volatility
from tests.support.reference.leg import Account, Leg, risk_free_interest
from tests.support.reference.rewards import Rewards

RESIZE_DISTANCE = 0.2  # how far a position may stray from the size that `vol_target` wants
CAP_SLACK = 1.01  # how far past `max_leverage` it may drift


class Ledger:
    """One episode, whose first decision is at the close of bar `start`."""

    def __init__(self, bars, settings, start=0):
        self.instrument = Instrument(bars, settings, bars[0].get("symbol"))
        self.rules = self.instrument.rules
        self.account = Account(self.rules.cash)
        self.leg = Leg(self.instrument, self.account, start)
        self.scoring = Rewards(self.rules)
        self.target = 0.0
        self.peak = self.rules.cash
        self.ruined = False
        self.terminated = False
        self.equity = [self.rules.cash]  # at each close
        self.held = [0.0]  # units at each close
        self.rewards = []

    def equity_at(self, price):
        return self.account.cash + self.leg.value(price)

    def step(self, target, last=False):
        """Act on the target decided at this close, and run to the next close."""
        leg = self.leg
        leverage = self.instrument.leverage(leg.t)
        self.scoring.begin_step(self._reward_volatility(leverage))
        self._go_to_the_open()
        if leverage and self.instrument.is_open(leg.t):
            self._place_order(self._outside_band(target), leverage)
        leg.pay_funding(self.account.cash)
        if reason := leg.act_on_exits(self.account.cash):
            self._after_exit(reason)
        self._at_the_close(last)

    def _reward_volatility(self, leverage):
        vol = volatility(self.instrument.atr(self.leg.t), self.leg.bar["close"])
        if not (self.rules.vol_target and leverage):
            return vol
        largest_target = max(map(abs, self.rules.positions))
        return vol * min(leverage, self.instrument.leverage_cap / largest_target)

    def _go_to_the_open(self):
        leg = self.leg
        rate = self.instrument.column("risk_free", leg.t, self.rules.risk_free)
        before = leg.bar["timestamp"]
        leg.advance()
        days = days_between(before, leg.bar["timestamp"])
        self.account.cash += risk_free_interest([leg], self.equity_at(leg.mark), rate, days)
        leg.pay_carry(debt=max(-self.account.cash, 0.0))

    def _outside_band(self, target):
        """Return the target, or the current one if the no-trade band ignores the change."""
        if target != 0 and abs(target - self.target) <= self.rules.no_trade_band:
            return self.target
        return target

    def _place_order(self, target, leverage):
        leg = self.leg
        opening = leg.bar["open"]
        keeps_side = leg.units != 0 and sign(target) == leg.side
        if self.equity_at(opening) <= 0 or (keeps_side and leg.exit_reached(opening, self.account.cash)):
            return

        price = leg.sizing_price()
        units_for_equity = self.equity_at(price) / (price * self.rules.multiplier)
        units_per_target = 1.0 if self.rules.sizing == "units" else leverage * units_for_equity
        max_units = self.instrument.leverage_cap * abs(units_for_equity)
        exact = sign(target) * min(abs(target * units_per_target), max_units)
        if target != self.target:
            self._change_target(target, exact, price)
            return
        over_cap = abs(leg.units) > CAP_SLACK * max_units
        strayed = self.rules.vol_target and abs(leg.units - exact) > RESIZE_DISTANCE * abs(exact)
        if over_cap or strayed:
            leg.fill(self._execute(leg.order_for(exact, price), by_policy=False), "resize")

    def _execute(self, units, by_policy):
        is_limit = by_policy and self.rules.limit_bps is not None
        if self.rules.cash_account and units > 0:
            units = self.leg.affordable(units, self.account.cash, is_limit)
        return self.leg.execute(units, is_limit, self.account.cash, capped=by_policy)

    def _change_target(self, target, exact_units, price):
        """Trade toward a new target. That ends one segment and begins another, unless nothing of the order fills."""
        leg = self.leg
        held = leg.units
        order = leg.order_for(exact_units, price)
        execution = self._execute(order, by_policy=True)
        if not execution.complete:
            if not execution.units:
                return
            target = self._target_reached(target, held + order, held + execution.units)
        equity = self.equity_at(execution.quote)
        reduces = sign(execution.units) == -leg.side and execution.units != 0
        closing_share = min(abs(leg.units / execution.units), 1.0) if reduces else 0.0
        equity -= closing_share * leg.fill(execution, "order")

        self.scoring.close_segment(equity)
        self.target = target
        if self.target and equity > 0:
            self.scoring.open_segment(equity)

    def _target_reached(self, target, wanted_units, reached_units):
        """Return the target that a partly filled order stands for, so that the next decision orders the rest."""
        if reached_units * wanted_units > 0:
            return target * reached_units / wanted_units
        return self.target * reached_units / self.leg.units

    def _after_exit(self, reason):
        self.target = 0.0
        if reason == "ruin" or self.account.cash <= 0:
            self.account.write_off()
            self.ruined = True
            self.terminated = True
        self.scoring.close_segment(self.account.cash)

    def _at_the_close(self, last):
        leg = self.leg
        equity = self.equity_at(leg.mark)
        self.peak = max(self.peak, equity)
        limit = self.rules.max_drawdown
        if equity <= 0:
            leg.close_out(leg.mark, "ruin")
            self._after_exit("ruin")
        elif limit and equity <= self.peak * (1 - limit) and leg.can_exit():
            leg.close_out(leg.mark, "max_drawdown")
            self._after_exit("max_drawdown")
            self.terminated = True

        equity = self.equity_at(leg.mark)
        self.rewards.append(self.scoring.end_step(self.equity[-1], equity, self.peak, self.ruined, last))
        self.equity.append(equity)
        self.held.append(leg.units)


def play(bars, targets, start=0, **settings):
    """Return the ledger after one episode, in which `targets[k]` is decided at the close of bar `start + k`."""
    ledger = Ledger(bars, settings, start)
    targets = list(targets)[: len(bars) - 1 - start]
    for step, target in enumerate(targets):
        ledger.step(float(target), last=step == len(targets) - 1)
        if ledger.terminated:
            break
    return ledger
