"""Describes what produced a result: its bars, policy, costs, settings and version, and the command that repeats it.

A backtest's folder stores this description, and a report shows it.
"""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import tradesim
from tradesim.config import Settings
from tradesim.engine.contract_settings import CONTRACT_TERMS
from tradesim.engine.settings import MarketSettings
from tradesim.errors import InputError, format_list
from tradesim.evaluation.repeating import FUNCTIONS, as_text, python_call, shell_command
from tradesim.market.intervals import show_length
from tradesim.market.panel import Panel
from tradesim.usercode import Code, location_of
from tradesim.validation.reference.reference import Reference

# The settings that say what the market charges, as opposed to what a policy chooses.
COSTS = (
    *CONTRACT_TERMS,
    "max_volume_share",
    "risk_free",
    "per_symbol",
)
COST_COLUMNS = ("spread_bps", "funding_rate")  # These are charged whenever the bars have them.
# These say where the work ran and how it was logged. They change no result, so they are not recorded.
HOUSEKEEPING = ("workers", "scheduler", "checkpoint_seconds", "tensorboard")
MAX_SYMBOLS_IN_TITLE = 3
MAX_SYMBOLS_LISTED = 30


@dataclass(frozen=True)
class Provenance:
    """What produced a result. Every field is a plain JSON value.

    An object that was given in Python, such as an array of targets or a function, is named as NAME#FINGERPRINT.
    """

    command: str  # "backtest", "train", "walk-forward", "sweep" or "online"
    policy: str  # a baseline, "column:NAME", a path or NAME#FINGERPRINT; empty if the command trains its own
    policy_sha256: str | None  # of a saved policy's weights, or of any other policy's decisions
    data: dict[str, Any]  # source, sha256, rows, symbols, bar_length, start, end, and any `Reference.hashes`
    costs: dict[str, Any]  # every cost that was charged, defaults included, and the `columns` that gave any
    settings: dict[str, Any]  # those that are not defaults, by dotted name
    version: str  # of tradesim

    @classmethod
    def of(
        cls,
        command: str,
        source: str,
        panel: Panel,
        settings: MarketSettings,
        policy: str = "",
        policy_sha256: str | None = None,
        inherited: MarketSettings | None = None,
        hash_bars: bool = True,
    ) -> Self:
        """Describe one call of `command` on the bars in `panel`, whose `source` is as `describe_source` gives it.

        `inherited` holds the settings that a saved policy brought with it. Those are listed even where the user set
        them back to their defaults, since leaving them out of a command would bring the policy's own back. Without
        `hash_bars` the bars' SHA-256 is None, which saves reading them all again.
        """
        data = {
            "source": source,
            "sha256": panel.digest if hash_bars else None,
            "rows": len(panel),
            "symbols": list(panel.symbols),
            "bar_length": show_length(panel.bar_ns),
            **panel.span.plain(),
        }
        costs = {name: getattr(settings, name) for name in COSTS if getattr(settings, name) is not None}
        columns = {name: name for name in COST_COLUMNS} | {"risk_free": settings.rate_column}
        costs["columns"] = {cost: column for cost, column in columns.items() if column in panel.frame}
        changed = _changed_settings(settings, inherited)
        for name in FUNCTIONS:  # The command line can name a function that a file defines.
            function = getattr(getattr(settings, name), "value", None)
            if function is not None:
                changed[name] = location_of(function) or changed[name]
        return cls(command, policy, policy_sha256, data, costs, changed, tradesim.__version__)

    @classmethod
    def from_plain(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild a description from the dict that `plain` gave. Raise KeyError if a field is missing."""
        return cls(**{field.name: stored[field.name] for field in fields(cls)})

    def measured_against(self, reference: Reference | None) -> Self:
        """Return the description with the hashes of any benchmark and factors, since their files may change."""
        return self if reference is None else replace(self, data=self.data | reference.hashes())

    def plain(self) -> dict[str, Any]:
        """Return the description as a dict for JSON."""
        return dict(vars(self))

    @property
    def bars_name(self) -> str:
        """A name for the bars that suits a title: their file's name, or their symbols if they had no file."""
        source = self.data["source"]
        if source == "sample":
            return "the sample"
        if source != "DataFrame":
            return _last_part(source)
        symbols = self.data["symbols"]
        if len(symbols) > MAX_SYMBOLS_IN_TITLE:
            return f"{len(symbols):,} symbols"
        return f"{self.data['rows']:,} bars" if symbols == ["asset"] else ", ".join(symbols)

    @property
    def policy_name(self) -> str:
        """A name for the policy that suits a title, without its folder or its fingerprint."""
        code = Code.stored(self.policy)
        return code.name if code else _without_folder(self.policy)

    def repeat(self) -> str:
        """Return the shell command that gives this result again.

        If the bars, the policy or a setting was a Python object, return the Python call instead. It has a variable
        where each such object goes.
        """
        needs_python = self.data["source"] == "DataFrame" or any(
            map(Code.stored, [self.policy, *self.settings.values()])
        )
        write = python_call if needs_python and self.command != "online" else shell_command
        return write(self.command, self.data["source"], self.policy, self.settings)

    def groups(self) -> dict[str, dict[str, str]]:
        """Return the description as labelled lines of text under headings, for a report.

        Absolute paths are given without their folders, which a shared report should not give away.
        """
        shared = replace(
            self,
            policy=_without_folder(self.policy),
            data=self.data | {"source": _without_folder(self.data["source"])},
            settings={name: _without_folder(value) for name, value in self.settings.items()},
        )
        # The fee is the only cost whose default is not zero, so it is always shown.
        costs = {"fee_bps": self.costs["fee_bps"]}
        costs |= {name: value for name, value in shared.settings.items() if name in COSTS}
        others = {name: value for name, value in shared.settings.items() if name not in costs}
        for name, column in self.costs.get("columns", {}).items():
            fallback = costs.get(name, column)
            costs[name] = f"from the bars' column {column}"
            if fallback != column:
                costs[name] += f", or {as_text(fallback)} where that is empty"
        return {
            "Data": shared._describe_data(),
            "Costs": {name: as_text(value) for name, value in costs.items()},
            "Settings that are not defaults": {name: as_text(value) for name, value in others.items()},
            "Command": shared._describe_command(),
        }

    def without_folders(self, notices: Iterable[str]) -> list[str]:
        """Return the notices without the folders of the files that this description names, for a report."""
        named = [self.data["source"], self.policy]
        for value in self.settings.values():
            named += value if isinstance(value, list) else [value]
        folders = {Path(path).parent for path in named if _is_absolute(path)}
        shared = list(notices)
        for folder in sorted(folders, reverse=True):  # A folder comes before its parent.
            if folder.name:
                shared = [notice.replace(f"{folder}{os.sep}", "") for notice in shared]
        return shared

    def _describe_data(self) -> dict[str, str]:
        """Return labelled lines of text that identify the bars."""
        data = self.data
        sources = {"sample": "tradesim's sample", "DataFrame": "a DataFrame, given in Python"}
        hashes = {"benchmark_sha256": "Benchmark's SHA-256", "factors_sha256": "Factors' SHA-256"}
        return {
            "Source": sources.get(data["source"], data["source"]),
            "Symbols": format_list(data["symbols"], MAX_SYMBOLS_LISTED),
            "Bars": f"{data['rows']:,} of {data['bar_length']}, {data['start'][:10]} to {data['end'][:10]}",
            "SHA-256": data["sha256"],
            **{label: data[name] for name, label in hashes.items() if name in data},
        }

    def _describe_command(self) -> dict[str, str]:
        """Return labelled lines of text that give the policy, the version and the command."""
        lines = {}
        if self.policy:
            lines["Policy"] = f"{self.policy_name}, given in Python" if Code.stored(self.policy) else self.policy
        if self.policy_sha256:
            lines["Policy's SHA-256"] = self.policy_sha256
        return lines | {"Version": f"tradesim {self.version}", "To repeat it": self.repeat()}


def _changed_settings(settings: MarketSettings, inherited: MarketSettings | None) -> dict[str, Any]:
    """Return the settings that a command must be given to arrive at these, as JSON values by dotted name."""
    kind = type(settings)
    names = _not_default(settings)
    if inherited is not None:
        names |= _not_default(inherited).union(*inherited.per_symbol.values())
    if settings.portfolio:
        names.discard("action_type")  # A portfolio implies it.

    plain = settings.plain()
    # One setting can change another's default, so a value that looks like a default may still have to be given.
    if not settings.model_fields_set <= names:
        with suppress(InputError):
            implied = kind.parse({name: _look_up(plain, name) for name in _defaults(kind) if name in names})
            names |= {name for name in _defaults(kind) if implied.lookup(name) != settings.lookup(name)}
    return json.loads(json.dumps({name: _look_up(plain, name) for name in _defaults(kind) if name in names}))


@cache
def _defaults(kind: type[Settings]) -> dict[str, Any]:
    """Return the default of each setting that can change a result, by its dotted name."""
    return {name: field.default for name, field in kind.leaves() if name not in HOUSEKEEPING}


def _not_default(settings: Settings) -> set[str]:
    """Return the dotted names of the settings that differ from their defaults."""
    defaults = _defaults(type(settings))
    values = attrgetter(*defaults)(settings)
    return {name for (name, default), value in zip(defaults.items(), values, strict=True) if value != default}


def _look_up(plain: Mapping[str, Any], dotted_name: str) -> Any:
    """Return a setting's value from a nested dict of settings, or None if it is unset."""
    group, dot, rest = dotted_name.partition(".")
    return _look_up(plain[group], rest) if dot else plain.get(group)


def _without_folder(value: Any) -> Any:
    """Return an absolute path's last part. Any other value is returned as it is."""
    if isinstance(value, list):
        return list(map(_without_folder, value))
    return _last_part(value) if _is_absolute(value) else value


def _is_absolute(value: Any) -> bool:
    """Return whether a setting's value is a path that starts at the root or at the home folder."""
    return isinstance(value, str) and (Path(value).is_absolute() or value.startswith(f"~{os.sep}"))


def _last_part(path: str) -> str:
    """Return the name of a file or a folder. A link keeps its own name, and ".." gets that of the folder it means."""
    return Path(os.path.normpath(path)).name
