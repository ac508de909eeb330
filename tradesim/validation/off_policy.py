"""Off-policy evaluation: estimates what a policy would have earned from another policy's logged actions.

Each decision is treated as an independent contextual bandit, which ignores the positions that the policy would have
built up. The estimates are therefore only reported, and decisions rest on a backtest over the same bars.
"""

import numpy as np

RIDGE = 100.0  # The penalty is strong, because returns are nearly all noise.


def off_policy_estimates(
    actions: np.ndarray, rewards: np.ndarray, logged: np.ndarray, target: np.ndarray, model: np.ndarray
) -> dict[str, float | None]:
    """Estimate the target policy's mean reward by inverse propensity scoring, and by the doubly robust method.

    `logged` (rows,) is the probability with which each action was taken. `target` and `model` are (rows, actions):
    the target policy's probabilities, and the rewards that a model expects.
    """
    rows = np.arange(len(actions))
    weights = target[rows, actions] / logged
    total_weight = weights.sum()
    model_value = (target * model).sum(axis=1)
    model_error = rewards - model[rows, actions]
    return {
        "ips": float((weights * rewards).mean()),
        "self_normalised": float((weights * rewards).sum() / total_weight) if total_weight else None,
        "doubly_robust": float((model_value + weights * model_error).mean()),
        "effective_sample_size": float(total_weight**2 / np.square(weights).sum()) if total_weight else 0.0,
    }


def reward_model(observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray, choices: int) -> np.ndarray:
    """Return each action's expected reward for each observation, from a ridge regression.

    Each half of the rows is predicted from the other, since a model that had seen a row's reward would cancel the
    correction that makes the doubly robust estimate unbiased.
    """
    values = observations.astype(np.float64)
    deviation = values.std(axis=0)
    z_scores = (values - values.mean(axis=0)) / np.where(deviation > 0, deviation, 1)
    inputs = np.c_[z_scores, np.ones(len(values))]
    is_early = np.arange(len(values)) < len(values) // 2
    expected = np.zeros((len(values), choices))
    for half in (is_early, ~is_early):
        for action in range(choices):
            training_rows = ~half & (actions == action)
            coefficients = _ridge(inputs[training_rows], rewards[training_rows])
            expected[half, action] = inputs[half] @ coefficients
    return expected


def _ridge(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the coefficients of a ridge regression, from whichever of its two equivalent systems is smaller."""
    rows, columns = x.shape
    if rows < columns:
        return x.T @ np.linalg.solve(x @ x.T + RIDGE * np.eye(rows), y)
    return np.linalg.solve(x.T @ x + RIDGE * np.eye(columns), x.T @ y)
