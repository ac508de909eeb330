"""Builds the learner that the settings name. This is the only module that uses the accelerator in `fused/`."""

import pkgutil

from tradesim_agents.learners.fused.accelerator import accelerated_learner
from tradesim_agents.learners.learner import Learner, LearnerContext


def make_learner(context: LearnerContext) -> Learner:
    """Return a new learner of the algorithm that the settings name, with compiled kernels wherever they apply."""
    learner_class = pkgutil.resolve_name(context.settings.learner)
    return accelerated_learner(learner_class, context) or learner_class(context)
