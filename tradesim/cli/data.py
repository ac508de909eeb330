"""`tradesim data`: inspect, convert and synth."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from tradesim.cli import framework, tables
from tradesim.errors import InputError, notify
from tradesim.market.hours_settings import HoursSettings
from tradesim.market.settings import ReadSettings

app = framework.new_app("Look at, convert and make files of bars.")
Out = Annotated[Path, typer.Argument(metavar="OUT", help="The parquet file to write.", show_default=False)]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace OUT if it exists.")]


class ConvertSettings(HoursSettings, ReadSettings):
    """The hours are for resampling."""


def _show_inspection(inspection: framework.Result) -> None:
    layout, gaps = dict(inspection["layout"]), inspection["gaps"]
    layout["columns"] = [
        role if role == name else f"{role} = {name}" for role, name in layout.get("columns", {}).items()
    ]
    tables.say(f"{inspection['source']}: {inspection['rows']:,} bars of {inspection['bar_length']}")
    for name, value in layout.items():
        if value not in (None, []):
            tables.say(
                f"  {name.replace('_', ' ')}: {', '.join(map(str, value)) if isinstance(value, list) else value}"
            )
    tables.say()
    header = ["symbol", "bars", "first (UTC)", "last (UTC)", "first open", "last close"]
    tables.table(header, (_symbol_row(name, facts) for name, facts in inspection["symbols"].items()))
    tables.say(f"\nGaps: {gaps['count']:,}, of which {gaps['weekends']:,} are weekends.")
    for gap in gaps["longest"]:
        tables.say(f"  {gap['symbol']}: {gap['missing_bars']:,} bars missing after {_when(gap['after'])}")
    tables.say(f"Oddities: {len(inspection['oddities']) or 'none'}")
    for oddity in inspection["oddities"]:
        tables.say(f"  {oddity}")


def _symbol_row(name: str, facts: framework.Result) -> list[str]:
    times = map(_when, (facts["first_timestamp"], facts["last_timestamp"]))
    return [name, f"{facts['rows']:,}", *times, f"{facts['first_open']:g}", f"{facts['last_close']:g}"]


def _count(text: str) -> int:
    """Takes 5e4 and 50_000, as the settings do."""
    with suppress(ValueError):
        if float(text).is_integer():
            return int(float(text))
    raise typer.BadParameter(f"{text!r} is not a whole number.")


def _when(timestamp: str) -> str:
    return timestamp[:16].replace("T", " ")


def _show_written(result: framework.Result) -> None:
    tables.say(f"Wrote {result['rows']:,} bars, {result['start'][:10]} to {result['end'][:10]}, to {result['out']}")


@app.command("inspect")
@framework.command(_show_inspection, ReadSettings, without=("adjust",))
def inspect(given: dict[str, Any], bars: framework.OptionalBars = None) -> framework.Result:
    """Show the layout found, the span, the bar length, gaps and oddities."""
    from tradesim.market.inspect import inspect_bars
    from tradesim.market.reading import sample_path

    return inspect_bars(sample_path() if bars is None else bars, ReadSettings.parse({"adjust": False}, given))


@app.command("convert")
@framework.command(_show_written, ConvertSettings, without=("adjust",))
def convert(
    given: dict[str, Any],
    bars: framework.Bars,
    out: Out,
    resample: Annotated[str | None, typer.Option(metavar="LENGTH", help="Make longer bars: 15min, 1h, 1d, 1w.")] = None,
    roll: Annotated[
        str | None,
        typer.Option(
            metavar="RULE", help="Join futures contracts into one series: by volume, 5d before expiry, or on dates."
        ),
    ] = None,
    adjust: Annotated[bool, typer.Option(help="Adjust the prices now for dividends, splits and rolls.")] = False,
    overwrite: Overwrite = False,
) -> framework.Result:
    """Write clean parquet. Prices stay as they are, for trading commands to adjust, unless resampling."""
    from tradesim.market import resample as resampling
    from tradesim.market.adjustment import adjusted_prices
    from tradesim.market.reading import read_bars
    from tradesim.market.reading.schema import LIKELY_CLOSE, STAMPS, TRUSTED
    from tradesim.market.rolling import continuous_series

    _check_target(out, overwrite)
    settings = ConvertSettings.parse(given, {"adjust": adjust or bool(resample)})  # one long bar may span a split
    if settings.has_hours and not resample:
        raise InputError("Here --session and --calendar are for --resample. To keep the bars' length, give that.")
    if roll:
        # A contract's name is reused after ten years, which rolling allows for.
        unadjusted = settings.model_copy(update={"adjust": False, "trust": (*(settings.trust or ()), "jumps")})
        contracts = read_bars(bars, unadjusted)
        joined = continuous_series(contracts, roll, settings.timezone)
        joined.attrs = contracts.attrs | joined.attrs | {TRUSTED: ",".join(settings.trust or ())}
        clean = read_bars(joined, ReadSettings(adjust=settings.adjust))
    else:
        clean = read_bars(bars, settings)
    if resample and clean.attrs.get(STAMPS) == LIKELY_CLOSE:
        notify("The times are moved from each bar's close to its open before resampling. --stamps open leaves them.")
        clean = read_bars(clean, ReadSettings(stamps="close"))
    clean = adjusted_prices(clean, backward=True) if settings.adjust else clean
    slower = resampling.resample(clean, resample, settings.timezone, settings) if resample else clean
    slower.attrs = clean.attrs | slower.attrs
    return _write(slower, out, settings.timezone)


@app.command("synth")
@framework.command(_show_written)
def synth(
    out: Out,
    bars: Annotated[
        int | None,
        typer.Option(parser=_count, metavar="NUMBER", help="100,000 hourly bars, or 3,000 daily of a panel."),
    ] = None,
    strength: Annotated[float | None, typer.Option(help="Of the signal: 0.15, or 0.03 in a panel. 0 is noise.")] = None,
    shape: Annotated[
        str | None,
        typer.Option(help="single; with eight features one, many (their sum), product (of two) or costs; or relative."),
    ] = None,
    symbols: Annotated[int | None, typer.Option(help="Of a panel, whose shape is relative: 30 unless given.")] = None,
    seed: Annotated[int, typer.Option(help="Of the signal and the noise.")] = 0,
    flip_at: Annotated[float | None, typer.Option(help="Reverse the signal from this fraction of the bars on.")] = None,
    phi: Annotated[float, typer.Option(help="The signal's autocorrelation from bar to bar.")] = 0.95,
    volatility: Annotated[float | None, typer.Option(help="Of a bar's return: 0.005, or 0.012 in a panel.")] = None,
    overwrite: Overwrite = False,
) -> framework.Result:
    """Write a control market whose next return is volatility × (strength × signal + noise)."""
    from tradesim.market.synthetic import planted_signal, relative_signal

    _check_target(out, overwrite)
    given = {"bars": bars, "strength": strength, "shape": shape, "symbols": symbols, "volatility": volatility}
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    chosen |= {"seed": seed, "flip_at": flip_at, "phi": phi}
    if shape != "relative" and chosen.pop("symbols", 1) == 1:
        chosen = {"bars": 100_000, "strength": 0.15} | chosen
        return _write(planted_signal(**chosen), out)
    if chosen.pop("shape", "relative") != "relative":
        raise InputError(f"Several symbols make a panel, whose shape is relative. Leave --shape {shape} out.")
    chosen = {"symbols": 30 if symbols is None else symbols, "bars": 3000, "strength": 0.03} | chosen
    return _write(relative_signal(**chosen), out)


def _check_target(out: Path, overwrite: bool) -> None:
    if out.is_dir() or out.suffix.lower() not in (".parquet", ".pq", ".parq"):
        raise InputError(f"{out} would hold parquet, so give it a file name that ends in .parquet.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another name, or replace it with --overwrite.")


def _write(bars: Any, out: Path, timezone: str | None = None) -> framework.Result:
    from tradesim.files import atomic, to_parquet
    from tradesim.market.panel import Panel

    with atomic(out) as scratch:
        to_parquet(bars, scratch)
    panel = Panel(bars)
    span = replace(panel.span, zone=timezone or panel.zone)
    return {"out": str(out), "rows": len(panel), "symbols": list(panel.symbols), **span.plain()}
