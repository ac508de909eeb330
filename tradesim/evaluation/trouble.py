"""What the user should be told of a backtest that has run."""

from collections.abc import Sequence

import numpy as np

from tradesim.errors import notify
from tradesim.evaluation.episode import Episode, Tally
from tradesim.evaluation.portfolio.replay import PortfolioReplay
from tradesim.evaluation.replay import Replay
from tradesim.evaluation.track import Track
from tradesim.market.reading.report import listing

LARGE_ORDER = 0.1  # of the bar's volume
LARGE_LEVERAGE = 10
PAST_GROSS = 1.1  # of max_gross, which one bar's drift seldom reaches
TINY_POSITION = 0.05  # of equity


def warn_of_trouble(replays: Sequence[Episode]) -> None:
    for replay in replays:
        if replay.ended:
            cause = "was ruined" if replay.tape.equity[-1] == 0 else "reached max_drawdown"
            notify(f"The account {cause} in {replay.describe(replay.ended)}.")
        if replay.simulation.market.rules["impact"].any():
            for leg in replay.legs:
                _warn_of_impact(leg)
        if isinstance(replay, PortfolioReplay):
            _warn_of_weights(replay)
        elif isinstance(replay, Replay):
            _warn_of_targets(replay)
    _warn_of_forecasts(replays)


def _warn_of_impact(leg: Track) -> None:
    if leg.rules.impact:
        entries = leg.entries
        shares = np.abs(entries["units"]) / leg.simulation.market.extras["volume"][leg.rows[0] + entries["step"] - 1]
        if large := np.count_nonzero(shares > LARGE_ORDER):
            notify(
                f"{large:,} of {len(shares):,} orders in {leg.name} exceed {LARGE_ORDER:.0%} of the bar's volume "
                f"(the largest is {shares.max():,.0%}). The square-root impact model is a guess at that size."
            )


def _warn_of_targets(replay: Replay) -> None:
    entries = replay.entries
    settings, largest = replay.simulation.settings, np.abs(entries["target"]).max(initial=0)
    if settings.sizing == "equity" and largest > max(settings.largest_position, LARGE_LEVERAGE):
        notify(f"Targets in {replay.name} reach {largest:,.4g} times equity. If they count units, use --sizing units.")
    if settings.cash_account and replay.tape.decisions.min() < 0:
        notify(f"Targets in {replay.name} go below 0, where a cash_account stays flat.")
    if len(entries) and not entries["units"].any() and replay.rules.lot_size:
        notify(f"Every order in {replay.name} was smaller than lot_size, so nothing was traded. Raise cash.")


def _warn_of_weights(replay: PortfolioReplay) -> None:
    simulation, tape, names = replay.simulation, replay.tape, np.array(replay.simulation.pool.symbols)
    if len(sold := np.flatnonzero(tape.sums["delisted"])):
        first = simulation.pool.describe_row(simulation.pool.bounds[sold[0] + 1] - 1)
        notify(
            f"The bars of {listing(names[sold].tolist(), 8)} end early, so what was held was sold at the last close, "
            f"with costs, starting with {first}. A real delisting may pay far less."
        )
    chosen = replay.actor is not None and replay.actor.seen  # a trained policy has learned to be scaled back
    if (scaled := int(tape.totals[Tally.SCALED])) and not chosen:
        notify(
            f"In {scaled:,} decisions the weights were scaled back to max_gross = {simulation.settings.max_gross:g}."
        )
    lots, band = simulation.market.rules["lot_size"] > 0, simulation.settings.no_trade_band
    if lots.any() or band:
        wanted = ((np.abs(tape.decisions) > 0) & (replay.latest[:-1] >= 0)).any(axis=0)
        if len(idle := names[(lots | bool(band)) & wanted & (tape.sums["fills"] == 0)]):
            limit = " or ".join(["lot_size"] * bool(lots.any()) + ["no_trade_band"] * bool(band))
            cure = "Lower that." if band else "Raise cash."
            notify(f"Every order in {listing(idle.tolist(), 8)} was smaller than {limit}, and not traded. {cure}")
    if len(stuck := _past_the_gross(replay)):
        notify(
            f"In {len(stuck):,} bars the gross weight passed max_gross, starting with {replay.describe(stuck[0])}: "
            "a symbol that had no bar, or was halted, could not be sold while the others were bought."
        )


def _past_the_gross(replay: PortfolioReplay) -> np.ndarray:
    market, latest, units = replay.simulation.market, replay.latest, replay.tape.units
    steps, symbols = np.nonzero(
        (latest[1:] == latest[:-1])
        | (market.halted.any() and (market.halted & replay.simulation.pool.halted)[latest[1:]])
    )
    steps = np.unique(steps[units[steps + 1, symbols] != 0]) + 1
    steps = steps[~np.isnan(replay.tape.decisions[steps - 1]).all(axis=1)]
    gross = np.abs(units[steps] * market.rules["multiplier"] * market.bars["close"][latest[steps]]).sum(axis=1)
    return steps[gross > PAST_GROSS * replay.simulation.settings.max_gross * replay.tape.equity[steps]]


def _warn_of_forecasts(replays: Sequence[Episode]) -> None:
    """A predicted return is a small number that changes at every bar."""
    if replays[0].script is None or replays[0].simulation.settings.sizing != "equity":
        return
    sizes = np.abs(np.concatenate([replay.tape.decisions[-1000:] for replay in replays[:20]]))
    sizes = np.nansum(sizes.reshape(len(sizes), -1), axis=1)
    sizes = sizes[sizes > 0]
    if len(np.unique(sizes)) > max(len(sizes) / 20, 3) and np.quantile(sizes, 0.9) < TINY_POSITION:
        notify(
            f"The targets are tiny: the usual position is {np.median(sizes):.2%} of equity. A target is a position, "
            "not a forecast. Trade a forecast's sign, or scale it so that 1 is fully invested."
        )
