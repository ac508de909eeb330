"""The rules that a launcher runs for each env, which has one leg or is a portfolio."""

from collections.abc import Callable
from typing import Any

from tradesim.engine import episodes
from tradesim.engine.portfolio import episodes as portfolio_episodes
from tradesim.engine.types import Variant


def episodes_of(variant: Variant) -> tuple[Callable[..., Any], ...]:
    kind: Any = portfolio_episodes if variant.portfolio else episodes
    return kind.step_env, kind.reset_env, kind.fault
