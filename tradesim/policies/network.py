"""The one compiled forward pass, by which backtests, validation and paper trading decide without torch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from tradesim.compiling import compiled, rule
from tradesim.engine.observation import Standing, observe
from tradesim.engine.settings import MarketSettings
from tradesim.engine.tables import Account, Array, Market, Position, Rules, Variant


class Network(NamedTuple):
    """Linear layers with ReLU between them."""

    sizes: Array  # (layers + 1,) int64
    weights: Array  # float32: for each layer its bias, then its (inputs, outputs) matrix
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
        return np.zeros((3, self.sizes.max(initial=1 + 3 * self.memory)), np.float32)

    def blank_memory(self, *shape: int) -> Array:
        return np.zeros((*shape, self.memory), np.float32)


def laid_out(layers: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Torch's (weight, bias) pairs, as `Network.weights`."""
    return np.concatenate([part for weight, bias in layers for part in (bias, weight.T.ravel())]).astype(np.float32)


@rule
def _linear(weights: Array, inputs: Array, outputs: Array) -> None:
    # Rows are added four at a time, in a fixed order: vectorised, yet the same bits on every CPU.
    count, width = inputs.size, outputs.size
    for j in range(width):
        outputs[j] = weights[j]
    for i in range(0, count - 3, 4):
        a, b = weights[(i + 1) * width :], weights[(i + 2) * width :]
        c, d = weights[(i + 3) * width :], weights[(i + 4) * width :]
        xa, xb, xc, xd = inputs[i], inputs[i + 1], inputs[i + 2], inputs[i + 3]
        for j in range(width):
            outputs[j] += (xa * a[j] + xb * b[j]) + (xc * c[j] + xd * d[j])
    for i in range(count - count % 4, count):
        a, xa = weights[(i + 1) * width :], inputs[i]
        for j in range(width):
            outputs[j] += xa * a[j]


@intrinsic
def _call(typing_context: Any, address: Any = None, inputs: Any = None, memory: Any = None) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [ir.IntType(64)] * 2)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return numba.float64(numba.int64, numba.int64, numba.int64), generate


@rule
def _remember(network: Network, scratch: Array, memory: Array) -> None:
    width = network.memory
    count, seen, recalled = network.sizes[0] - width, scratch[1, : 3 * width], scratch[2, : 3 * width]
    _linear(network.gates, scratch[0, :count], seen)
    _linear(network.gates[(count + 1) * 3 * width :], memory[:width], recalled)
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
        inputs, outputs = scratch[layer % 2, : sizes[layer]], scratch[1 - layer % 2, : sizes[layer + 1]]
        if layer:
            for i in range(inputs.size):
                inputs[i] = max(inputs[i], np.float32(0))
        _linear(network.weights[at:], inputs, outputs)
        at += (inputs.size + 1) * outputs.size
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
    observe(variant, market, row, Standing(account, position, rules, market.bars[row], True), scratch[0])
    return best_action(network, scratch, memory)


def held_positions(settings: MarketSettings) -> np.ndarray:
    """For each action, the observed position at which it places no order. Continuous actions have none."""
    positions = np.array(settings.positions if settings.action_type == "discrete" else [])
    return (positions * settings.position_scale).astype(np.float32)
