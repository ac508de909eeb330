"""Writes settings.md and both keywords.py from the settings' own definitions. A test fails when one is out of date."""

import json
from pathlib import Path
from types import UnionType
from typing import Literal, Union, get_args, get_origin

from tradesim.engine.contract_settings import ContractSettings
from tradesim.engine.limit_settings import LimitSettings
from tradesim.engine.settings import EnvSettings, MarketSettings
from tradesim.evaluation.settings import BacktestSettings
from tradesim.market.settings import ReadSettings
from tradesim.validation.settings import ReferenceSettings
from tradesim_agents.experiments.settings import SweepSettings, WalkForwardSettings
from tradesim_agents.online.settings import OnlineSettings
from tradesim_agents.training.settings import TrainSettings

PAGE = Path(__file__).parent / "reference" / "settings.md"
INTRODUCTION = """\
# Settings

This page lists every setting, with its default. A setting has the same name wherever you give it:

| where | a plain setting | a setting in a group |
| --- | --- | --- |
| In Python | `fee_bps=2` | `reward={"pnl": 4}` |
| In a TOML file, given to `--config` | `fee_bps = 2` | `reward.pnl = 4` |
| On the command line | `--fee-bps 2` | `--set reward.pnl=4` |

If you give a setting in several ways, a flag overrides `--set`, and `--set` overrides the `--config` file. To unset a
setting, give it the value `none`, as in `--set stop_loss=none`.

## Output and errors

Every command takes `--json`, and then prints one JSON object on stdout and nothing else. Warnings, which tradesim calls
notices, go to stderr, and are also listed under the object's `notices` key.

If your input has a mistake, the command prints a message and exits with status 2. With `--json`, the message is under
the `error` key. In Python, a mistake raises `tradesim.InputError`, and a notice is a warning of the class
`tradesim.Notice`.
"""
# Title, what it applies to, its class, and the classes whose settings are listed elsewhere.
SECTIONS = [
    (
        "Reading bars",
        "These apply to everything that [reads bars](data.md). In `load_bars`, `adjust` is off by default.",
        ReadSettings,
        [],
    ),
    (
        "Costs and contracts",
        "[The market's rules](market.md) explains these. To set one for a single symbol, use `per_symbol.SYMBOL.NAME`.",
        ContractSettings,
        [],
    ),
    (
        "A portfolio's limits",
        "These need `portfolio`. [Limits on a portfolio](limits.md) explains them.",
        LimitSettings,
        [],
    ),
    (
        "The market and its observations",
        "These apply to the envs, and to every command that trades.",
        MarketSettings,
        [ContractSettings, LimitSettings],
    ),
    (
        "Dates",
        "These apply to the envs, and to every command that trades.",
        EnvSettings,
        [MarketSettings, ReadSettings],
    ),
    (
        "Benchmark and factors",
        "These apply to every command that gives a verdict. See [benchmarks and factors](benchmark.md).",
        ReferenceSettings,
        [ReadSettings],
    ),
    (
        "Backtests",
        "A [backtest](backtesting.md) takes these, as well as all the settings above.",
        BacktestSettings,
        [EnvSettings, ReferenceSettings],
    ),
    (
        "Training",
        "These apply to [`train`](../explanation/training.md), `audit`, `walk-forward` and `sweep`.",
        TrainSettings,
        [EnvSettings, ReferenceSettings],
    ),
    (
        "Walk-forward",
        "A [walk-forward test](../explanation/walk-forward.md) takes these, as well as the settings for training.",
        WalkForwardSettings,
        [TrainSettings],
    ),
    (
        "Sweeps",
        "A [sweep](../explanation/sweeps.md) takes these, as well as the settings for training.",
        SweepSettings,
        [TrainSettings],
    ),
    (
        "Paper trading",
        "These apply to `tradesim online`. [The paper-trading loop](../explanation/paper-trading.md) explains them.",
        OnlineSettings,
        [EnvSettings, ReferenceSettings],
    ),
]


def rows(settings):
    for name, field in settings.leaves():
        default = "unset" if field.default is None else f"`{json.dumps(field.default)}`"
        yield f"| `{name}` | {default} | {field.description} |"


def page():
    parts = [INTRODUCTION]
    for title, scope, settings, elsewhere in SECTIONS:
        listed = {row for other in elsewhere for row in rows(other)}
        table = "\n".join(row for row in rows(settings) if row not in listed)
        parts.append(f"## {title}\n\n{scope}\n\n| setting | default | meaning |\n| --- | --- | --- |\n{table}\n")
    return "\n".join(parts)


def spelt(kind):
    """A type as an editor should show it. Those that settings convert from several others are Any."""
    if get_origin(kind) is Literal:
        return f"Literal[{', '.join(map(json.dumps, get_args(kind)))}]"
    if get_origin(kind) in (Union, UnionType):
        parts = [*map(spelt, get_args(kind))]
        return "Any" if "Any" in parts else " | ".join(parts)
    return {type(None): "None", bool: "bool", int: "int", float: "float"}.get(kind, "Any")


def keywords(imports, *classes):
    """Each class is a name, its base's name, its settings, and the names to leave out."""
    summary = "Lists the settings as typed keywords, for editors to complete. docs/make_settings.py writes this file."
    text = f'"""{summary}"""\n\n{imports}'
    for name, base, settings, without in classes:
        fields = {key: field for key, field in settings.model_fields.items() if key not in without}
        text += f"\n\nclass {name}Keywords({base}, total=False):\n"
        text += f'    """The keywords of `{settings.__name__}`, with their types."""\n\n'
        text += "".join(f"    {key}: {spelt(field.annotation)}\n" for key, field in fields.items())
    return text


def files():
    read, env, train = (settings.model_fields for settings in (ReadSettings, EnvSettings, TrainSettings))
    simulator = keywords(
        "from typing import Any, Literal, TypedDict\n",
        ("Read", "TypedDict", ReadSettings, ["adjust"]),
        ("Env", "ReadKeywords", EnvSettings, read.keys() - {"adjust"}),
        ("Backtest", "EnvKeywords", BacktestSettings, env),
    )
    agents = keywords(
        "from typing import Any, Literal\n\nfrom tradesim.keywords import EnvKeywords\n",
        ("Train", "EnvKeywords", TrainSettings, env),
        ("WalkForward", "TrainKeywords", WalkForwardSettings, [*train, "fit"]),
        ("Sweep", "TrainKeywords", SweepSettings, [*train, "fit"]),
    )
    root = PAGE.parents[2]
    return {PAGE: page(), root / "tradesim/keywords.py": simulator, root / "agents/tradesim_agents/keywords.py": agents}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
