"""DQN's choice of action, and the gradient of `dqn_loss` derived by hand, for one transition at a time.

A name `d_x` is the derivative of the batch's loss with respect to this transition's `x`.
"""

from typing import NamedTuple

from tradesim.compiler import IntEnum, rule
from tradesim.engine import Array
from tradesim_agents.learners.band_rule import BandRule
from tradesim_agents.learners.dqn import GREEDY, KL_TEMPERATURE
from tradesim_agents.learners.fused.band import add_scores
from tradesim_agents.learners.fused.vectors import (
    Vector,
    append,
    argmax,
    drop_last,
    last,
    one_hot,
    read,
    read_column,
    softmax,
    total,
)


class Term(IntEnum):
    """The index of each per-transition statistic (loss, KL, TD error) in the array that `td_gradient` writes."""

    LOSS = 0  # sums to the batch's loss
    REFERENCE_KL = 1  # sums to the batch's mean KL
    TD_ERROR = 2


class ActingArguments(NamedTuple):
    """The inputs of the compiled ε-greedy `choose_action`, and the array in which it writes the actions."""

    observations: Array  # (rows, size)
    band_rule: BandRule
    exploration: Array  # (rows,) int64: an exploring action, or GREEDY
    actions: Array  # (rows,), written


class TdLossArguments(NamedTuple):
    """The inputs of the compiled DQN loss: a batch of transitions, their next-state network outputs, and weights.

    The loss writes its statistics into `terms`. `Transitions` documents the shapes of the first six fields.
    """

    observations: Array
    next_observations: Array
    action_counts: Array
    actions: Array
    returns: Array
    discounts: Array
    weights: Array  # (transitions,)
    band_rule: BandRule
    online_next_outputs: Array  # (outputs, transitions): the online network's, for the next observations
    target_next_outputs: Array  # (outputs, transitions): the target network's, for the next observations
    has_reference: bool
    reference_outputs: Array  # (outputs, transitions): the reference network's, for the observations
    bonuses: Array  # (actions,)
    reward_unit: float
    kl_coef: float
    terms: Array  # (terms, transitions), written


@rule
def _q_values(outputs: Vector, observations: Array, row: int, band_rule: BandRule) -> Vector:
    """Return each action's Q-value from a dueling network's `outputs`: the advantages, then the state's value.

    `band_rule`, a fixed rule that trades the return forecast in `observations[row]`, adds its scores to the advantages.
    """
    num_actions = len(band_rule.positions)
    advantages = add_scores(drop_last(outputs), observations, row, band_rule)
    state_value = last(outputs)
    return advantages + (state_value - total(advantages) / num_actions)


@rule
def choose_action(outputs: Vector, row: int, acting: ActingArguments) -> Vector:
    """Write env `row`'s ε-greedy action to `acting.actions`, and return the network's `outputs` unchanged.

    The action is the random one drawn in `acting.exploration`, if there is one, or else the best by Q-value.
    """
    greedy_action = argmax(_q_values(outputs, acting.observations, row, acting.band_rule))
    exploring_action = acting.exploration[row]
    acting.actions[row] = greedy_action if exploring_action == GREEDY else exploring_action
    return outputs


@rule
def _td_target(like: Vector, row: int, loss: TdLossArguments) -> float:
    """Return one transition's double Q-learning target. `like` is any vector as wide as the network's outputs."""
    online_outputs = read_column(like, loss.online_next_outputs, row)
    target_outputs = read_column(like, loss.target_next_outputs, row)
    online_q = _q_values(online_outputs, loss.next_observations, row, loss.band_rule)
    target_q = _q_values(target_outputs, loss.next_observations, row, loss.band_rule)
    next_value = total(one_hot(online_q, argmax(online_q)) * target_q)

    bonus = total(read(online_q, loss.action_counts[row]) * read(online_q, loss.bonuses))
    return (loss.returns[row] + bonus) / loss.reward_unit + loss.discounts[row] * next_value


@rule
def td_gradient(outputs: Vector, row: int, loss: TdLossArguments) -> Vector:
    """Return the gradient of the DQN loss with respect to the online network's `outputs` for transition `row`.

    The loss is half the weighted squared TD error, plus any KL penalty toward a reference policy. The transition's
    loss, KL and TD error are written to `loss.terms`.
    """
    batch_size = len(loss.weights)
    q_values = _q_values(outputs, loss.observations, row, loss.band_rule)
    taken = one_hot(q_values, loss.actions[row])
    td_error = _td_target(outputs, row, loss) - total(taken * q_values)
    weighted_error = td_error * loss.weights[row] / batch_size
    d_q_values = taken * -weighted_error

    terms = loss.terms
    terms[Term.TD_ERROR, row] = td_error
    terms[Term.LOSS, row] = 0.5 * td_error * weighted_error
    terms[Term.REFERENCE_KL, row] = 0.0
    if loss.has_reference:
        reference_outputs = read_column(outputs, loss.reference_outputs, row)
        reference_q = _q_values(reference_outputs, loss.observations, row, loss.band_rule)
        probs, log_probs = softmax(q_values / KL_TEMPERATURE)
        _, reference_log_probs = softmax(reference_q / KL_TEMPERATURE)
        log_ratios = log_probs - reference_log_probs
        kl = total(probs * log_ratios)
        d_kl = loss.kl_coef / batch_size
        d_q_values = d_q_values + probs * (log_ratios - kl) * (d_kl / KL_TEMPERATURE)
        terms[Term.REFERENCE_KL, row] = kl / batch_size
        terms[Term.LOSS, row] += d_kl * kl

    # Back through the dueling layer, whose outputs are the advantages and then the state's value.
    num_actions = len(loss.band_rule.positions)
    d_state_value = total(d_q_values)
    d_advantages = d_q_values - d_state_value / num_actions
    return append(d_advantages, d_state_value)
