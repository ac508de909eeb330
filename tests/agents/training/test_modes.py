from contextlib import contextmanager
from functools import partial

import pytest
import torch

from tradesim import runs
from tradesim.market.synthetic import planted_signal
from tradesim_agents import train

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
BARS = planted_signal(3000, 0.4, seed=3)


@contextmanager
def default(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": partial(torch.autocast, "cpu"),
    "float64": partial(default, torch.set_default_dtype, torch.float64, torch.float32),
    "another device": partial(default, torch.set_default_device, "meta", None),
}


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_default_dtype(),
        torch.get_default_device(),
    )


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"algo": "dqn"}, {"hidden": (256, 256)}], ids=str)
def test_the_callers_torch_modes_change_no_weight_and_are_put_back(tmp_path, given):
    def trained(name):
        run = train(BARS, out=tmp_path / name, steps=4096, validations=1, device="cpu", tensorboard=False, **given)
        return (run.path / runs.POLICY).read_bytes()

    usual = trained("usual")
    for name, mode in MODES.items():
        with mode():
            before = modes()
            assert trained(name) == usual, name
            assert modes() == before
