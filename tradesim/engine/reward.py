"""Computes the reward, which is a weighted sum of terms such as profit, drawdown and the Sharpe ratio.

Each term has a function listed in `_BOUNDS`, and a weight of the same name. The function returns two parts, and the
term is `bound × tanh(first / bound) + second`. A simulation step only stores the parts. `sum_rewards` then applies the
tanh to many steps at once, which makes stepping on a CPU a fifth faster.

The parts are stored in an array of shape (planes, terms, steps), where planes 0 and 1 hold the first and second parts.
"""

import math
from typing import NamedTuple

from tradesim.compiler.jit import index, rule, side_by_side
from tradesim.engine.custom_term import RewardStep, call_reward_fn
from tradesim.engine.legs import total_costs
from tradesim.engine.segments import V6_BOUND, squash
from tradesim.engine.types import Account, Array, Leg, Market, Variant
from tradesim.market.indicators import TINY

PNL_SCALE = 10.0  # the reward for a gain of one volatility unit
DRAWDOWN_SCALE = 10.0  # the penalty for deepening the worst drawdown by one volatility unit
BAR_BOUND = 100.0  # leaves the reward linear on ordinary bars, and bounds it on gaps
SHARPE_BARS = 64  # the memory of the differential Sharpe ratio's exponential means
INITIAL_MEAN_SQUARE = 0.5  # of a bar's return, in volatility units
MIN_MEAN_SQUARE = 0.01  # added to the mean square, so that a flat spell cannot bring the variance to 0
PART_PLANES = 2


class Activity(NamedTuple):
    """An account's turnover, costs and exposure in one step. It is computed only for a user's `reward_fn`."""

    market_return: float
    costs: float  # in money
    traded: float  # the value traded
    gross: float  # the value held at the close, long or short
    value_bars: float  # the value held, times the bars for which it has been held


class Transition(NamedTuple):
    """The input to every reward term: an account before and after one step, with the bar's volatility and trading."""

    before: Account  # at the decision
    after: Account  # at the next close
    segment_scores: tuple[float, float]  # the v6 term's two parts, for the segments that ended
    vol: float  # the volatility unit, as known at the decision
    is_last: bool  # whether the episode has run out of bars
    terminated: bool  # by ruin or the drawdown limit
    activity: Activity
    position: float  # the target held at the close; in a portfolio, the net weight


@rule
def money_volatility(equity: float, vol: float) -> float:
    """Return equity × `vol`, a typical bar's move in money. It is kept above 0, since gains are divided by it."""
    return max(equity * vol, TINY)


@rule
def _bounded_return(before: Account, equity: float, vol: float) -> float:
    """Return the account's return over one bar, divided by the volatility `vol` and clipped to ±`BAR_BOUND`."""
    return min(max((equity - before.equity) / money_volatility(before.equity, vol), -BAR_BOUND), BAR_BOUND)


@rule
def v6(step: Transition) -> tuple[float, float]:
    """Return the default reward term, "v6": the volatility-scaled returns of the trades that closed in this step.

    The result is a pair: a part still to be bounded by tanh, and a part that already has been.
    """
    return step.segment_scores


@rule
def pnl(step: Transition) -> tuple[float, float]:
    """Return the profit reward term: 10 × the account's return over the bar / volatility (ATR over close).

    The result is the pair (value, 0). The caller bounds the first part by tanh, and adds the second unchanged.
    """
    # This division does not need the new equity, so a CPU does it while the order fills.
    scale = PNL_SCALE / money_volatility(step.before.equity, step.vol)
    return (step.after.equity - step.before.equity) * scale, 0.0


@rule
def ruin(step: Transition) -> tuple[float, float]:
    """Return the ruin reward term: (0, −1) if the account lost all its equity in this step, and otherwise (0, 0).

    The caller bounds the first part of the pair by tanh, and adds the second unchanged.
    """
    is_ruined = step.terminated and step.after.equity == 0.0
    return 0.0, -1.0 if is_ruined else 0.0


@rule
def drawdown(step: Transition) -> tuple[float, float]:
    """Return the drawdown reward term: −10 × the rise in the episode's worst drawdown / volatility (ATR over close).

    The result is the pair (value, 0). The caller bounds the first part by tanh, and adds the second unchanged. Only a
    new worst drawdown is penalised, since penalising every losing bar would duplicate the `loss_aversion` setting.
    """
    return -DRAWDOWN_SCALE * (step.after.worst_drawdown - step.before.worst_drawdown) / step.vol, 0.0


@rule
def sharpe(step: Transition) -> tuple[float, float]:
    """Return the reward term for how far this bar moves a running Sharpe ratio (Moody and Saffell, 2001).

    The result is the pair (value, 0). The caller bounds the first part by tanh, and adds the second unchanged.
    """
    move = _bounded_return(step.before, step.after.equity, step.vol)
    mean = step.before.mean_move
    mean_square = step.before.mean_square + MIN_MEAN_SQUARE
    variance = mean_square - mean * mean
    numerator = mean_square * (move - mean) - 0.5 * mean * (move * move - mean_square)
    return PNL_SCALE * numerator / (variance * math.sqrt(variance)), 0.0


@rule
def fn(step: Transition) -> tuple[float, float]:
    """Return zeros, as a placeholder for the user's `reward_fn` term, which `write_terms` computes separately."""
    return 0.0, 0.0


_BOUNDS = {v6: V6_BOUND, pnl: BAR_BOUND, ruin: 1.0, drawdown: BAR_BOUND, sharpe: BAR_BOUND, fn: BAR_BOUND}
TERMS = tuple(function.__name__ for function in _BOUNDS)
TERM_COUNT = len(TERMS)
CUSTOM_TERM = TERMS.index("fn")
_V6_TERM = TERMS.index("v6")
_PNL_TERM = TERMS.index("pnl")
_SHARPE_TERM = TERMS.index("sharpe")
_TERM_BOUNDS = tuple(_BOUNDS.values())
_parts_of_terms = side_by_side(list(_BOUNDS), (0.0, 0.0))


def term_planes(variant: Variant) -> int:
    """Return the length of the first axis of the (planes, terms, steps) array in which reward terms are stored.

    Plane 0 holds the part of each term that tanh will bound, and plane 1 the part that is added unchanged. With a
    user's `reward_fn`, further planes store its inputs when it fails, for the error message.
    """
    if not variant.custom_reward:
        return PART_PLANES
    return PART_PLANES + math.ceil(len(RewardStep._fields) / TERM_COUNT)


@rule
def updated_moments(variant: Variant, before: Account, equity: float, vol: float) -> tuple[float, float]:
    """Return the moving mean and mean square of volatility-scaled returns after a bar, for the Sharpe reward term."""
    if not variant.terms >> _SHARPE_TERM & 1:
        return before.mean_move, before.mean_square
    move = _bounded_return(before, equity, vol)
    mean = before.mean_move + (move - before.mean_move) / SHARPE_BARS
    mean_square = before.mean_square + (move * move - before.mean_square) / SHARPE_BARS
    return mean, mean_square


@rule
def activity_of(market: Market, leg: Leg, value: float, has_new_bar: bool) -> Activity:
    """Return one symbol's turnover, costs and exposure in a step, given its position's `value` at the close."""
    market_return = 0.0
    if has_new_bar:
        close = market.bars[leg.row].close
        market_return = (market.bars[leg.row + 1].close - close) / max(abs(close), TINY)
    traded = abs(leg.event.fill.units * leg.event.fill.price)
    traded += abs(leg.trade.fill.units * leg.trade.fill.price)
    traded += abs(leg.exit.fill.units * leg.exit.fill.price)
    traded *= market.rules[leg.symbol].multiplier
    return Activity(market_return, total_costs(leg), traded, abs(value), abs(value) * leg.position.bars_held)


@rule
def leg_reward(market: Market, profit: float, score: float) -> float:
    """Return the reward credited to one symbol of a portfolio, from its profit and its closed trades.

    `profit` is the bar's return divided by volatility, and `score` is the default (v6) reward of the trades that
    closed.
    """
    weights = market.reward_weights
    return weights[_V6_TERM] * score + weights[_PNL_TERM] * PNL_SCALE * profit


@rule
def write_terms(variant: Variant, market: Market, step: Transition, terms: Array) -> None:
    """Compute each reward term for a step, and store it in `terms` for `sum_rewards`. Zero-weight terms are skipped.

    `terms[0]` gets the part of each term that is to be bounded by tanh, and `terms[1]` the part to be added unchanged.
    """
    wanted = variant.terms & market.reward_terms[0]
    for term, (first, second) in enumerate(_parts_of_terms(wanted, step)):
        if wanted >> term & 1:
            terms[0, term] = first
            terms[1, term] = second
    if variant.custom_reward:
        _write_custom_term(variant, step, terms)


@rule
def _write_custom_term(variant: Variant, step: Transition, terms: Array) -> None:
    """Call the user's `reward_fn` and store its result in `terms`, with its inputs too if the result is not finite."""
    equity = step.before.equity
    activity = step.activity
    given = RewardStep(
        bar_return=(step.after.equity - equity) / equity,
        market_return=activity.market_return,
        volatility=step.vol,
        costs=activity.costs / equity,
        turnover=activity.traded / equity,
        position=step.position,
        exposure=activity.gross / equity,
        holding_time=activity.value_bars / activity.gross if activity.gross > 0.0 else 0.0,
        drawdown=1.0 - step.after.equity / step.after.peak,
        worst_drawdown=step.after.worst_drawdown,
        equity=step.after.equity,
        done=1.0 if step.is_last or step.terminated else 0.0,
    )
    first, second = call_reward_fn(variant, given)
    terms[0, CUSTOM_TERM] = first
    terms[1, CUSTOM_TERM] = second + 0.0 * first  # so that the second part shows a fault in either
    if not math.isfinite(first + second):
        for field, value in enumerate(given[:]):
            terms[PART_PLANES + field // TERM_COUNT, field % TERM_COUNT] = value


@rule
def custom_term_failed(variant: Variant, terms: Array) -> bool:
    """Return whether the user's `reward_fn` raised, or returned something that is not finite, in this step."""
    return variant.custom_reward != 0 and not math.isfinite(terms[1, CUSTOM_TERM])


@rule
def sum_rewards(market: Market, terms: Array, start: int, stop: int, rewards: Array) -> None:
    """Add up the weighted reward terms of the steps from `start` to `stop`, and write the totals into `rewards`.

    `terms` is (parts, terms, steps). A term's value is its part 0, bounded by tanh, plus its part 1. `terms[0]` is
    overwritten with each term's weighted contribution.
    """
    for offset in range(stop - start):
        rewards[index(start) + offset] = 0.0
    for term in range(TERM_COUNT):
        weight = market.reward_weights[term]
        bound = _TERM_BOUNDS[term]
        first = terms[0, term]
        second = terms[1, term]
        if weight != 0.0:
            for offset in range(stop - start):
                step = index(start) + offset
                first[step] = weight * (squash(first[step], bound) + second[step])
                rewards[step] += first[step]
