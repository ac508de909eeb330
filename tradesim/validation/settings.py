"""The settings that say what a result is measured against. This loads nothing heavy, since `--help` reads it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PlainValidator, model_validator

from tradesim.config import Table, parse_table
from tradesim.engine.limit_settings import EQUAL_WEIGHT, parse_symbol_or_weights
from tradesim.market.settings import ReadSettings
from tradesim.usercode import Code


def _is_table(benchmark: Any) -> bool:
    """Return whether a benchmark is given as a file or a table, and not by naming symbols of the bars."""
    if isinstance(benchmark, str):
        return bool(Code.stored(benchmark)) or Path(benchmark).expanduser().is_file()
    return benchmark is not None and not isinstance(benchmark, Mapping | list | tuple | set)


def _parse_benchmark(given: Any) -> str | dict[str, float] | None:
    """Return the `benchmark` setting as a symbol, a dict of weights, an absolute path, or a `Code` for a table."""
    return parse_table(given) if _is_table(given) else parse_symbol_or_weights(given)


class ReferenceSettings(ReadSettings):
    """The benchmark and the factors that a result is measured against, and how to read them."""

    benchmark: Annotated[str | dict[str, float] | None, PlainValidator(_parse_benchmark)] = Field(
        None,
        description="What to measure tracking error and alpha against: a symbol of the bars, weights such as "
        "SPY=0.6,TLT=0.4, or a file or Series of prices or returns.",
    )
    factors: Table = Field(
        None,
        description="A file or DataFrame of factor returns, such as one of Ken French's. The verdict's alpha is then "
        "what those factors do not explain.",
    )

    @model_validator(mode="before")
    @classmethod
    def _limit_beta_to_benchmark(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Copy the benchmark to `beta_to` if `max_beta` needs it, so that a saved policy keeps trading against it."""
        benchmark = given.get("benchmark")
        if benchmark is None or given.get("max_beta") is None or given.get("beta_to") is not None:
            return given
        if _is_table(benchmark):
            raise ValueError(
                "max_beta can limit the beta only to symbols of the bars, and benchmark is a file or a table. "
                f"Give beta_to as a symbol, as weights such as SPY=0.6,TLT=0.4, or as {EQUAL_WEIGHT}"
            )
        return given | {"beta_to": benchmark}
