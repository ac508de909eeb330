"""The settings that limit a portfolio as a whole, and that choose the symbols which it may hold."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from tradesim.config import Settings

EQUAL_WEIGHT = "equal-weight"
MAX_BENCHMARK_GROSS = 5.0  # Weights that add up to more must have been given as percentages.


def split_weights(text: str) -> dict[str, str] | None:
    """Return each symbol's weight in text such as "SPY=0.6,TLT=0.4", still as text, or None if it has another form."""
    pairs = [part.rpartition("=") for part in text.split(",")]
    # A symbol may hold "=" itself, as Yahoo's CL=F does.
    if all(symbol and weight[-1:].isdigit() for symbol, _, weight in pairs):
        return {symbol.strip(): weight for symbol, _, weight in pairs}
    return None


def parse_symbol_or_weights(given: Any) -> str | dict[str, float] | None:
    """Return a benchmark that is made of the bars' symbols, as one symbol or as a dict of weights."""
    if isinstance(given, str):
        given = split_weights(given) or given
    if isinstance(given, Mapping):
        return _parse_weights(given)
    if given is None or isinstance(given, str):
        return given
    raise ValueError("A benchmark of several symbols needs a weight for each, as in SPY=0.6,TLT=0.4")


def _parse_weights(given: Mapping[Any, Any]) -> dict[str, float]:
    """Return a benchmark's weights as floats by symbol, or raise ValueError if they are no fractions of the whole."""
    try:
        weights = {str(symbol): float(weight) for symbol, weight in given.items()}
    except (TypeError, ValueError):
        weights = {}
    gross = sum(map(abs, weights.values()))
    if not (math.isfinite(gross) and 0 < gross <= MAX_BENCHMARK_GROSS):
        raise ValueError("The weights of a benchmark must be fractions, as in SPY=0.6,TLT=0.4")
    return weights


SymbolOrWeights = str | dict[str, float] | None


class LimitSettings(Settings):
    """The limits on a portfolio's volatility, net weight, beta and turnover, and its universe. All are off if unset."""

    portfolio_vol: float | None = Field(
        None,
        gt=0,
        le=5,
        description="Scale a portfolio's weights up or down, within max_gross, so that the whole has this yearly "
        "volatility: 0.1 is 10%.",
    )
    max_net: float | None = Field(
        None,
        ge=0,
        description="The most by which a portfolio's long and short weights may differ. 0 makes them equal.",
    )
    max_beta: float | None = Field(
        None, ge=0, description="The largest beta, positive or negative, that a portfolio may have. 0 is neutral."
    )
    beta_to: Annotated[SymbolOrWeights, PlainValidator(parse_symbol_or_weights)] = Field(
        None,
        description="What max_beta and a result's risk measure beta to: a symbol of the bars, weights such as "
        "SPY=0.6,TLT=0.4, or equal-weight. If unset, it is equal weights or, under max_beta, any benchmark.",
    )
    max_turnover: float | None = Field(
        None,
        gt=0,
        description="The most that a portfolio trades at one rebalance, purchases plus sales, as a fraction of equity.",
    )
    universe: str | None = Field(
        None,
        min_length=1,
        description="The name of a column that is true while a portfolio may hold the symbol. Others are sold. "
        "For a fixed list of symbols, use symbol.",
    )
    universe_top: int | None = Field(
        None,
        ge=1,
        description="Let a portfolio hold only this many symbols: those with the most value traded in 60 bars.",
    )

    @property
    def uses_risk_model(self) -> bool:
        """Whether a limit needs the estimates of the symbols' volatilities and correlations."""
        return self.portfolio_vol is not None or self.max_beta is not None

    @property
    def beta_weights(self) -> dict[str, float]:
        """The weights by symbol that `beta_to` names. They are empty if it stands for equal weights."""
        if self.beta_to is None or self.beta_to == EQUAL_WEIGHT:
            return {}
        return {self.beta_to: 1.0} if isinstance(self.beta_to, str) else self.beta_to

    @property
    def universe_columns(self) -> list[str]:
        """The name of the bars' column that says which symbols are in the universe, if there is one."""
        return [] if self.universe is None else [self.universe]

    @property
    def has_universe(self) -> bool:
        """Whether a portfolio may hold only some of its symbols at each time."""
        return self.universe is not None or self.universe_top is not None
