import copy
import pickle

import gymnasium
import numpy as np
import pytest

from tests.support.bars import ENV_ID, random_bars


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("options", [None, {"copy": False}, {"copy": False, "output": "torch"}])
def test_a_copy_goes_on_as_the_original_does(duplicate, options):
    settings = {"bars": random_bars(), "device": "cpu"}
    env = (
        gymnasium.make(ENV_ID, **settings) if options is None else gymnasium.make_vec(ENV_ID, 1, **settings, **options)
    )
    env.reset(seed=0)
    env.unwrapped.set_reward(pnl=3)
    env.step([2])
    twin = duplicate(env)
    ours, theirs = ([[np.asarray(part).copy() for part in own.step([a])[:2]] for a in (0, 1, 2)] for own in (env, twin))
    np.testing.assert_equal(ours, theirs)
    assert [observation.ravel()[-3] for observation, _ in theirs] == [-1, 0, 1]
