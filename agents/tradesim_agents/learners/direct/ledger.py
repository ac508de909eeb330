"""A portfolio's returns and costs in torch, as fractions of equity. A test ties it to the step, which alone judges.

It leaves out what has no gradient: stops, margin, lots, rounding to ticks, fixed and least fees, the no-trade band,
and whether a limit or a cap on volume lets an order fill.
Returns are over the risk-free rate, and dividends stay invested.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tradesim.engine.portfolio.headroom import MIN_SHARE
from tradesim.engine.portfolio.weights import ROUNDING
from tradesim.engine.simulation import Simulation
from tradesim.engine.types import Event, Group

OF_ORDERS = ("buying", "selling", "impact", "trades")


class Bars(NamedTuple):
    """What a value earns and pays in a bar: for each of the panel's rows, or (steps, windows, symbols)."""

    gap: Tensor  # from the last close to the open
    move: Tensor  # from there to the close
    borrow: Tensor
    interest: Tensor
    funding: Tensor
    buying: Tensor
    selling: Tensor
    impact: Tensor  # times the value traded to the power of 1.5, at the starting equity
    trades: Tensor  # 1 if an order can fill
    riskless: Tensor  # that cash in a long position would have earned
    rolls: Tensor  # 1 if a round trip is paid
    closes: Tensor  # 1 if the position is sold at this close
    locked: Tensor  # 1 if nothing can be bought, and −1 if nothing can be sold
    moment: Tensor  # equal, and above 0, for the symbols whose orders fill at the same time; 0 without a bar

    @classmethod
    def of(cls, simulation: Simulation, device: str, dtype: torch.dtype = torch.float32) -> Self:
        market, counts = simulation.market, np.diff(simulation.panel.bounds)

        def rule(name: str) -> np.ndarray:
            return market.rules[name].repeat(counts)

        def extra(name: str, otherwise: np.ndarray | float) -> np.ndarray:
            return np.where(rule("groups") & Group.EXTRAS, market.extras[name], otherwise)

        open_, close, days = market.bars["open"], market.bars["close"], extra("days", 0)
        real, unit, events = open_ / simulation.panel.factors, open_ * rule("multiplier"), extra("events", 0)
        with np.errstate(all="ignore"):  # in rows that are never traded
            spread = extra("half_spread", rule("half_spread")) + rule("slippage") + rule("slippage_points") / real
            for_units = rule("fee_per_unit") / (real * rule("multiplier"))
            fees = (rule("fee_rate") * (1 + side * spread) + for_units for side in (1, -1))
            columns = [
                open_ / np.roll(close, 1) - 1,
                close / open_ - 1,
                days * rule("borrow_rate"),
                days * rule("interest_rate"),
                extra("funding_rate", 0),
                *(spread + fee for fee in fees),
                rule("impact") * np.sqrt(rule("cash") / unit / np.roll(extra("volume", np.inf), 1)),
                ~(market.halted & (rule("groups") & Group.HALTS > 0)),
                extra("interest", 0) * rule("funded"),
                events & Event.ROLL > 0,
                (events & Event.SESSION_END | np.roll(events, -1) & Event.NEW_SESSION) > 0,
                extra("locked", 0),
                extra("moment", 0) + 1,
            ]
        return cls(*(torch.tensor(np.nan_to_num(column, posinf=0), dtype=dtype, device=device) for column in columns))

    def along(self, latest: Tensor) -> "Bars":
        """For the steps between (steps + 1, windows, symbols) of latest rows, which are −1 where none can be held."""
        before, after = latest[:-1], latest[1:]
        rows, moves, ends = torch.maximum(before, after), (after > before) & (before >= 0), (after < 0) & (before >= 0)
        bars = Bars(*(column[rows] for column in self))
        passing = {name: getattr(bars, name) * moves for name in bars._fields if name not in OF_ORDERS}
        return bars._replace(**passing, trades=bars.trades * moves + ends)


class Books(NamedTuple):
    returns: Tensor  # (steps, windows), after costs
    costs: Tensor
    held: Tensor  # (steps, windows, symbols), after the orders


def within_limits(weights: Tensor, least: float, most: float, max_gross: float) -> Tensor:
    weights = weights.clamp(least, most)
    return weights / (weights.abs().sum(-1, keepdim=True) / max_gross).clamp_min(1)


def keep_books(
    bars: Bars,
    listed: Tensor,
    due: Tensor,
    weights: Tensor,
    decide: Callable[[int, Tensor], Tensor],
    max_gross: float = math.inf,
) -> Books:
    """From these `weights` at the first close. `decide(step, weights)` gives the next, which count where `due`.
    `listed` says whether each symbol can still be held at the step's end."""
    order, waiting, growth, books = weights, torch.zeros_like(weights), torch.ones_like(weights[..., :1]), []
    has_carry, has_impact = bool(bars.borrow.any() or bars.interest.any()), bool(bars.impact.any())
    has_events = bool(bars.riskless.any() or bars.rolls.any() or bars.closes.any())
    has_locks, has_moments = bool(bars.locked.any()), bool((bars.moment > 1).any())
    # Only in these steps can a sale be held up. A symbol that has yet to list holds nothing.
    was_traded = bars.moment.cummax(0).values > 0
    was_traded |= weights != 0
    sticks = (listed & was_traded & ((bars.trades == 0) | (bars.locked != 0))).flatten(1).any(1).tolist()
    for step, bar in enumerate(map(Bars._make, zip(*bars, strict=True))):
        order, waiting = torch.where(due[step], decide(step, weights), order), waiting.masked_fill(due[step], 1)
        carry = _carry(weights, bar) if has_carry else 0.0
        equity, value = 1 + (weights * bar.gap).sum(-1, keepdim=True) - carry, weights * (1 + bar.gap)
        sizing, planned = equity, value
        if has_moments:
            staggered = _is_staggered(bar, (weights != 0) | (waiting * order != 0))
            sizing, planned = torch.where(staggered, 1, equity), torch.where(staggered, weights, value)
        wanted = order * sizing * listed[step]
        fills = bar.trades * waiting.masked_fill(~listed[step], 1)
        if has_locks:
            fills = fills * (bar.locked * (wanted - value) <= 0)
        finished = fills
        if sticks[step] and max_gross < math.inf:
            cut = _share_cut(planned.abs(), wanted.abs(), fills, waiting, max_gross * sizing)
            held_back = cut * (wanted.abs() - value.abs()).relu()
            wanted = wanted - wanted.sign() * held_back
            finished = fills * (held_back == 0)
        change, waiting = fills * (wanted - value), waiting * (1 - finished)
        held = value + change
        paid = change * torch.where(change > 0, bar.buying, -bar.selling) + held * bar.funding
        after = held * (1 + bar.move)
        if has_events:
            paid = paid + weights.relu() * bar.riskless + weights.abs() * bar.rolls * (bar.buying + bar.selling)
            paid = paid + bar.closes * after * torch.where(after > 0, bar.selling, -bar.buying)
            after = after * (1 - bar.closes)
        costs = (paid + bar.impact * growth.sqrt() * change.abs() ** 1.5 if has_impact else paid).sum(-1, keepdim=True)
        equity = (equity + (held * bar.move).sum(-1, keepdim=True) - costs).clamp_min(0.01)  # a ruin has no gradient
        weights, growth = after / equity, growth * equity.detach() if has_impact else growth
        books.append((equity[..., 0] - 1, (costs + carry)[..., 0], held))
    return Books(*map(torch.stack, zip(*books, strict=True)))


def _is_staggered(bar: Bars, involved: Tensor) -> Tensor:
    """Return whether the symbols that are held or ordered trade at different moments."""
    moments = bar.moment * involved
    return ((moments > 0) & (moments < moments.amax(-1, keepdim=True))).any(-1, keepdim=True)


def _share_cut(held: Tensor, wanted: Tensor, fills: Tensor, waiting: Tensor, most: Tensor) -> Tensor:
    """Return the share of the positions' growth that must wait for sales. Sizes are values, whether long or short."""
    growth = (fills * (wanted - held).relu()).sum(-1, keepdim=True)
    unsold = (waiting * (1 - fills) * (held - wanted).relu()).sum(-1, keepdim=True)
    gross = (held + fills * (wanted - held)).sum(-1, keepdim=True)
    cut = torch.minimum(unsold, gross - most)
    rounding = max(ROUNDING, 10 * torch.finfo(held.dtype).eps)
    share = cut * (cut > rounding) / growth.clamp_min(rounding)
    return torch.where(share > 1 - MIN_SHARE, 1, share)


def _carry(weights: Tensor, bar: Bars) -> Tensor:
    long = weights.relu()
    debt = (weights.sum(-1, keepdim=True) - 1).relu() / long.sum(-1, keepdim=True).clamp_min(1)
    return ((long - weights) * bar.borrow + debt * long * bar.interest).sum(-1, keepdim=True)
