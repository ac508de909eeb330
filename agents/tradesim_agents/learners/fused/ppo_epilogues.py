"""PPO's sampling, and the gradients of `ppo_loss` and `value_loss` derived by hand, for one sample at a time.

A name `d_x` is the derivative of the minibatch's loss with respect to this sample's `x`.
"""

import math
from typing import NamedTuple

from tradesim.compiler import IntEnum, rule
from tradesim.engine import Array
from tradesim_agents.learners.band_rule import BandRule
from tradesim_agents.learners.distributions import LOG_SQRT_TWO_PI, STANDARD_NORMAL_ENTROPY
from tradesim_agents.learners.fused.band import add_scores, add_target, holds
from tradesim_agents.learners.fused.vectors import Vector, argmax, one_hot, read, read_column, softmax, total


class Term(IntEnum):
    """The index of each per-sample statistic, such as loss or entropy, in the array that the gradient functions write.

    The array is (statistics, samples), and each of its rows sums to that statistic's value for the minibatch.
    """

    # The fields of `LossTerms`, in its order.
    LOSS = 0
    ENTROPY = 1
    REFERENCE_KL = 2
    UPDATE_KL = 3
    WEIGHT = 4
    SCALAR_GRADIENT = 5  # the loss's derivative with respect to the actor's scalar parameter


class SamplingArguments(NamedTuple):
    """The inputs of the compiled action samplers, and the arrays in which they write actions and log probabilities."""

    inputs: Array  # (samples, size)
    band_rule: BandRule
    scalar: float  # the actor's one parameter outside its network: its hold bias, or its log standard deviation
    noise: Array  # (samples, outputs)
    actions: Array  # (samples,), written
    log_probs: Array  # (samples,), written


class PolicyLossArguments(NamedTuple):
    """The inputs of PPO's compiled policy loss, such as a minibatch's actions, old log probabilities and advantages.

    The loss writes its statistics into `terms`.
    """

    inputs: Array  # (samples, size)
    band_rule: BandRule
    scalar: float  # the actor's hold bias, or its log standard deviation
    has_reference: bool
    reference_outputs: Array  # (outputs, samples), from the reference policy's network
    reference_scalar: float
    actions: Array  # (samples,), as are the next three
    log_probs: Array
    advantages: Array
    weights: Array
    clip: float
    entropy_coef: float
    kl_coef: float
    terms: Array  # (terms, samples), written


class ValueLossArguments(NamedTuple):
    """The inputs of PPO's compiled value loss, such as a minibatch's old values, its returns and the clip range."""

    values: Array  # (samples,), as are the next two
    returns: Array
    weights: Array
    clip: float
    value_coef: float
    terms: Array  # (terms, samples), to whose loss this one is added


@rule
def _clipped_surrogate(
    log_prob: float, entropy: float, kl: float, row: int, loss: PolicyLossArguments
) -> tuple[float, float, float]:
    """Record one sample's PPO loss terms, and return the loss's derivatives by `log_prob`, `entropy` and `kl`."""
    weight = loss.weights[row] / len(loss.weights)
    advantage = loss.advantages[row]
    log_ratio = log_prob - loss.log_probs[row]
    ratio = math.exp(log_ratio)
    clipped_ratio = min(max(ratio, 1 - loss.clip), 1 + loss.clip)

    # Where the unclipped surrogate is the larger, the clipped one counts, and it has no gradient.
    excess = (ratio - clipped_ratio) * advantage
    surrogate_loss = excess * (excess > 0) - ratio * advantage
    surrogate_gradient = -ratio * advantage * (excess <= 0)

    terms = loss.terms
    terms[Term.LOSS, row] = weight * (surrogate_loss - loss.entropy_coef * entropy + loss.kl_coef * kl)
    terms[Term.ENTROPY, row] = weight * entropy
    terms[Term.REFERENCE_KL, row] = weight * kl
    terms[Term.UPDATE_KL, row] = weight * (ratio - 1 - log_ratio)
    terms[Term.WEIGHT, row] = weight
    return weight * surrogate_gradient, -weight * loss.entropy_coef, weight * loss.kl_coef


@rule
def _logits(outputs: Vector, inputs: Array, row: int, band_rule: BandRule, hold_bias: float) -> Vector:
    """Return a discrete actor's logits for sample `row`: its network's `outputs`, plus two additions.

    `hold_bias` is added to the action that keeps the current position. `band_rule`, a fixed rule that trades the return
    forecast in `inputs`, adds its score for each action.
    """
    biased = outputs + hold_bias * holds(outputs, inputs, row, band_rule)
    return add_scores(biased, inputs, row, band_rule)


@rule
def sample_categorical(outputs: Vector, row: int, sampling: SamplingArguments) -> Vector:
    """Sample a discrete action from a categorical actor's `outputs`, and return `outputs` unchanged.

    The action and its log probability are written at `row` of `sampling.actions` and `sampling.log_probs`.
    """
    logits = _logits(outputs, sampling.inputs, row, sampling.band_rule, sampling.scalar)
    _, log_probs = softmax(logits)
    action = argmax(logits + read(logits, sampling.noise[row]))
    sampling.actions[row] = action
    sampling.log_probs[row] = total(one_hot(logits, action) * log_probs)
    return outputs


@rule
def categorical_gradient(outputs: Vector, row: int, loss: PolicyLossArguments) -> Vector:
    """Return the gradient of PPO's policy loss with respect to a discrete actor's `outputs` for sample `row`.

    The sample's loss statistics, and the gradient for the actor's bias toward keeping its position, are written to
    `loss.terms`.
    """
    probs, log_probs = softmax(_logits(outputs, loss.inputs, row, loss.band_rule, loss.scalar))
    reference_log_probs = log_probs
    if loss.has_reference:
        reference_outputs = read_column(outputs, loss.reference_outputs, row)
        reference_logits = _logits(reference_outputs, loss.inputs, row, loss.band_rule, loss.reference_scalar)
        _, reference_log_probs = softmax(reference_logits)

    taken = one_hot(outputs, loss.actions[row])
    log_ratios = log_probs - reference_log_probs
    entropy = -total(probs * log_probs)
    kl = total(probs * log_ratios)
    d_log_prob, d_entropy, d_kl = _clipped_surrogate(total(taken * log_probs), entropy, kl, row, loss)

    d_logits = d_log_prob * (taken - probs) + probs * (d_kl * (log_ratios - kl) - d_entropy * (log_probs + entropy))
    loss.terms[Term.SCALAR_GRADIENT, row] = total(d_logits * holds(outputs, loss.inputs, row, loss.band_rule))
    return d_logits


@rule
def _normal_log_prob(z_score: float, log_std: float) -> float:
    """Return the log density of a normal distribution at a point that is `z_score` deviations from its mean."""
    return -LOG_SQRT_TWO_PI - log_std - 0.5 * z_score * z_score


@rule
def sample_normal(outputs: Vector, row: int, sampling: SamplingArguments) -> Vector:
    """Sample a continuous action from a Gaussian actor's `outputs`, and return `outputs` unchanged.

    The action and its log density are written at `row` of `sampling.actions` and `sampling.log_probs`.
    """
    log_std = sampling.scalar
    mean = add_target(total(outputs), sampling.inputs, row, sampling.band_rule)
    z_score = sampling.noise[row, 0]
    sampling.actions[row] = mean + math.exp(log_std) * z_score
    sampling.log_probs[row] = _normal_log_prob(z_score, log_std)
    return outputs


@rule
def normal_gradient(outputs: Vector, row: int, loss: PolicyLossArguments) -> Vector:
    """Return the gradient of PPO's policy loss with respect to a Gaussian actor's one output for sample `row`.

    The sample's loss statistics, and the gradient for the log standard deviation, are written to `loss.terms`.
    """
    output = total(outputs)
    log_std = loss.scalar
    inverse_std = math.exp(-log_std)
    z_score = (loss.actions[row] - add_target(output, loss.inputs, row, loss.band_rule)) * inverse_std

    # Without a reference, the actor is compared with itself. The band rule's target is in both means, and cancels.
    reference_output = loss.reference_outputs[0, row] if loss.has_reference else output
    reference_log_std = loss.reference_scalar if loss.has_reference else log_std
    mean_gap = output - reference_output
    reference_precision = math.exp(-2 * reference_log_std)
    variance_ratio = math.exp(2 * (log_std - reference_log_std))
    kl = reference_log_std - log_std + 0.5 * (variance_ratio + mean_gap * mean_gap * reference_precision - 1)

    entropy = log_std + STANDARD_NORMAL_ENTROPY
    d_log_prob, d_entropy, d_kl = _clipped_surrogate(_normal_log_prob(z_score, log_std), entropy, kl, row, loss)
    d_log_std = d_log_prob * (z_score * z_score - 1) + d_entropy + d_kl * (variance_ratio - 1)
    d_mean = d_log_prob * z_score * inverse_std + d_kl * mean_gap * reference_precision
    loss.terms[Term.SCALAR_GRADIENT, row] = d_log_std
    return one_hot(outputs, 0) * d_mean


@rule
def value_gradient(outputs: Vector, row: int, loss: ValueLossArguments) -> Vector:
    """Return the gradient of PPO's clipped value loss with respect to the critic's output for sample `row`.

    The loss, times `loss.value_coef` and the sample's weight, is also added to the statistics in `loss.terms`.
    """
    value = total(outputs)
    old_value = loss.values[row]
    error = value - loss.returns[row]
    clipped_value = min(max(value, old_value - loss.clip), old_value + loss.clip)
    clipped_error = error + (clipped_value - value)  # within the clip, this equals `error` to the last bit

    # The larger error counts, and the clipped one has no gradient. Multiplying by the tests avoids a branch.
    counted_error = error * (abs(clipped_error) <= abs(error))
    counted_clipped_error = clipped_error * (abs(clipped_error) > abs(error))
    squared_error = counted_error * counted_error + counted_clipped_error * counted_clipped_error

    weight = loss.value_coef * loss.weights[row] / len(loss.weights)
    loss.terms[Term.LOSS, row] += weight * (0.5 * squared_error)
    return one_hot(outputs, 0) * (weight * counted_error)
