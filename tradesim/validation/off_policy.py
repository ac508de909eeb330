"""What a policy would have earned, estimated from another policy's logged actions.

Each decision counts as a bandit problem of its own: the estimates say nothing of the positions that the policy
would have built up. A replay over the bars does, so these are reported beside it and decide nothing.
"""

import numpy as np

RIDGE = 100.0  # rows' worth of belief that an input does not matter; returns are nearly all noise


def estimates(
    actions: np.ndarray, rewards: np.ndarray, logged: np.ndarray, target: np.ndarray, model: np.ndarray
) -> dict[str, float | None]:
    """The mean reward of a decision under the target policy.

    `logged` (rows,) is the probability with which each action was taken. `target` and `model` are (rows, actions):
    the target policy's probabilities, and the rewards that a model expects.
    """
    rows = np.arange(len(actions))
    weights = target[rows, actions] / logged
    total = weights.sum()
    corrected = (target * model).sum(axis=1) + weights * (rewards - model[rows, actions])
    return {
        "ips": float((weights * rewards).mean()),
        "self_normalised": float((weights * rewards).sum() / total) if total else None,
        "doubly_robust": float(corrected.mean()),
        "effective_sample_size": float(total**2 / np.square(weights).sum()) if total else 0.0,
    }


def reward_model(observations: np.ndarray, actions: np.ndarray, rewards: np.ndarray, choices: int) -> np.ndarray:
    """Each action's expected reward in each row, by ridge regression.

    Each half of the rows is predicted from the other, since a model that had seen a row's reward would cancel the
    correction that makes the doubly robust estimate unbiased.
    """
    values = observations.astype(np.float64)
    deviation = values.std(axis=0)
    inputs = np.c_[(values - values.mean(axis=0)) / np.where(deviation > 0, deviation, 1), np.ones(len(values))]
    early = np.arange(len(values)) < len(values) // 2
    expected = np.zeros((len(values), choices))
    for half in (early, ~early):
        for action in range(choices):
            known = ~half & (actions == action)
            x, y = inputs[known], rewards[known]
            if len(x) < x.shape[1]:  # the same solution from the smaller system
                slopes = x.T @ np.linalg.solve(x @ x.T + RIDGE * np.eye(len(x)), y)
            else:
                slopes = np.linalg.solve(x.T @ x + RIDGE * np.eye(x.shape[1]), x.T @ y)
            expected[half, action] = inputs[half] @ slopes
    return expected
