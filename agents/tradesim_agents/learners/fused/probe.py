"""Checks, as a run starts, that a learner's compiled kernels still compute what its plain torch class does.

Someone who edits a torch loss must train on that loss, and not on the kernels' old one. So both are run on a synthetic
batch (the probe), and compared. A run's own first batch would not do: its probability ratios are all 1, its KL is 0 and
its weights may be all zeros, so a new loss term could vanish there. The probe has random weights, nonzero loss
coefficients, and values of many sizes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from tradesim_agents.control.bus import Bus
from tradesim_agents.learners.band_rule import BandRule
from tradesim_agents.learners.fused.band import with_moderate_scale
from tradesim_agents.learners.optimiser import Optimiser

PROBE_ROWS = 128
TOLERANCE = 2e-5  # of a result's norm, or of 1 if that is larger; rounding stays well under it
PROBE_SEEDS = (0, 1)
PROBE_COEFS = {"entropy_coef": 0.3, "kl_coef": 0.4}
PROBE_LEARNING_RATE = 0.1
PROBE_SMALL_GRADIENT = 1e-3  # in each weight, so that one step is not clipped

# Two results that should be equal, by what they are called in the warning: the kernels', and then torch's.
Comparisons = dict[str, tuple[Sequence[Tensor], Sequence[Tensor]]]


class Probed(Protocol):
    """A learner on compiled kernels, whose results can be checked against those of its plain torch base class."""

    bus: Bus
    optimiser: Optimiser

    def networks(self) -> list[Any]:
        """Return every torch module that the losses use, so that the kernel check can randomise its weights.

        The check also replaces a module's `band_rule`, the fixed rule by which it trades a return forecast, if it has
        one.
        """

    def compare(self, generator: torch.Generator) -> Comparisons:
        """Run the compiled kernels and plain torch on one random batch, and return each result's pair of values by
        name.
        """


def find_mismatch(learner: Probed) -> str | None:
    """Return the name of a result on which the learner's kernels and plain torch differ, or None if they agree.

    The learner, and every random stream, is left as it was.
    """
    mismatch = None
    # By rare chance, a row lies so near a kink of ReLU or of a clip that rounding puts the two on opposite sides.
    # So a mismatch counts only if it happens again on another batch.
    for seed in PROBE_SEEDS:
        generator = torch.Generator(learner.bus.tensor.device).manual_seed(seed)
        with _randomised(learner, generator), _full_precision(), torch.enable_grad():
            comparisons = learner.compare(generator)
            if type(learner.optimiser) is not Optimiser:
                comparisons["the optimiser's step"] = _compare_steps(learner.optimiser, generator)
        mismatch = next((name for name, results in comparisons.items() if not _agree(*results)), None)
        if mismatch is None:
            break
    return mismatch


def _compare_steps(optimiser: Optimiser, generator: torch.Generator) -> tuple[list[Tensor], list[Tensor]]:
    """Return the state that two steps on random gradients leave, by the optimiser's own `step` and by torch's."""
    gradients = torch.randn(2, len(optimiser.gradient), generator=generator)
    gradients[1] *= PROBE_SMALL_GRADIENT

    def after_steps(step: Callable[[Optimiser], None]) -> list[Tensor]:
        with restoring(optimiser) as state:
            optimiser.set_learning_rate(PROBE_LEARNING_RATE)
            for gradient in gradients:
                optimiser.gradient.copy_(gradient)
                step(optimiser)
            return [tensor.clone() for tensor in state]

    return after_steps(type(optimiser).step), after_steps(Optimiser.step)


@contextmanager
def restoring(optimiser: Optimiser, *others: Tensor) -> Iterator[list[Tensor]]:
    """Yield all the optimiser's tensors and these others, and put their values back when the `with` block ends."""
    state = [*optimiser.tensors().values(), optimiser.gradient, optimiser.learning_rate, *others]
    saved = [tensor.clone() for tensor in state]
    try:
        yield state
    finally:
        for tensor, before in zip(state, saved, strict=True):
            tensor.copy_(before)


def _agree(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Return whether each pair of tensors is equal but for float32 rounding. A NaN never agrees."""
    return all(
        (first - second).norm() <= TOLERANCE * second.norm().clamp_min(1)
        for first, second in zip(actual, expected, strict=True)
    )


@contextmanager
def _full_precision() -> Iterator[None]:
    """Keep torch's matrix products in float32, even if the user has let them be rounded to bfloat16 or TF32."""
    on_gpu = torch.backends.cuda.matmul
    switch, full = ("fp32_precision", "ieee") if hasattr(on_gpu, "fp32_precision") else ("allow_tf32", False)
    precision = getattr(on_gpu, switch)
    uses_tf32 = precision in ("tf32", True)
    if uses_tf32:
        setattr(on_gpu, switch, full)
    was_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled
        if uses_tf32:
            setattr(on_gpu, switch, precision)


@contextmanager
def _randomised(learner: Probed, generator: torch.Generator) -> Iterator[None]:
    """Give the learner random weights and nonzero loss coefficients inside the `with` block, and then restore its own.

    Its forecast-trading rule is also replaced, by one whose scores are too small to swamp the network's outputs.
    """
    networks = learner.networks()
    parameters = [parameter.detach() for network in networks for parameter in network.parameters()]
    saved_tensors = [(tensor, tensor.clone()) for tensor in (*parameters, learner.bus.tensor)]
    saved_rules = [(network, network.band_rule) for network in networks if hasattr(network, "band_rule")]
    try:
        # This scale keeps the activations near 1 through every layer.
        width = max(max(module.sizes) for module in networks[0].modules() if hasattr(module, "sizes"))
        for parameter in parameters:
            parameter.normal_(0, math.sqrt(2 / width), generator=generator)
        for name, coef in PROBE_COEFS.items():
            learner.bus.slot(name).fill_(coef)
        for network, band_rule in saved_rules:
            network.band_rule = with_moderate_scale(band_rule)
        yield
    finally:
        for tensor, saved in saved_tensors:
            tensor.copy_(saved)
        for network, band_rule in saved_rules:
            network.band_rule = band_rule


def random_inputs(size: int, band_rule: BandRule, generator: torch.Generator) -> Tensor:
    """Return random network inputs for checking the kernels against torch.

    With discrete actions, each row's current-position input is one of the allowed positions.
    """
    inputs = torch.randn(PROBE_ROWS, size, generator=generator, device=generator.device)
    if len(band_rule.positions):
        held = torch.randint(len(band_rule.positions), (PROBE_ROWS,), generator=generator, device=generator.device)
        inputs[:, band_rule.position_index] = band_rule.positions[held]
    return inputs


def heavy_tailed(generator: torch.Generator) -> Tensor:
    """Return `PROBE_ROWS` heavy-tailed random values, of either sign and from about 0.01 to about 10 in size."""
    values, log_scales = torch.randn(2, PROBE_ROWS, generator=generator, device=generator.device)
    return values * log_scales.clamp_max(2).exp()


def with_gradient(optimiser: Optimiser, backward: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """Call `backward`, and return its results followed by the gradient that it left, which is then cleared."""
    results = [*backward(), optimiser.gradient.clone()]
    optimiser.gradient.zero_()
    return results
