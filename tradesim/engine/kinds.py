"""Chooses between the two kinds of env: one that trades a single symbol, and one that trades a portfolio."""

from tradesim.engine.episodes import EnvRules
from tradesim.engine.portfolio.env import PORTFOLIO_ENV
from tradesim.engine.single_env import SINGLE_ENV
from tradesim.engine.types import Variant


def env_rules(variant: Variant) -> EnvRules:
    """Return the functions that step, reset and validate one env: a portfolio's or a single symbol's, by `variant`."""
    return PORTFOLIO_ENV if variant.portfolio else SINGLE_ENV
