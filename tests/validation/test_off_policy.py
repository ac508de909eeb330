import numpy as np
import pytest

from tradesim.validation.off_policy import off_policy_estimates, reward_model


def test_estimates_worked_by_hand():
    target, model = np.tile([0.8, 0.2], (4, 1)), np.tile([0.6, 0.2], (4, 1))
    found = off_policy_estimates(np.array([0, 1, 0, 0]), np.array([1.0, 0, 0, 1]), np.full(4, 0.5), target, model)
    # The weights are 1.6, 0.4, 1.6 and 1.6.
    expected = {"ips": 0.8, "self_normalised": 0.615385, "doubly_robust": 0.58, "effective_sample_size": 5.2**2 / 7.84}
    assert found == pytest.approx(expected, abs=1e-6)


def test_a_policy_that_the_log_never_matches_rests_on_the_model():
    found = off_policy_estimates(
        np.zeros(3, int), np.ones(3), np.ones(3), np.tile([0, 1.0], (3, 1)), np.tile([1, 0.25], (3, 1))
    )
    assert found == {"ips": 0, "self_normalised": None, "doubly_robust": 0.25, "effective_sample_size": 0}


def test_both_estimates_find_a_known_value_and_the_model_steadies_one():
    found = []
    for seed in range(20):
        random = np.random.default_rng(seed)
        x, actions = random.normal(size=(4000, 2)), (random.random(4000) < 0.2).astype(int)
        rewards = np.where(actions, x[:, 0], -x[:, 0]) + random.normal(0, 0.1, 4000)
        target, model = np.eye(2)[(x[:, 0] > 0).astype(int)], reward_model(x, actions, rewards, 2)
        own = off_policy_estimates(actions, rewards, np.where(actions, 0.2, 0.8), target, model)
        found.append((own["ips"], own["doubly_robust"]))
    assert np.mean(found, axis=0) == pytest.approx(np.sqrt(2 / np.pi), abs=0.02)  # the mean of |x|
    assert np.std(found, axis=0)[1] < 0.6 * np.std(found, axis=0)[0]


@pytest.mark.parametrize("inputs", [3, 300])
def test_no_reward_helps_to_predict_itself(inputs):
    random = np.random.default_rng(0)
    x, actions, rewards = random.normal(size=(100, inputs)), random.integers(2, size=100), random.normal(size=100)
    changed = np.r_[rewards[:50] + 1, rewards[50:]]
    before, after = (reward_model(x, actions, own, 3) for own in (rewards, changed))
    assert (before[:50] == after[:50]).all()
    assert (before[50:, :2] != after[50:, :2]).all()
    assert not before[:, 2].any()
