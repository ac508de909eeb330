"""The functions that a `reward_fn` may call. Each is compiled alone, which is far quicker than inside a step."""

import math
from math import log

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tradesim.engine import custom_math
from tradesim.engine.custom_reward import variant_class_for
from tradesim.engine.custom_term import RewardStep
from tradesim.usercode import Code

pytestmark = pytest.mark.slow

NUMBERS = [-math.inf, -1e300, -2.5, -1.0, 0.0, 0.3, 2.0, 1e300, math.inf, math.nan]


def compiled(reward_fn):
    """Return the function as kernels run it, from a bar's return to its reward."""
    prepared = variant_class_for(Code.of(reward_fn)).reward_fn
    kernel = numba.njit(lambda step: prepared(step))
    zeros = RewardStep(*[0.0] * len(RewardStep._fields))
    return lambda bar_return: kernel(zeros._replace(bar_return=bar_return))


def capped(x):
    return min(5.0, x)


HIDE_A_NAN = {
    "min": lambda step: max(-5.0, min(math.log(step.bar_return), 5.0)),
    "a helper": lambda step: capped(step.bar_return**0.5 - 1),
    "a tuple": lambda step: max((-5.0, np.log(step.bar_return), -9.0)),
    "a comparison": lambda step: 5.0 if log(step.bar_return) > 5 else 0.0,
    "int": lambda step: int(np.sqrt(step.bar_return) - 1),
    "round": lambda step: round(np.log(step.bar_return)),
}


@pytest.mark.parametrize("name", HIDE_A_NAN)
def test_a_nan_cannot_become_an_ordinary_reward(name):
    reward = compiled(HIDE_A_NAN[name])
    assert reward(1.0) == 0
    with pytest.raises(ValueError, match=r"^$"):
        reward(-1.0)


def test_a_function_may_cap_an_infinity_and_test_for_nan():
    def careful(step):
        if math.isnan(np.sqrt(step.bar_return)):
            return -9.0
        return round(max(math.log(step.bar_return), -5), 2)

    assert [*map(compiled(careful), (-1.0, 0.0, 2.0))] == [-9, -5, 0.69]


@pytest.mark.parametrize("function", custom_math._NUMPY_FORMULAS, ids=lambda function: function.__name__)
def test_a_formula_gives_what_numpy_does(function):
    ours = custom_math.for_both_devices(function)
    others = {np.clip: (-1, 1), np.copysign: (-1,), np.power: (3,)}.get(function, ())
    kernel = numba.njit(lambda *arguments: ours(*arguments))
    with np.errstate(all="ignore"):
        assert_allclose([kernel(x, *others) for x in NUMBERS], function(np.array(NUMBERS), *others), rtol=1e-14)


def test_tanh_is_the_true_one():
    reward = compiled(lambda step: math.tanh(step.bar_return))
    returns = np.linspace(-5, 5, 101).tolist()
    assert [*map(reward, returns)] == [*map(math.tanh, returns)]
