"""What the user should be told of a backtest that has run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tradesim.backtesting.episode import Episode, Tally
from tradesim.backtesting.portfolio.replay import PortfolioReplay
from tradesim.backtesting.replay import Replay
from tradesim.backtesting.track import Track
from tradesim.engine.orders import MIN_ORDER_FEES
from tradesim.engine.types import Group
from tradesim.errors import format_list, notify
from tradesim.market.calendar import delisting_rows

LARGE_ORDER = 0.1  # of the bar's volume
LARGE_LEVERAGE = 10
TINY_POSITION = 0.05  # of equity


def warn_of_problems(replays: Sequence[Episode]) -> None:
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
    if len(entries) and not entries["units"].any() and (limit := _least_order(replay.rules)):
        notify(f"Every order in {replay.name} was smaller than {limit}, so nothing was traded. Raise cash.")


def _least_order(rules: Any) -> str:
    """Return the names of the settings that make an order too small under a symbol's rules, if there are any."""
    has_flat_fee = rules["groups"] & Group.FLAT_FEES and not rules["sized_in_units"]
    limits = {
        "lot_size": rules["lot_size"],
        f"{MIN_ORDER_FEES:g} times its fee": has_flat_fee,
    }
    return " or ".join(name for name, applies in limits.items() if applies)


def _warn_of_weights(replay: PortfolioReplay) -> None:
    simulation, tape, names = replay.simulation, replay.tape, np.array(replay.simulation.panel.symbols)
    payout_known = np.isin(np.array(simulation.panel.bounds[1:]) - 1, delisting_rows(simulation.panel))
    if len(sold := np.flatnonzero(tape.sums["delisted"] * ~payout_known)):
        first = simulation.panel.describe_row(simulation.panel.bounds[sold[0] + 1] - 1)
        notify(
            f"The bars of {format_list(names[sold].tolist(), 8)} end early, so what was held was sold "
            "at the last close, "
            f"with costs, starting with {first}. If holders got less, give that as a last bar or a delisting_return."
        )
    chosen = replay.actor is not None and replay.actor.seen  # a trained policy has learned to be scaled back
    if (scaled := int(tape.totals[Tally.SCALED])) and not chosen:
        notify(
            f"In {scaled:,} decisions the weights were scaled back to max_gross = {simulation.settings.max_gross:g}."
        )
    band = simulation.settings.no_trade_band
    least_orders = np.array([_least_order(rules) for rules in simulation.market.rules])
    limited = (least_orders != "") | bool(band)
    if limited.any():
        wanted = ((np.abs(tape.decisions) > 0) & (replay.latest[:-1] >= 0)).any(axis=0)
        if (idle := limited & wanted & (tape.sums["fills"] == 0)).any():
            limit = " or ".join(filter(None, [least_orders[idle][0], "no_trade_band" * bool(band)]))
            cure = "Lower that." if band else "Raise cash."
            notify(
                f"Every order in {format_list(names[idle].tolist(), 8)} was smaller than {limit}, "
                f"and not traded. {cure}"
            )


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
