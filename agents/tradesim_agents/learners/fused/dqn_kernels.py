"""DQN's Q-values and the gradient of `dqn_loss`, derived by hand, for a network that does not see the account.

A network's `outputs` are (2 × actions, rows): each action's advantage, the state's value, and each bracket's score.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tradesim.compiler import compiled, index, rule, threads
from tradesim.engine import Array
from tradesim.policies import action_score, size_in_bracket
from tradesim_agents.learners.band_rule import BandRule

# A CPU cannot guess how many brackets an order reaches. For the first few, adding 0 is quicker than a wrong guess.
BRACKETS_ALWAYS_ADDED = 2


class Scoring(NamedTuple):
    """What turns a network's outputs into Q-values: the observations that it was given, and its fixed parts."""

    observations: Array  # (rows, size), with the account's features
    band_rule: BandRule
    bracket_width: float


class LossArguments(NamedTuple):
    """The inputs of the compiled loss, and the array in which it writes the TD errors."""

    scoring: Scoring
    next_values: Array  # (actions, rows): the target network's highest Q-value after each action
    rewards: Array  # (rows, actions), as is the next
    survives: Array
    bonuses: Array  # (actions,)
    reward_unit: float
    gamma: float
    weights: Array  # (rows,)
    td_errors: Array  # (rows, actions), written


@rule
def _rule_score(band_rule: BandRule, target: Any, held: float, forecast: float) -> float:
    """Return the band rule's weighted score for moving from the position `held` to `target`."""
    if not band_rule.weight:
        return 0.0
    score = action_score(target, held, forecast, band_rule.threshold, band_rule.risk_aversion, band_rule.rate)
    return band_rule.weight * score


@rule
def _relative_q_value(outputs: Array, row: int, action: int, scoring: Scoring) -> float:
    """Return one action's Q-value, less the part that all the row's actions share."""
    observations, band_rule, width = scoring
    actions = len(band_rule.positions)
    target = band_rule.positions[action]
    held = observations[row, band_rule.position_index]
    q_value = outputs[action, row] + _rule_score(band_rule, target, held, observations[row, -1])
    for bracket in range(actions - 1):
        traded = size_in_bracket(abs(target - held), bracket * width, width)
        if bracket >= BRACKETS_ALWAYS_ADDED and traded == 0.0:
            break
        q_value += outputs[index(actions + 1 + bracket), row] * traded
    return q_value


@compiled(_nrt=False)
def choose_greedily(outputs: Array, scoring: Scoring, chosen: Array) -> None:
    """Write each row's action with the highest Q-value into `chosen`."""
    for row in range(len(chosen)):
        best = -np.inf
        chosen[row] = 0
        for action in range(len(scoring.band_rule.positions)):
            q_value = _relative_q_value(outputs, index(row), index(action), scoring)
            if q_value > best:
                best = q_value
                chosen[row] = action


@compiled()
def best_values(outputs: Array, scoring: Scoring) -> Array:
    """Return the (actions, rows) highest Q-value of each row, if the position held were each action's in turn."""
    observations, band_rule, width = scoring
    actions = len(band_rule.positions)
    rows = outputs.shape[1]
    forecasts = np.empty(rows, np.float32)
    shared = np.empty(rows, np.float32)  # the state's value, less the mean advantage
    order_scores = np.zeros((actions, rows), np.float32)  # of an order that ends where each bracket starts
    for row in range(rows):
        forecasts[row] = observations[row, -1]
        shared[row] = outputs[actions, row]
    for action in range(actions):
        for row in range(rows):
            shared[row] -= outputs[action, row] / actions
    for bracket in range(actions - 1):
        for row in range(rows):
            order_scores[bracket + 1, row] = order_scores[bracket, row] + width * outputs[actions + 1 + bracket, row]

    best = np.full((actions, rows), -np.inf, np.float32)
    for start, held in enumerate(band_rule.positions):
        for action, target in enumerate(band_rule.positions):
            size = abs(target - held)
            bracket = min(int(size / width), actions - 2)
            rest = np.float32(size - bracket * width)
            # The rule's score is linear in the forecast.
            rule_intercept = _rule_score(band_rule, target, held, 0.0)
            rule_slope = np.float32(_rule_score(band_rule, target, held, 1.0) - rule_intercept)
            # With the rows innermost and these views taken first, the loop is vectorised.
            advantages = outputs[action]
            whole_brackets = order_scores[bracket]
            last_bracket = outputs[actions + 1 + bracket]
            highest = best[start]
            for row in range(rows):
                q_value = shared[row] + advantages[row] + whole_brackets[row] + last_bracket[row] * rest
                q_value += np.float32(rule_intercept) + rule_slope * forecasts[row]
                highest[row] = max(highest[row], q_value)
    return best


@rule
def _td_gradient(first: int, stop: int, outputs: Array, loss: LossArguments) -> None:
    """Write these rows' TD errors, and replace their `outputs` with the loss's gradient with respect to them."""
    observations, band_rule, width = loss.scoring
    actions = len(band_rule.positions)
    reward_scale = 1 / loss.reward_unit
    share_of_action = 1 / actions
    share_of_error = 1 / loss.td_errors.size
    for count in range(first, stop):
        row = index(count)
        errors = loss.td_errors[row]
        mean_error = 0.0
        for action in range(actions):
            reward = (loss.rewards[row, action] + loss.bonuses[action]) * reward_scale
            target = reward + loss.gamma * loss.survives[row, action] * loss.next_values[action, row]
            errors[action] = target - _relative_q_value(outputs, row, index(action), loss.scoring)
            mean_error += errors[action] * share_of_action

        # The errors are centred, so the gradients of the value and of the mean advantage are 0.
        for output in range(2 * actions):
            outputs[output, row] = 0.0
        held = observations[row, band_rule.position_index]
        for action in range(actions):
            errors[action] -= mean_error
            d_q_value = -loss.weights[row] * errors[action] * share_of_error
            outputs[action, row] = d_q_value
            for bracket in range(actions - 1):
                traded = size_in_bracket(abs(band_rule.positions[action] - held), bracket * width, width)
                if bracket >= BRACKETS_ALWAYS_ADDED and traded == 0.0:
                    break
                outputs[index(actions + 1 + bracket), row] += d_q_value * traded


@compiled(_nrt=False)
def bind_td_gradient(buffer_address: int, outputs: Array, loss: LossArguments) -> threads.Task:
    """Return a callback that turns a range of rows' `outputs` into the gradient of DQN's loss, for the MLP kernel."""
    return threads.make_task(_td_gradient, (outputs, loss), buffer_address)


@compiled(_nrt=False)
def finish_loss(td_errors: Array, weights: Array, sparsity: float, first_weight: Array, first_gradient: Array) -> float:
    """Return the batch's loss, and add the gradient of `sparsity` × `input_penalty` to that of the first layer."""
    squares = 0.0
    weighted_squares = 0.0
    for row in range(len(td_errors)):
        row_squares = 0.0
        for action in range(td_errors.shape[1]):
            row_squares += td_errors[row, action] * td_errors[row, action]
        squares += row_squares
        weighted_squares += weights[row] * row_squares

    coefficient = sparsity * math.sqrt(squares / td_errors.size)
    for column in range(first_weight.shape[1]):
        squared_norm = 0.0
        for unit in range(len(first_weight)):
            squared_norm += first_weight[unit, column] * first_weight[unit, column]
        scale = coefficient / math.sqrt(squared_norm) if squared_norm > 0 else 0.0
        for unit in range(len(first_weight)):
            first_gradient[unit, column] += scale * first_weight[unit, column]
    return 0.5 * weighted_squares / td_errors.size
