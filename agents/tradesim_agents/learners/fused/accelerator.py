"""Decides whether a learner runs on compiled kernels, or in plain torch."""

import logging
import math
import os
from typing import Any

from tradesim_agents.learners.dqn import Dqn
from tradesim_agents.learners.fused.dqn import FusedDqn
from tradesim_agents.learners.fused.mlp import is_small_enough
from tradesim_agents.learners.fused.ppo import FusedGrpo, FusedPpo
from tradesim_agents.learners.fused.probe import find_mismatch
from tradesim_agents.learners.grpo import Grpo
from tradesim_agents.learners.learner import Learner, LearnerContext
from tradesim_agents.learners.ppo import Ppo

SWITCH = "TRADESIM_ACCELERATOR"  # set this environment variable to "off" to train in plain torch
FUSED_CLASSES: dict[type, type[FusedPpo | FusedDqn]] = {Ppo: FusedPpo, Grpo: FusedGrpo, Dqn: FusedDqn}


def accelerated_learner(learner_class: type, context: LearnerContext) -> Learner | None:
    """Return a faster equivalent of `learner_class` that runs on compiled kernels, or None if none can be used.

    If the kernels' results differ from the class's, as after an edit to its loss, this logs a warning and returns None.
    """
    classes = _accelerated_classes(context.device)
    if learner_class not in classes or not _kernels_apply(context):
        return None
    learner = classes[learner_class](context)
    mismatch = find_mismatch(learner)
    if mismatch is None:
        return learner
    logging.getLogger("tradesim").warning(
        "The %s accelerator no longer matches the code of %s: they differ in %s. This run uses that code, with "
        "autograd, and so is slower. To regain the speed, make the same change in learners/fused/.",
        "CPU" if context.device == "cpu" else "GPU",
        context.settings.algo.upper(),
        mismatch,
    )
    return None


def is_switched_off() -> bool:
    """Return whether the user has asked to train in plain torch."""
    return os.environ.get(SWITCH) == "off"


def _accelerated_classes(device: str) -> dict[type, Any]:
    """Return the compiled subclass of each learner that has one on this device."""
    if device == "cpu":
        return FUSED_CLASSES
    from tradesim_agents.learners.fused.gpu.ppo import CudaGrpo, CudaPpo  # which needs numba-cuda

    return {Ppo: CudaPpo, Grpo: CudaGrpo}


def _kernels_apply(context: LearnerContext) -> bool:
    """Return whether the run has a network small enough for the kernels, and has not switched them off."""
    if is_switched_off():
        return False
    settings = context.settings
    layout = context.problem.simulation.layout
    assert layout is not None
    inputs = settings.input_size(len(layout.network_inputs))
    if settings.algo == "dqn":
        sizes = (inputs, *settings.hidden, 2 * len(settings.positions))
        return FusedDqn.covers(context) and is_small_enough(sizes, max_outputs=math.inf)  # its kernels loop over them
    outputs = len(settings.positions) if settings.action_type == "discrete" else 1
    return is_small_enough((inputs, *settings.hidden, outputs))
