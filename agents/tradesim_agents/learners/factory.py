"""Builds the learner that the settings name."""

import pkgutil

from tradesim_agents.learners.learner import Learner, LearnerContext


def make_learner(context: LearnerContext) -> Learner:
    """Return a new learner of the algorithm and network that `context.settings` name."""
    return pkgutil.resolve_name(context.settings.learner)(context)
