"""The losses of the clipped policy gradient (Schulman et al., 2017), each with its slope."""

from typing import Any, NamedTuple

from tradesim.compiler.jit import rule
from tradesim.engine.types import Array
from tradesim_agents.control.rules import SLOTS
from tradesim_agents.learners.fused.columns import Column, Number, clamp, exp, one_at, total

# The rows of a table of samples. Advantages are standardised. Weights average 1, and are 0 where an env only restarted.
ACTION, LOG_PROBABILITY, VALUE, ADVANTAGE, RETURN, WEIGHT = range(6)
# The rows of a table of measures, which add up to a minibatch's means. KL is from the reference, and MOVED is the KL
# from the rollout's policy. OWN_SLOPE is the loss's in the policy's one parameter outside its network.
MEASURES = COUNT, LOSS, ENTROPY, KL, MOVED, OWN_SLOPE = range(6)
ENTROPY_COEF, KL_COEF = map(SLOTS.index, ("entropy_coef", "kl_coef"))


class Objective(NamedTuple):
    samples: Array
    bus: Array
    clip: float
    measures: Array


@rule
def clipped_policy_loss(ratio: Number, advantage: Number, clip: float) -> tuple[Number, Number]:
    """−min(ratio × A, clipped ratio × A), and its slope in the log of the ratio."""
    excess = (ratio - clamp(ratio, 1 - clip, 1 + clip)) * advantage
    return excess * (excess > 0) - ratio * advantage, -ratio * advantage * (excess <= 0)


@rule
def clipped_value_loss(value: Number, old: Number, target: Number, clip: float) -> tuple[Number, Number]:
    """Half the greater of the two squared errors, and its slope in the value."""
    error = value - target
    clipped = error + (clamp(value, old - clip, old + clip) - value)  # within the clip, equal to the last bit
    slope, past = error * (abs(clipped) <= abs(error)), clipped * (abs(clipped) > abs(error))
    return 0.5 * (slope * slope + past * past), slope


@rule
def weigh(log_probability: Number, entropy: Number, kl: Number, at: Any, goal: Objective) -> tuple[Number, ...]:
    """Notes a sample's measures. Returns the slopes of the minibatch's loss in those three."""
    samples, measures, entropy_coef, kl_coef = goal.samples, goal.measures, goal.bus[ENTROPY_COEF], goal.bus[KL_COEF]
    weight, log_ratio = samples[WEIGHT, at] / samples.shape[1], log_probability - samples[LOG_PROBABILITY, at]
    ratio = exp(log_ratio)
    loss, slope = clipped_policy_loss(ratio, samples[ADVANTAGE, at], goal.clip)
    measures[COUNT, at], measures[LOSS, at] = weight, weight * (loss - entropy_coef * entropy + kl_coef * kl)
    measures[ENTROPY, at], measures[KL, at] = weight * entropy, weight * kl
    measures[MOVED, at] = weight * (ratio - 1 - log_ratio)
    return weight * slope, -weight * entropy_coef, weight * kl_coef


@rule
def value_slopes(outputs: Column, at: Any, samples: Array, clip: float, coef: float, measures: Array) -> Column:
    loss, slope = clipped_value_loss(total(outputs), samples[VALUE, at], samples[RETURN, at], clip)
    weight = coef * samples[WEIGHT, at] / samples.shape[1]
    measures[LOSS, at] += weight * loss
    return one_at(outputs, 0) * (weight * slope)
