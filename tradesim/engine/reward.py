"""The reward is a weighted sum of terms. Each has a function in `_BOUNDS`, and a weight of the same name.

A function gives two parts, and its term is `squash(first, bound) + second`. The step only writes the parts down, and
`pay` then squashes many at once, which makes a CPU's step a fifth faster.
"""

import math
from typing import Any, NamedTuple

from numba import types
from numba.extending import overload

from tradesim.compiler.jit import RULE_OPTIONS, index, rule, side_by_side
from tradesim.engine.legs import Leg, Reason, costs_of
from tradesim.engine.types import Account, Array, Market, Position, Rules, Variant
from tradesim.market.indicators import TINY

V6_BOUND = 10.0
PNL_SCALE = 10.0  # for a gain of one ordinary move
BAR_BOUND = 100.0  # linear on ordinary bars, and bounded on gaps
SHARPE_BARS = 64  # over which the differential Sharpe ratio's moments fade
DEFAULT_SQUARE, LEAST_SQUARE = 0.5, 0.01  # of a bar's return in ordinary moves: at first, and added against flat spells


class RewardStep(NamedTuple):
    """What a `reward_fn` is given. Each is a float, and money is a fraction of the equity at the decision."""

    bar_return: float  # of the account, after costs
    market_return: float  # from close to close; in a portfolio, the symbols' mean
    volatility: float  # an ordinary bar's move, as known at the decision
    costs: float  # fees, slippage, borrowing and funding
    turnover: float  # the value traded
    position: float  # the target held at the close; in a portfolio, the net weight
    exposure: float  # the value held at the close, long or short
    holding_time: float  # bars since the position was taken; in a portfolio, the mean by value
    drawdown: float  # from the episode's peak: 0.1 is 10% below it
    worst_drawdown: float  # of the episode so far
    equity: float  # in money
    done: float  # 1 in an episode's last step


class Flows(NamedTuple):
    """Of the legs, for a `RewardStep`. Kernels without a `reward_fn` never work them out."""

    market_return: float
    costs: float  # this and the next two are money
    traded: float
    gross: float
    held: float  # bars × money


class Step(NamedTuple):
    """What a term may read."""

    before: Account  # at the decision
    after: Account  # at the next close
    segments: tuple[float, float]  # the scores of those that ended: of one as it is, and the squashed sum of the rest
    vol: float  # an ordinary bar's move, as known at the decision
    last: bool  # the episode has run out of bars
    terminated: bool  # by ruin or the drawdown limit
    flows: Flows
    position: float


@rule
def squash(x: float, bound: float) -> float:
    """bound × tanh(x / bound), to 1e-12 of the bound. Unlike the library's tanh, it can be vectorised.

    With e^z ≈ up / down (a Padé approximant, exact to rounding this near 0), tanh(16z) is a ratio of 32nd powers.
    """
    z = min(max(x * (1.0 / (16.0 * bound)), -1.25), 1.25)
    square = z * z
    even, odd = 1.0 + square * (3.0 / 28.0 + square * (1.0 / 1680.0)), z * (0.5 + square * (1.0 / 84.0))
    up, down = even + odd, even - odd
    for _ in range(5):
        up, down = up * up, down * down
    return bound * (up - down) / (up + down)


@rule
def ordinary_gain(equity: float, vol: float) -> float:
    """An ordinary bar's move in money. It is a divisor, and equity can wear down to almost nothing."""
    return max(equity * vol, TINY)


@rule
def _segment_gain(position: Position, equity: float) -> float:
    return (max(equity, 0.0) - position.start_equity) * (position.target != 0.0)


@rule
def _chance_gain(position: Position, vol: float) -> float:
    return max(position.start_equity * vol * math.sqrt(max(position.bars_held, 1.0)), TINY)


@rule
def segment_move(position: Position, equity: float, vol: float) -> float:
    """The open segment's return so far, in units of the move that chance would make in as many bars."""
    return _segment_gain(position, equity) / _chance_gain(position, vol)


@rule
def _segment_score(position: Position, equity: float, vol: float, rules: Rules) -> float:
    """Here and in `pnl`, the division does not wait for the new equity, so a CPU does it while the order fills."""
    gain, scale = _segment_gain(position, equity), 10.0 / _chance_gain(position, vol)
    return (max(gain, 0.0) + rules.loss_aversion * min(gain, 0.0)) * scale


@rule
def ended_segments(leg: Leg, offset: float, equity: float, vol: float, last: bool, rules: Rules) -> tuple[float, float]:
    """One leg's `Step.segments`, from its equity at the close, and the `offset` of its equity from its fills'. The
    last step scores the open segment too, so that holding cannot hide a loss."""
    first, second = 0.0, 0.0
    if leg.order.reason == Reason.ORDER:
        first = _segment_score(leg.order.closed, offset + leg.order.boundary, vol, rules)
    if leg.event.reason == Reason.SESSION_END:
        second += squash(_segment_score(leg.event.closed, offset + leg.event.boundary, vol, rules), V6_BOUND)
    if leg.exit.reason != Reason.NONE:
        second += squash(_segment_score(leg.exit.closed, equity, vol, rules), V6_BOUND)
    if last:
        second += squash(_segment_score(leg.position, equity, vol, rules), V6_BOUND)
    return first, second


@rule
def v6(step: Step) -> tuple[float, float]:
    return step.segments


@rule
def pnl(step: Step) -> tuple[float, float]:
    return (step.after.equity - step.before.equity) * (PNL_SCALE / ordinary_gain(step.before.equity, step.vol)), 0.0


@rule
def ruin(step: Step) -> tuple[float, float]:
    return 0.0, -1.0 if step.terminated and step.after.equity == 0.0 else 0.0


@rule
def drawdown(step: Step) -> tuple[float, float]:
    """Only a new low for the episode counts: a penalty on every falling bar would just be loss aversion again."""
    return -10.0 * (step.after.deepest - step.before.deepest) / step.vol, 0.0


@rule
def _move(before: Account, equity: float, vol: float) -> float:
    return min(max((equity - before.equity) / ordinary_gain(before.equity, vol), -BAR_BOUND), BAR_BOUND)


@rule
def sharpe(step: Step) -> tuple[float, float]:
    """The differential Sharpe ratio (Moody and Saffell, 2001): how far this bar moves a fading Sharpe ratio."""
    move, mean = _move(step.before, step.after.equity, step.vol), step.before.mean_move
    square = step.before.mean_square + LEAST_SQUARE
    variance = square - mean * mean
    return PNL_SCALE * (square * (move - mean) - 0.5 * mean * (move * move - square)) / (
        variance * math.sqrt(variance)
    ), 0.0


@rule
def fn(step: Step) -> tuple[float, float]:
    """The user's, which `note_terms` fills in."""
    return 0.0, 0.0


_BOUNDS = {v6: V6_BOUND, pnl: BAR_BOUND, ruin: 1.0, drawdown: BAR_BOUND, sharpe: BAR_BOUND, fn: BAR_BOUND}
TERMS = tuple(function.__name__ for function in _BOUNDS)
_bounds, _parts = tuple(_BOUNDS.values()), side_by_side(list(_BOUNDS), (0.0, 0.0))
_V6, _PNL, _SHARPE, OWN = map(TERMS.index, ("v6", "pnl", "sharpe", "fn"))
_COUNT = len(TERMS)


def planes(variant: Variant) -> int:
    """Of a table of terms: one for each part, and room for the `RewardStep` on which a `reward_fn` fails."""
    return 2 + -(-len(RewardStep._fields) // _COUNT) * bool(variant.own)


@rule
def at_close(variant: Variant, before: Account, cash: float, equity: float, vol: float) -> Account:
    mean, square = before.mean_move, before.mean_square
    if variant.terms >> _SHARPE & 1:
        move = _move(before, equity, vol)
        mean, square = mean + (move - mean) / SHARPE_BARS, square + (move * move - square) / SHARPE_BARS
    return Account(
        cash, equity, max(before.peak, equity), max(before.deepest, 1.0 - equity / before.peak), mean, square
    )


@rule
def flows_of(market: Market, leg: Leg, value: float, moved: bool) -> Flows:
    """Of a leg that is worth `value` at its close. One that has not `moved` had no new bar."""
    (symbol, row, _), event, order, exit_ = leg.decision, leg.event, leg.order, leg.exit
    before = market.bars[row].close
    return Flows(
        (market.bars[row + 1].close - before) / max(abs(before), TINY) if moved else 0.0,
        costs_of(leg),
        (abs(event.units * event.price) + abs(order.units * order.price) + abs(exit_.units * exit_.price))
        * market.rules[symbol].multiplier,
        abs(value),
        abs(value) * leg.position.bars_held,
    )


def _as_parts(value: Any) -> tuple[float, float]:
    return value if isinstance(value, tuple) else (0.0, value)


@overload(_as_parts, jit_options=RULE_OPTIONS, strict=False)
def _compile_as_parts(value: Any) -> Any:
    if isinstance(value, types.BaseTuple):
        return lambda value: (1.0 * value[0], 1.0 * value[1])
    return lambda value: (0.0, 1.0 * value)


def own_reward(variant: Variant, step: RewardStep) -> tuple[float, float]:
    """A `reward_fn` gives a number, or two parts as any term does."""
    try:
        return _as_parts(vars(type(variant))["reward_fn"](step))
    except Exception:  # as compiled code does
        return 0.0, math.nan


@overload(own_reward, jit_options=RULE_OPTIONS, strict=False)
def _compile_own_reward(variant: Any, step: Any) -> Any:
    function = getattr(variant.instance_class, "reward_fn", None)
    return (lambda variant, step: _as_parts(function(step))) if function else (lambda variant, step: (0.0, 0.0))


@overload(own_reward, jit_options=RULE_OPTIONS, strict=False, target="cpu")
def _compile_own_reward_to_catch(variant: Any, step: Any) -> Any:
    """An exception on a worker thread would be lost, with the rest of that thread's envs. CUDA has no `try`."""
    function: Any = getattr(variant.instance_class, "reward_fn", None)

    def caught(variant: Variant, step: RewardStep) -> tuple[float, float]:
        try:
            return _as_parts(function(step))
        except Exception:
            return 0.0, math.nan

    return caught if function else lambda variant, step: (0.0, 0.0)


@rule
def _note_own(variant: Variant, step: Step, terms: Array) -> None:
    before, after, flows = step.before.equity, step.after, step.flows
    given = RewardStep(
        (after.equity - before) / before,
        flows.market_return,
        step.vol,
        flows.costs / before,
        flows.traded / before,
        step.position,
        flows.gross / before,
        (flows.held / flows.gross if flows.gross > 0.0 else 0.0),
        1.0 - after.equity / after.peak,
        after.deepest,
        after.equity,
        1.0 if step.last or step.terminated else 0.0,
    )
    first, second = own_reward(variant, given)
    terms[0, OWN], terms[1, OWN] = first, second + 0.0 * first  # so that the second shows a fault in either
    if not math.isfinite(first + second):
        for at, each in enumerate(given[:]):
            terms[2 + at // _COUNT, at % _COUNT] = each


@rule
def has_failed(variant: Variant, terms: Array) -> bool:
    return variant.own != 0 and not math.isfinite(terms[1, OWN])


@rule
def leg_reward(market: Market, move: float, score: float) -> float:
    """What one leg has earned of the terms that are sums over legs. `move` is its profit over equity × its own vol."""
    return market.weights[_V6] * score + market.weights[_PNL] * PNL_SCALE * move


@rule
def note_terms(variant: Variant, market: Market, step: Step, terms: Array) -> None:
    """`terms` is (planes, terms). Those of a term that is off are left as they are."""
    wanted = variant.terms & market.rules[0].terms
    for at, (first, second) in enumerate(_parts(wanted, step)):
        if wanted >> at & 1:
            terms[0, at], terms[1, at] = first, second
    if variant.own:
        _note_own(variant, step, terms)


@rule
def pay(market: Market, terms: Array, start: int, stop: int, rewards: Array) -> None:
    """Make `terms[0]` the weighted terms, and `rewards` their sums, for these noted steps of `terms`."""
    for count in range(stop - start):
        rewards[index(start) + count] = 0.0
    for at in range(len(_bounds)):
        weight, bound, first, second = market.weights[at], _bounds[at], terms[0, at], terms[1, at]
        if weight != 0.0:
            for count in range(stop - start):
                step = index(start) + count
                first[step] = weight * (squash(first[step], bound) + second[step])
                rewards[step] += first[step]
