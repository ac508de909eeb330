"""The one compiled forward pass, by which backtests, validation and paper trading decide without torch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from tradesim.compiler.jit import compiled, index, rule, subroutine
from tradesim.compiler.simd import (
    BLOCK_WIDTH,
    VECTOR_WIDTH,
    add_scaled,
    aligned_zeros,
    load,
    padded,
    store,
    where_positive,
    zeros,
)
from tradesim.engine.observation import Snapshot, observe
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Account, Array, Market, Position, Rules, Variant


class Network(NamedTuple):
    """Linear layers with ReLU between them."""

    sizes: Array  # (layers + 1,) int64
    weights: Array  # float32: for each layer its bias, then its (inputs, outputs) matrix, all in padded rows
    position_at: int  # where the observation has the position
    held: Array  # (actions,) float32: the observed position that each action would keep; empty for a Box
    hold_bias: float  # added to that action's score
    low: float  # a Box's bounds
    high: float
    # With a weight above 0, the scores are added to those of the band rule on the forecast, the last value observed.
    rule_weight: float = 0.0
    band: float = 1.0
    risk: float = 1.0
    # With a width of 0 or more, the score and the forecast times `lean` make an aim, to be within that width of.
    width: float = -1.0
    lean: float = 0.0
    unit: float = 1.0  # the target that is observed as a position of 1
    listed_at: int = 0  # where a symbol's own observation tells whether a portfolio can hold it
    # The first layer sees the `memory` before the observation. A GRU's `gates` update it, or else the callback does.
    memory: int = 0
    gates: Array = np.zeros(0, np.float32)  # laid out as two layers: of the observation, and of the memory
    callback: int = 0  # the address of a `Callback`. With no layers, its answer is the action

    @classmethod
    def absent(cls) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros(0, np.float32), 0, np.zeros(0, np.float32), 0.0, 0.0, 0.0)

    def scratch(self) -> Array:
        """Room for three layers' activations. The observation goes in the first row."""
        return aligned_zeros(3, padded(max([1 + 3 * self.memory, *self.sizes.tolist()])))

    def action(self, observation: Array, memory: Array) -> float:
        """Return the action for one scaled observation, or NaN if there is none. Updates `memory` in place."""
        scratch = self.scratch()
        scratch[0, : len(observation)] = observation
        return best_action(self, scratch, memory)

    def blank_memory(self, *shape: int) -> Array:
        return np.zeros((*shape, self.memory), np.float32)


def laid_out(layers: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Torch's (weight, bias) pairs, as `Network.weights`."""
    tables = (
        np.pad(np.vstack([bias, weight.T]), ((0, 0), (0, padded(len(bias)) - len(bias)))) for weight, bias in layers
    )
    cells = np.concatenate([table.ravel() for table in tables])
    (weights := aligned_zeros(len(cells)))[:] = cells
    return weights


@subroutine
def _linear(weights: Array, at: int, inputs: Array, count: int, outputs: Array, width: int, relu: bool) -> int:
    """The layer that starts at `weights[at]`. Returns where the next one does."""
    step = (width + VECTOR_WIDTH - 1) // VECTOR_WIDTH * VECTOR_WIDTH
    wide = step // BLOCK_WIDTH * BLOCK_WIDTH
    for column in range(0, wide, BLOCK_WIDTH):
        store(_sums(zeros(BLOCK_WIDTH), weights, at + column, step, inputs, count, relu), outputs, (column,))
    for column in range(wide, step, VECTOR_WIDTH):
        store(_sums(zeros(VECTOR_WIDTH), weights, at + column, step, inputs, count, relu), outputs, (column,))
    return at + (count + 1) * step


@rule
def _sums(zero: Any, weights: Array, at: int, step: int, inputs: Array, count: int, relu: bool) -> Any:
    # Four sums run side by side, in a fixed order: the same bits on every CPU that fuses multiply and add.
    a, b, c, d = load(zero, weights, (at,)), zero, zero, zero
    for four in range(count >> 2):
        i = index(4 * four)
        a = add_scaled(a, inputs[i], load(zero, weights, (at + (i + 1) * step,)))
        b = add_scaled(b, inputs[i + 1], load(zero, weights, (at + (i + 2) * step,)))
        c = add_scaled(c, inputs[i + 2], load(zero, weights, (at + (i + 3) * step,)))
        d = add_scaled(d, inputs[i + 3], load(zero, weights, (at + (i + 4) * step,)))
    for i in range(count & ~3, count):
        d = add_scaled(d, inputs[index(i)], load(zero, weights, (at + (i + 1) * step,)))
    sums = add_scaled(add_scaled(a, 1.0, b), 1.0, add_scaled(c, 1.0, d))
    return where_positive(sums, sums) if relu else sums


@intrinsic
def _call(typing_context: Any, address: Any = None, inputs: Any = None, memory: Any = None) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)] * 2)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return numba.float64(numba.int64, numba.int64, numba.int64), generate


@rule
def _remember(network: Network, scratch: Array, memory: Array) -> None:
    width, seen, recalled = network.memory, scratch[1], scratch[2]
    second = _linear(network.gates, 0, scratch[0], network.sizes[0] - width, seen, 3 * width, False)
    _linear(network.gates, second, memory, width, recalled, 3 * width, False)
    for at in range(width):
        reset = 1.0 / (1.0 + math.exp(-seen[at] - recalled[at]))
        kept = 1.0 / (1.0 + math.exp(-seen[width + at] - recalled[width + at]))
        new = math.tanh(seen[2 * width + at] + reset * recalled[2 * width + at])
        memory[at] = new + kept * (memory[at] - new)


@rule
def rule_score(target: Any, position: Any, forecast: Any, band: float, risk: float) -> Any:
    """The band rule takes the target that scores most: what it is forecast to earn, less its risk and the cost of
    getting there. The largest position counts as 1. Learners call this on tensors."""
    return target * (forecast - risk * target) / band - abs(target - position)


@compiled(_nrt=False)
def best_action(network: Network, scratch: Array, memory: Array) -> float:
    """`choose`, for Python to call."""
    return choose(network, scratch, memory)


@rule
def choose(network: Network, scratch: Array, memory: Array) -> float:
    """For the observation in `scratch[0]`. NaN if a score is not finite, since no choice would then mean anything."""
    sizes, at, band, risk = network.sizes, 0, network.band, network.risk
    if network.callback:
        answer = _call(network.callback, scratch.ctypes.data, memory.ctypes.data)
        if sizes.size == 1 or math.isnan(answer):
            return answer
    elif network.memory:
        _remember(network, scratch, memory)
    for place in range(sizes[0] - 1 if network.memory else -1, -1, -1):
        scratch[0, place] = memory[place] if place < network.memory else scratch[0, place - network.memory]
    position, forecast = scratch[0, network.position_at], scratch[0, sizes[0] - 1]
    for layer in range(sizes.size - 1):
        inputs, outputs, hidden = scratch[layer & 1], scratch[~layer & 1], layer < sizes.size - 2
        at = _linear(network.weights, at, inputs, sizes[layer], outputs, sizes[layer + 1], hidden)
    scores = scratch[(sizes.size - 1) % 2]
    for output in range(sizes[-1]):
        if not math.isfinite(scores[output]):
            return math.nan
    if network.held.size == 0:
        middle, half = (network.high + network.low) / 2, (network.high - network.low) / 2
        target, unit = middle + half * scores[0], network.unit
        if network.width >= 0.0:
            aim = scores[0] + network.lean * forecast
            target = min(max(position, aim - network.width), aim + network.width) * unit
        elif network.rule_weight:
            ruled = min(max(position, (forecast - band) / (2 * risk)), (forecast + band) / (2 * risk))
            target = min(max(ruled * unit, network.low), network.high) + half * scores[0]
        if network.width >= 0.0 or network.rule_weight:
            target = np.float32(target / unit) * unit  # as it will be observed, so that holding it is no order
        return min(max(target, network.low), network.high)
    best, top = 0, -np.inf
    for action in range(network.held.size):
        score = scores[action] + (network.hold_bias if network.held[action] == position else 0.0)
        if network.rule_weight:
            score += network.rule_weight * rule_score(network.held[action], position, forecast, band, risk)
        if score > top:
            best, top = action, score
    return float(best)


@rule
def act(
    variant: Variant,
    market: Market,
    rules: Rules,
    row: int,
    account: Account,
    position: Position,
    network: Network,
    scratch: Array,
    memory: Array,
) -> float:
    """The network's action at this row's close."""
    observe(variant, market, row, Snapshot(account, position, rules, market.bars[row], True), scratch[0])
    return choose(network, scratch, memory)


def action_positions(settings: MarketSettings) -> np.ndarray:
    """For each action, the observed position at which it places no order. Continuous actions have none."""
    positions = np.array(settings.positions if settings.action_type == "discrete" else [])
    return (positions * settings.position_scale).astype(np.float32)
