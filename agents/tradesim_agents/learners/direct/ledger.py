"""A differentiable backtest (the ledger): a portfolio's returns and costs in torch, as fractions of its equity.

It only supplies gradients for training. Every reported result comes from the main simulator, and a test checks that the
two agree.

It leaves out what has no gradient: stops, margin, lots, rounding to ticks, fixed and minimum fees, the `no_trade_band`
setting, and whether a limit price or a volume cap lets an order fill. Returns are in excess of the risk-free rate, and
dividends stay invested.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tradesim.engine import MIN_SHARE, ROUNDING, Event, Group, Simulation

# An order needs these fields even in a step in which its symbol has no new bar, as when the symbol is delisted.
ORDER_FIELDS = ("buy_cost", "sell_cost", "impact", "can_fill")
MIN_EQUITY = 0.01  # as a share of the bar before's. Ruin would have no gradient


class BarRates(NamedTuple):
    """Each bar's returns, cost rates and trading restrictions, per unit of position value.

    Each field has one value for each bar of the data, or has the shape (steps, windows, symbols).
    """

    gap: Tensor  # the return from the last close to the open
    move: Tensor  # the return from the open to the close
    borrow: Tensor  # the fee on a short position
    interest: Tensor  # on borrowed cash
    funding: Tensor  # paid by a long position, and earned by a short one
    buy_cost: Tensor  # the spread, slippage and fees of a purchase
    sell_cost: Tensor  # the spread, slippage and fees of a sale
    impact: Tensor  # multiplies the value traded to the power of 1.5, at the starting equity
    can_fill: Tensor  # 1 if an order can fill
    risk_free: Tensor  # what the cash in a long position would have earned
    rolls: Tensor  # 1 if a futures contract rolls, which costs a round trip
    closes: Tensor  # 1 if the position is closed at this bar's close
    locked: Tensor  # 1 if a price limit blocks purchases, and −1 if it blocks sales
    fill_group: Tensor  # equal, and above 0, for symbols whose orders fill at the same moment; 0 without a bar

    @classmethod
    def of(cls, simulation: Simulation, device: str, dtype: torch.dtype = torch.float32) -> Self:
        """Return the returns, cost rates and trading restrictions of every bar of every symbol in the simulation."""
        market = simulation.market
        rows_per_symbol = np.diff(simulation.panel.bounds)

        def rule(name: str) -> np.ndarray:
            return market.rules[name].repeat(rows_per_symbol)

        def extra(name: str, default: np.ndarray | float = 0) -> np.ndarray:
            return np.where(rule("groups") & Group.EXTRAS, market.extras[name], default)

        open_price = market.bars["open"]
        close = market.bars["close"]
        real_price = open_price / simulation.panel.factors  # before adjustment for dividends, splits and rolls
        days = extra("days")
        events = extra("events")
        with np.errstate(all="ignore"):  # rows that are never traded may divide by 0
            spread = extra("half_spread", rule("half_spread")) + rule("slippage") + rule("slippage_points") / real_price
            unit_fee = rule("fee_per_unit") / (real_price * rule("multiplier"))
            units_for_all_cash = rule("cash") / (open_price * rule("multiplier"))
            previous_volume = np.roll(market.volume, 1)
            columns = {
                "gap": open_price / np.roll(close, 1) - 1,
                "move": close / open_price - 1,
                "borrow": days * rule("borrow_rate"),
                "interest": days * rule("interest_rate"),
                "funding": extra("funding_rate"),
                "buy_cost": spread + (rule("fee_rate") * (1 + spread) + unit_fee),
                "sell_cost": spread + (rule("fee_rate") * (1 - spread) + unit_fee),
                "impact": rule("impact") * np.sqrt(units_for_all_cash / previous_volume),
                "can_fill": ~(market.halted & (rule("groups") & Group.HALTS > 0)),
                "risk_free": extra("interest") * rule("funded"),
                "rolls": events & Event.ROLL > 0,
                "closes": ((events & Event.SESSION_END) | (np.roll(events, -1) & Event.NEW_SESSION)) > 0,
                "locked": extra("locked"),
                "fill_group": extra("moment") + 1,
            }
        finite = {name: np.nan_to_num(column, posinf=0) for name, column in columns.items()}
        return cls(**{name: torch.tensor(column, dtype=dtype, device=device) for name, column in finite.items()})

    def along(self, latest_rows: Tensor) -> "BarRates":
        """Return the rates gathered into (steps, windows, symbols) tensors, for windows of consecutive times.

        `latest_rows` is (steps + 1, windows, symbols): the index of each symbol's latest bar, or −1 if it cannot be
        held. In a step without a new bar, a symbol earns and pays nothing. A symbol whose data ends can still be sold.
        """
        before = latest_rows[:-1]
        after = latest_rows[1:]
        has_new_bar = (after > before) & (before >= 0)
        ends = (after < 0) & (before >= 0)
        rows = torch.maximum(before, after)
        rates = BarRates(*(column[rows] for column in self))
        masked = {name: rate * has_new_bar for name, rate in rates._asdict().items() if name not in ORDER_FIELDS}
        return rates._replace(**masked, can_fill=rates.can_fill * has_new_bar + ends)


class Needs(NamedTuple):
    """Which of the ledger's optional parts some bars need. The rest are skipped, to save time in every step."""

    carry: bool
    impact: bool
    events: bool
    locks: bool
    fill_groups: bool
    stalled_sales: list[bool]  # for each step, whether a sale might not fill

    @classmethod
    def of(cls, rates: BarRates, stalled_sales: list[bool]) -> Self:
        """Return what bars with these rates need. Reading that from a GPU makes the host wait."""
        return cls(
            carry=bool(rates.borrow.any() or rates.interest.any()),
            impact=bool(rates.impact.any()),
            events=bool(rates.risk_free.any() or rates.rolls.any() or rates.closes.any()),
            locks=bool(rates.locked.any()),
            fill_groups=bool((rates.fill_group > 1).any()),
            stalled_sales=stalled_sales,
        )

    @classmethod
    def of_any_window(cls, rates: BarRates, latest_rows: Tensor, steps: int) -> Self:
        """Return all that a window of `steps` steps could need, given every bar's rates and the (times, symbols) rows.

        The ledger then runs the same operations on every batch of windows, and gives the same results as with less.
        """
        misses_a_bar = (latest_rows[1:] == latest_rows[:-1]) & (latest_rows[1:] >= 0)
        can_stall = bool(misses_a_bar.any() or (rates.can_fill == 0).any() or rates.locked.any())
        return cls.of(rates, [can_stall] * steps)


class LedgerResult(NamedTuple):
    """The portfolios' returns, costs and position values in each step, as fractions of the equity before that step."""

    returns: Tensor  # (steps, windows), after costs
    costs: Tensor  # (steps, windows)
    held: Tensor  # (steps, windows, symbols): each position's value after the orders


def within_limits(weights: Tensor, min_weight: Tensor, max_weight: Tensor, max_gross: float) -> Tensor:
    """Return the weights clipped to each symbol's bounds, and then scaled down together to fit `max_gross`."""
    weights = weights.clamp(min_weight, max_weight)
    return weights / (_total(weights.abs()) / max_gross).clamp_min(1)


def run_ledger(
    rates: BarRates,
    listed: Tensor,
    due: Tensor,
    weights: Tensor,
    decide: Callable[[int, Tensor], Tensor],
    max_gross: float = math.inf,
    needs: Needs | None = None,
) -> LedgerResult:
    """Backtest a batch of portfolios differentiably, and return each step's returns, costs and positions.

    The portfolios start with these (windows, symbols) `weights`. At each close, `decide(step, weights)` gives the
    target weights, which become orders where the (steps, windows, 1) rebalancing mask `due` is true. `listed` is
    (steps, windows, symbols), and says which symbols can be held at the step's end. Unless `needs` is given, it is
    read from these windows.
    """
    needs = needs or Needs.of(rates, _steps_where_sales_can_stall(rates, listed, weights))
    ledger = _Ledger(needs, weights, max_gross)
    results = []
    for step, columns in enumerate(zip(*rates, strict=True)):
        ledger.place_orders(decide(step, ledger.weights), due[step])
        results.append(ledger.advance(BarRates(*columns), listed[step], needs.stalled_sales[step]))
    return LedgerResult(*(torch.stack(column) for column in zip(*results, strict=True)))


class _Ledger:
    """The state of a batch of portfolios between steps. Values are fractions of the equity at the last close."""

    def __init__(self, needs: Needs, weights: Tensor, max_gross: float) -> None:
        self.needs = needs
        self.max_gross = max_gross
        self.weights = weights  # (windows, symbols) at the last close
        self.targets = weights  # the weights that the latest orders ask for
        self.waiting = torch.zeros_like(weights)  # 1 for each order that has not filled yet
        self.growth = torch.ones_like(weights[..., :1])  # the equity over the starting equity, which impact needs

    def place_orders(self, targets: Tensor, due: Tensor) -> None:
        """Replace the orders of the portfolios that are due to rebalance with orders for these weights."""
        self.targets = torch.where(due, targets, self.targets)
        self.waiting = self.waiting.masked_fill(due, 1)

    def advance(self, bar: BarRates, listed: Tensor, sales_can_stall: bool) -> LedgerResult:
        """Move the portfolios from one close to the next, filling orders at the open, and return the step's results.

        Those are the returns, the costs and the positions held. `listed` says which symbols can be held.
        `sales_can_stall` says that a sale might not fill, as in a halt, so that purchases may have to wait for it.
        """
        weights = self.weights
        carry = _carry_cost(weights, bar) if self.needs.carry else 0.0
        equity_at_open = 1 + _total(weights * bar.gap) - carry
        values_at_open = weights * (1 + bar.gap)

        traded = self._fill_orders(bar, listed, equity_at_open, values_at_open, sales_can_stall)
        held = values_at_open + traded
        values_at_close = held * (1 + bar.move)

        paid = traded * torch.where(traded > 0, bar.buy_cost, -bar.sell_cost) + held * bar.funding
        if self.needs.events:
            forgone_interest = weights.relu() * bar.risk_free
            roll_cost = weights.abs() * bar.rolls * (bar.buy_cost + bar.sell_cost)
            closing_cost = bar.closes * values_at_close * torch.where(values_at_close > 0, bar.sell_cost, -bar.buy_cost)
            paid = paid + forgone_interest + roll_cost + closing_cost
            values_at_close = values_at_close * (1 - bar.closes)
        if self.needs.impact:
            paid = paid + bar.impact * self.growth.sqrt() * traded.abs() ** 1.5
        costs = _total(paid)

        equity = (equity_at_open + _total(held * bar.move) - costs).clamp_min(MIN_EQUITY)
        self.weights = values_at_close / equity
        if self.needs.impact:
            self.growth = self.growth * equity.detach()
        return LedgerResult(returns=equity[..., 0] - 1, costs=(costs + carry)[..., 0], held=held)

    def _fill_orders(
        self, bar: BarRates, listed: Tensor, equity: Tensor, values: Tensor, sales_can_stall: bool
    ) -> Tensor:
        """Fill the pending orders at the open, and return each symbol's traded value, which is positive for a purchase.

        `equity` and the positions' `values` are those at the open. Unfinished orders stay pending. If
        `sales_can_stall`, as in a halt, purchases that would breach the gross exposure limit wait for the unfilled
        sales.
        """
        sizing_equity = equity
        sizing_values = values
        if self.needs.fill_groups:
            # An order that fills early cannot know the later opens, so all are then sized at the last close.
            is_involved = (self.weights != 0) | (self.waiting * self.targets != 0)
            is_staggered = _is_staggered(bar, is_involved)
            sizing_equity = torch.where(is_staggered, 1, equity)
            sizing_values = torch.where(is_staggered, self.weights, values)
        wanted = self.targets * sizing_equity * listed

        fills = bar.can_fill * self.waiting.masked_fill(~listed, 1)  # a symbol that ends is sold without an order
        if self.needs.locks:
            fills = fills * (bar.locked * (wanted - values) <= 0)
        finished = fills
        if sales_can_stall and self.max_gross < math.inf:
            gross_limit = self.max_gross * sizing_equity
            share = _share_deferred(sizing_values.abs(), wanted.abs(), fills, self.waiting, gross_limit)
            deferred = share * (wanted.abs() - values.abs()).relu()
            wanted = wanted - wanted.sign() * deferred
            finished = fills * (deferred == 0)
        traded = fills * (wanted - values)
        self.waiting = self.waiting * (1 - finished)
        return traded


def _total(values: Tensor) -> Tensor:
    """Return the sum over the symbols, keeping that axis."""
    return values.sum(-1, keepdim=True)


def _steps_where_sales_can_stall(rates: BarRates, listed: Tensor, first_weights: Tensor) -> list[bool]:
    """Return, for each step, whether a sale might not fill: a holdable symbol is halted, limit-locked or has no bar."""
    has_had_a_bar = rates.fill_group.cummax(0).values > 0
    may_be_held = listed & (has_had_a_bar | (first_weights != 0))
    is_blocked = (rates.can_fill == 0) | (rates.locked != 0)
    return (may_be_held & is_blocked).flatten(1).any(1).tolist()


def _is_staggered(bar: BarRates, is_involved: Tensor) -> Tensor:
    """Return, for each portfolio, whether the symbols that it holds or orders fill at different times in this bar."""
    groups = bar.fill_group * is_involved
    return ((groups > 0) & (groups < groups.amax(-1, keepdim=True))).any(-1, keepdim=True)


def _share_deferred(held: Tensor, wanted: Tensor, fills: Tensor, waiting: Tensor, gross_limit: Tensor) -> Tensor:
    """Return the fraction of each portfolio's purchases that must wait for unfilled sales, to respect `gross_limit`.

    `held` and `wanted` are absolute values, so a purchase here is any order that enlarges a position, long or short.
    """
    purchases = _total(fills * (wanted - held).relu())
    stalled_sales = _total(waiting * (1 - fills) * (held - wanted).relu())
    gross = _total(held + fills * (wanted - held))
    excess = torch.minimum(stalled_sales, gross - gross_limit)
    rounding = max(ROUNDING, 10 * torch.finfo(held.dtype).eps)
    share = excess * (excess > rounding) / purchases.clamp_min(rounding)
    return torch.where(share > 1 - MIN_SHARE, 1, share)


def _carry_cost(weights: Tensor, bar: BarRates) -> Tensor:
    """Return each portfolio's borrow fees on its short positions, plus the interest on any borrowed cash."""
    long = weights.relu()
    short = long - weights
    share_on_credit = (_total(weights) - 1).relu() / _total(long).clamp_min(1)
    return _total(short * bar.borrow + share_on_credit * long * bar.interest)
