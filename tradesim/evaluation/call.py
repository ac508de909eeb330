"""Remembers the call that produced a backtest, so that its result can say where it came from and write its report."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from tradesim.backtesting.baselines import BASELINES
from tradesim.backtesting.record import Record
from tradesim.backtesting.run import run_jobs
from tradesim.engine.limit_settings import split_weights
from tradesim.errors import format_list
from tradesim.evaluation.comparison import Comparison
from tradesim.evaluation.provenance import Provenance
from tradesim.evaluation.reporting import build_report
from tradesim.evaluation.result import BacktestResult
from tradesim.market.panel import Source
from tradesim.market.reading import describe_source
from tradesim.policies.actor import Actor
from tradesim.policies.policy import Policy
from tradesim.report.contents import Report
from tradesim.usercode import FINGERPRINT_DIGITS, Code

QUICKLY_HASHED_TARGETS = 10_000
MAX_WEIGHTS_NAMED = 4  # in the name of a fixed mix


@dataclass(frozen=True)
class BacktestCall:
    """The names of the bars and the policy that `backtest` was given, and the notices that it issued."""

    source: str
    policy: str
    is_python_object: bool  # whether the policy has no name that the command line could give
    notices: Sequence[str]

    @classmethod
    def of(cls, bars: Source, policy: Any, actor: Actor, notices: Sequence[str]) -> "BacktestCall":
        """Name the arguments of a call. Paths are made absolute at once, since the working folder may change."""
        name = getattr(actor, "description", None) or (fspath(policy) if isinstance(policy, str | PathLike) else None)
        if name is None:
            return cls(describe_source(bars), _name_of_object(policy), True, notices)
        file = Path(name).expanduser()
        is_fixed_mix = split_weights(name) is not None and not file.exists()
        is_path = not (name in BASELINES or name.startswith("column:") or Code.stored(name) or is_fixed_mix)
        return cls(describe_source(bars), str(file.absolute()) if is_path else str(name), False, notices)

    def provenance(self, result: BacktestResult, quick: bool = False) -> Provenance:
        """Return the description of what produced this result.

        A `quick` one hashes neither the bars nor all of the decisions, which would take half as long as the backtest.
        """
        records = result.records
        simulation = records[0].simulation
        actor = records[0].actor
        saved = actor if isinstance(actor, Policy) else None
        sha256 = saved.weights_hash() if saved else _hash_of_decisions(records, quick)
        name = f"{self.policy}#{sha256[:FINGERPRINT_DIGITS]}" if self.is_python_object else self.policy
        inherited = saved.settings if saved else None
        policy_sha256 = None if quick and not saved else sha256
        return Provenance.of(
            "backtest", self.source, simulation.panel, simulation.settings, name, policy_sha256, inherited, not quick
        ).measured_against(result.reference)

    def report(self, result: BacktestResult) -> Report:
        """Return the contents of the result's report.html."""
        comparison = Comparison([result])
        jobs: list[Callable[[], Any]] = [lambda: comparison.summary, lambda: result.provenance]
        _, provenance = run_jobs(jobs, result.records)
        name = provenance.policy_name
        report = build_report(comparison, name, f"Backtest of {name} on {provenance.bars_name}")
        notices = provenance.without_folders(self.notices)
        return replace(report, warnings=notices, provenance=provenance.groups())


def _name_of_object(policy: Any) -> str:
    """Return a few words that name a policy which was given as a Python object."""
    if isinstance(policy, Policy):
        return policy.algo
    if isinstance(policy, Mapping):
        return format_list([f"{symbol} {weight}" for symbol, weight in policy.items()], MAX_WEIGHTS_NAMED)
    if callable(policy) or hasattr(policy, "predict"):
        return str(getattr(policy, "__name__", type(policy).__name__))
    return "your targets"


def _hash_of_decisions(records: Sequence[Record], quick: bool) -> str:
    """Return the SHA-256 of every target that a policy asked for or, if `quick`, of an even sample of them."""
    digest = hashlib.sha256()
    for record in records:
        step = 1 + len(records) * record.decisions.size // QUICKLY_HASHED_TARGETS if quick else 1
        digest.update(np.ascontiguousarray(record.decisions[::step]).data)
    return digest.hexdigest()
