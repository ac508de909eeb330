"""Builds the learner that the settings name. This is the only module that uses the accelerator in `fused/`."""

import pkgutil

from tradesim_agents.learners.fused.accelerator import accelerated_learner, is_switched_off
from tradesim_agents.learners.fused.precompiling import compile_default_ppo, compile_network
from tradesim_agents.learners.learner import Learner, LearnerContext


def make_learner(context: LearnerContext) -> Learner:
    """Return a new learner of the algorithm that the settings name, with compiled kernels wherever they apply."""
    learner_class = pkgutil.resolve_name(context.settings.learner)
    return accelerated_learner(learner_class, context) or learner_class(context)


def compile_accelerator(algo: str) -> None:
    """Compile the accelerator's kernels that this algorithm is likely to need, before there is a learner."""
    if is_switched_off():
        return
    if algo in ("ppo", "grpo", "dqn"):
        compile_network()
    if algo == "ppo":
        compile_default_ppo()
