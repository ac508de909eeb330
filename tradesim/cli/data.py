"""The `tradesim data` commands, which fetch, inspect, convert and generate files of bars."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from tradesim.cli import fetch, framework, tables
from tradesim.errors import InputError, notify
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.settings import ReadSettings, Trusted

if TYPE_CHECKING:
    import pandas as pd

app = framework.new_app("Fetch, look at, convert and make files of bars.")
app.command("fetch")(fetch.command)
Out = Annotated[Path, typer.Argument(metavar="OUT", help="The parquet file to write.", show_default=False)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")]


class ConvertSettings(HoursSettings, ReadSettings):
    """The settings of `data convert`: how to read the file, and the trading hours to resample it by."""


def _show_inspection(inspection: framework.Result) -> None:
    tables.say(f"{inspection['source']}: {inspection['rows']:,} bars of {inspection['bar_length']}")
    _show_layout(inspection["layout"])
    tables.say()
    header = ["symbol", "bars", "first (UTC)", "last (UTC)", "first open", "last close"]
    tables.table(header, (_symbol_row(name, facts) for name, facts in inspection["symbols"].items()))

    _show_gaps(inspection["gaps"])
    tables.say(f"Oddities: {len(inspection['oddities']) or 'none'}")
    for oddity in inspection["oddities"]:
        tables.say(f"  {oddity}")


def _show_gaps(gaps: dict[str, Any]) -> None:
    """Print how many gaps the bars have besides weekends and nights, and the longest of them."""
    closures = [name for name in ("weekends", "nights") if gaps[name]]
    count = gaps["count"] - sum(gaps[name] for name in closures)
    besides = f", apart from {' and '.join(closures)}" if closures else ""
    heading = " The longest:" if count > len(gaps["longest"]) else ""
    tables.say(f"\nGaps: {f'{count:,}' if count else 'none'}{besides}.{heading}")
    for gap in gaps["longest"]:
        after, until = (tables.to_the_minute(gap[end]) for end in ("after", "until"))
        tables.say(f"  {gap['symbol']}: no bars between {after} and {until}")


def _show_layout(layout: dict[str, Any]) -> None:
    """Print what the reader found out about the file's format and columns."""
    columns = [role if role == name else f"{role} = {name}" for role, name in layout.get("columns", {}).items()]
    for name, value in (layout | {"columns": columns}).items():
        if value in (None, []):
            continue
        text = ", ".join(map(str, value)) if isinstance(value, list) else value
        tables.say(f"  {name.replace('_', ' ')}: {text}")


def _symbol_row(name: str, facts: framework.Result) -> list[str]:
    return [
        name,
        f"{facts['rows']:,}",
        tables.to_the_minute(facts["first_timestamp"]),
        tables.to_the_minute(facts["last_timestamp"]),
        f"{facts['first_open']:g}",
        f"{facts['last_close']:g}",
    ]


def _parse_count(text: str) -> int:
    """Parse a whole number, which may be written as 5e4 or 50_000, as in the settings."""
    with suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    raise typer.BadParameter(f"{text!r} is not a whole number.")


def _show_written(result: framework.Result) -> None:
    tables.say(f"Wrote {result['rows']:,} bars, {result['start'][:10]} to {result['end'][:10]}, to {result['out']}")


@app.command("inspect")
@framework.command(_show_inspection, ReadSettings, without=("adjust",))
def inspect(given: dict[str, Any], bars: framework.OptionalBars = None) -> framework.Result:
    """Show how a file of bars is read: its columns, dates, bar length, gaps and anything odd."""
    from tradesim.market.inspect import inspect_bars
    from tradesim.market.reading import sample_path

    return inspect_bars(sample_path() if bars is None else bars, ReadSettings.parse({"adjust": False}, given))


@app.command("convert")
@framework.command(_show_written, ConvertSettings, without=("adjust", "side_data", "side_delay"))
def convert(
    given: dict[str, Any],
    bars: framework.Bars,
    out: Out,
    resample: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="Join the bars into longer ones, such as 15min, 1h, 1d or 1w.")
    ] = None,
    roll: Annotated[
        str | None,
        typer.Option(
            metavar="RULE",
            help="Join futures contracts into one series. Give volume to follow the most traded contract, 5d to "
            "roll 5 days before each ends, or a list of dates.",
        ),
    ] = None,
    adjust: Annotated[bool, typer.Option(help="Adjust the prices now for dividends, splits and rolls.")] = False,
    overwrite: Overwrite = False,
) -> framework.Result:
    """Write the bars as clean parquet. Prices are adjusted only with --adjust or --resample."""
    from tradesim.market import resample as resampling
    from tradesim.market.adjustment import adjusted_prices
    from tradesim.market.reading import read_bars
    from tradesim.market.reading.schema import LIKELY_CLOSE, STAMPS

    _check_output_path(out, overwrite)
    # Resampling always adjusts, because one long bar may span a split.
    settings = ConvertSettings.parse(given, {"adjust": adjust or bool(resample)})
    if settings.side_data:
        raise InputError("side_data is joined when the bars are used. Give it to the command that uses them.")
    if settings.has_hours and not resample:
        raise InputError("Here --session and --calendar are for --resample. To keep the bars' length, give that.")

    clean = _read_continuous_series(bars, roll, settings) if roll else read_bars(bars, settings)
    if resample and clean.attrs.get(STAMPS) == LIKELY_CLOSE:
        notify("The times are moved from each bar's close to its open before resampling. --stamps open leaves them.")
        clean = read_bars(clean, ReadSettings(stamps="close"))
    if settings.adjust:
        clean = adjusted_prices(clean, backward=True)
    if resample:
        resampled = resampling.resample(clean, resample, settings.timezone, settings)
        resampled.attrs = clean.attrs | resampled.attrs
        clean = resampled
    _check_nothing_hidden_is_replaced(out)
    return _write(clean, out, settings.timezone)


def _check_nothing_hidden_is_replaced(out: Path) -> None:
    """Refuse to replace a file while a holdout is locked, unless the file can be read and has no bar in the holdout."""
    from tradesim.holdout import locked_holdout
    from tradesim.market.reading import read_with_report

    holdout = locked_holdout(out)
    if holdout is None or not out.exists():
        return
    with suppress(InputError):
        _, report = read_with_report(out, ReadSettings(adjust=False, trust=get_args(Trusted)))
        if not report.held_out:
            return
    raise InputError(
        f"Replacing {out} could lose bars from {holdout} on, which are held out and are not converted. "
        "Choose another name."
    )


def _read_continuous_series(source: str, roll: str, settings: ConvertSettings) -> "pd.DataFrame":
    """Read bars of several futures contracts, and join them into one series for each product."""
    from tradesim.market.reading import read_bars
    from tradesim.market.reading.schema import TRUSTED
    from tradesim.market.rolling import continuous_series

    trusted = settings.trust or ()
    # A contract's name is reused after ten years. That looks like a jump, and rolling allows for it.
    contracts = read_bars(source, settings.model_copy(update={"adjust": False, "trust": (*trusted, "jumps")}))
    series = continuous_series(contracts, roll, settings.timezone)
    series.attrs = contracts.attrs | series.attrs | {TRUSTED: ",".join(trusted)}
    return read_bars(series, ReadSettings(adjust=settings.adjust))


@app.command("synth")
@framework.command(_show_written)
def synth(
    out: Out,
    bars: Annotated[
        int | None,
        typer.Option(
            parser=_parse_count,
            metavar="NUMBER",
            help="The number of bars. The default is 100,000 hourly bars, or 3,000 daily bars with several symbols.",
        ),
    ] = None,
    strength: Annotated[
        float | None,
        typer.Option(
            help="How strongly the signal predicts the next return, where 0 is pure noise. "
            "The default is 0.15, or 0.03 with several symbols."
        ),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(
            help="The kind of market: single, one, many, product, costs, impact, fees, or relative (a panel)."
        ),
    ] = None,
    symbols: Annotated[
        int | None, typer.Option(help="The number of symbols, for the shape relative. The default is 30.")
    ] = None,
    seed: Annotated[int, typer.Option(help="The seed of the random signal and noise.")] = 0,
    flip_at: Annotated[
        float | None, typer.Option(help="Reverse the signal's effect after this fraction of the bars.")
    ] = None,
    phi: Annotated[
        float | None, typer.Option(help="The signal's autocorrelation from bar to bar. Most shapes have 0.95.")
    ] = None,
    volatility: Annotated[
        float | None,
        typer.Option(help="The volatility of a bar's return. The default is 0.005, or 0.012 with several symbols."),
    ] = None,
    overwrite: Overwrite = False,
) -> framework.Result:
    """Write a synthetic market whose next return is volatility × (strength × signal + noise)."""
    from tradesim.market.synthetic import planted_signal, relative_signal, shape_named

    _check_output_path(out, overwrite)
    options = {"bars": bars, "strength": strength, "volatility": volatility, "phi": phi}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    given |= {"seed": seed, "flip_at": flip_at}

    if shape != "relative" and symbols in (None, 1):
        name = "single" if shape is None else shape
        kind = shape_named(name)
        defaults: dict[str, Any] = {"bars": 100_000, "shape": name, **kind.parameters}
        written = _write(planted_signal(**(defaults | given)), out)
        if kind.costs:
            flags = " ".join(f"--set {setting}={value:g}" for setting, value in kind.costs.items())
            notify(f"A file of bars holds no costs. This market is meant to be traded with {flags}.")
        return written
    if shape not in (None, "relative"):
        raise InputError(f"Several symbols make a panel, whose shape is relative. Leave --shape {shape} out.")
    defaults = {"bars": 3000, "strength": 0.03, "symbols": 30 if symbols is None else symbols}
    return _write(relative_signal(**(defaults | given)), out)


def _check_output_path(out: Path, overwrite: bool) -> None:
    if out.is_dir() or out.suffix.lower() not in (".parquet", ".pq", ".parq"):
        raise InputError(f"{out} would hold parquet, so give it a file name that ends in .parquet.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another name, or replace it with --overwrite.")


def _write(bars: "pd.DataFrame", out: Path, timezone: str | None = None) -> framework.Result:
    """Write the bars as parquet, and return a summary of what was written."""
    from tradesim.files import atomic, to_parquet
    from tradesim.market.panel import Panel

    with atomic(out) as scratch:
        to_parquet(bars, scratch)
    panel = Panel(bars)
    span = replace(panel.span, zone=timezone or panel.zone)
    return {"out": str(out), "rows": len(panel), "symbols": list(panel.symbols), **span.plain()}
