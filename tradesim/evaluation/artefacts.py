"""Profits that the bars show and no trader could have had.

A check on prices says how much money each bar owed to its suspect; the verdict then sees whether an edge is left.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tradesim.engine.legs import Reason
from tradesim.evaluation import leaks
from tradesim.evaluation.episode import Episode
from tradesim.evaluation.track import Track
from tradesim.market.cross_section import hedged
from tradesim.market.reading.bars.doubts import suspected_splits
from tradesim.market.reading.report import listing
from tradesim.policies.actor import Function

LEANING = 0.25  # against the last move, from 0 for none to 1 for always
SIDE_BARS = 4  # for which trades may keep to one side of the spread
LONGEST_LULL = 100  # bars without volume; any more, and the vendor has just stopped giving it
ASKED_AGAIN, MOST_CHANGED = 1000, 0.1  # bars, and the share of them in which a filter may still be settling
FOLLOWS = 0.3  # the rank correlation at which targets count as made from a column


class Artefact(NamedTuple):
    name: str  # that `vouch` takes
    kind: str
    reason: str

    @property
    def in_brief(self) -> str:
        if self.kind == "memory":
            return "the policy may carry one symbol's future into the next"
        return _CHECKS[self.kind][1] if self.kind in _CHECKS else f"{self.name} probably looks ahead"


class Suspect(NamedTuple):
    artefact: Artefact
    money: Callable[[Track], np.ndarray]  # at each bar


def suspects(replays: Sequence[Track]) -> Iterator[Suspect]:
    """Of every seed's legs, all over one market."""
    vouched = replays[0].simulation.settings.vouch or ()
    for name, (check, _) in _CHECKS.items():
        if name not in vouched and (suspect := check(replays)):
            reason, money = suspect
            yield Suspect(Artefact(name, name, f"{reason} If the profit is real, use --vouch {name}."), money)


def leaking_features(replays: Sequence[Track]) -> list[Artefact]:
    """In the bars that were traded, or in all up to their end: a short test says little, and a long past dilutes it."""
    simulation = replays[0].simulation
    traded = _most_profitable(replays)
    known = {replay.symbol: range(simulation.ready[replay.symbol], replay.rows.stop) for replay in replays}
    predictions = leaks.observed_leaks(simulation, traded)
    return _looking_ahead(predictions if known == traded else leaks.observed_leaks(simulation, known) | predictions)


def leaking_targets(replays: Sequence[Track], explained: bool) -> list[Artefact]:
    """Nobody can see what a script was made from, so it answers for itself and for the features that it follows.
    One whose profit another artefact has `explained` will seem to predict, so only what is beyond any doubt counts."""
    pool, vouched, script = replays[0].simulation.pool, replays[0].simulation.settings.vouch or (), replays[0].script
    if script is None or script in vouched:
        return []
    views = leaks.futures(pool, _most_profitable(replays).values(), replays[0].simulation.settings.portfolio)
    future, targets = views[0], np.full(len(pool), np.nan)
    for replay in replays:
        targets[replay.rows.start : replay.rows.stop - 1] = replay.tape.decisions
    ranks, predictions = pd.Series(targets[future.rows]).rank(), {}
    for name in leaks.user_features(pool.frame.columns):
        links = (leaks.correlations(ranks, form.rank(), future.pieces)[0] for form in future.forms(pool.column(name)))
        if max(np.abs(link).max() for link in links) > FOLLOWS:
            predictions[name] = leaks.known_to(views, pool.column(name))
    predictions = {name: prediction for name, prediction in predictions.items() if prediction.too_good} or {
        script: leaks.known_to(views, targets)
    }
    sure = {name: each for name, each in predictions.items() if abs(each.correlation) >= leaks.BEYOND_ANY * explained}
    return _looking_ahead({name: each for name, each in sure.items() if each.too_good and name not in vouched})


def remembering(replays: Sequence[Episode]) -> list[Artefact]:
    """A function meets the symbols one after another. One that keeps what it met decides otherwise a second time."""
    first = replays[0]
    if len(replays) < 2 or not isinstance(first.actor, Function) or "memory" in (first.simulation.settings.vouch or ()):
        return []
    again = type(first)(first.simulation, first.symbol, first.rows[:ASKED_AGAIN]).run(first.actor).tape.decisions
    if np.mean(again != first.tape.decisions[: len(again)]) < MOST_CHANGED:
        return []
    reason = (
        "Asked about the same bars again, the policy decides otherwise. If it has a memory, what it kept of one symbol "
        "was the next one's future: backtest each symbol alone. If it is only random, use --vouch memory."
    )
    return [Artefact("memory", "memory", reason)]


def _most_profitable(replays: Sequence[Track]) -> dict[int, range]:
    """As many symbols as the leak check reads whole. A leak is where the money was made."""
    best = sorted(replays, key=lambda replay: -replay.tape.equity[-1])
    fitting = np.cumsum([len(replay.rows) for replay in best]).searchsorted(leaks.MOST_ROWS, "right")
    return {replay.symbol: replay.rows for replay in best[: max(int(fitting), 1)]}


def _looking_ahead(predictions: dict[str, leaks.Prediction]) -> list[Artefact]:
    return [
        Artefact(name, "look-ahead", f"{prediction.finding(name)} {leaks.advice(name)}")
        for name, prediction in predictions.items()
    ]


# Of an artefact, if there is any: what to say, and the money that a replay made by it in each bar.
Sign = tuple[str, Callable[[Track], np.ndarray]] | None


def _bounce(replays: Sequence[Track]) -> Sign:
    """In a portfolio, the move that all symbols share may hide it."""
    simulation = replays[0].simulation
    sign = _bounce_in(simulation.market.bars["close"], replays)
    if sign or not simulation.settings.portfolio:
        return sign
    return _bounce_in(hedged(simulation.pool, "close")[0], replays)


def _bounce_in(close: np.ndarray, replays: Sequence[Track]) -> Sign:
    """Prices that alternate between bid and ask undo their last move, and the cross product of two moves shows half
    the spread (Roll, 1984). It is a suspect only if the positions taken lean against the last move."""
    moves = {replay.symbol: _relative_moves(close[replay.rows.start : replay.rows.stop]) for replay in replays}
    products = {symbol: move[1:] * move[:-1] for symbol, move in moves.items()}
    symbol_replays: dict[int, list[Track]] = {symbol: [] for symbol in moves}
    for replay in replays:
        symbol_replays[replay.symbol].append(replay)
    # Many short symbols may show together what none does alone, and one may show what the others would hide.
    together = _t(np.concatenate(list(products.values()))) < -2 and _leans(replays, moves)
    alone = [symbol for symbol in moves if _t(products[symbol]) < -3 and _leans(symbol_replays[symbol], moves)]
    if not (together or alone):
        return None
    bouncing = set(moves if together else alone)

    def money(replay: Track) -> np.ndarray:
        """What the orders would have lost by waiting, but no more than the spread that they may not have paid."""
        orders, bars = replay.orders, replay.bars
        units = orders["units"] * replay.rules.multiplier * (replay.symbol in bouncing)
        quote = bars["open"][orders["step"]]
        unpaid = np.maximum(_half_spread(moves[replay.symbol], 3) * np.abs(units * quote) - orders["slippage"], 0)
        later = bars["close"][np.minimum(orders["step"] + 2 * SIDE_BARS, len(bars) - 1)]
        return _by_bar(replay, orders["step"], min(units * (later - quote), unpaid, key=np.sum))

    spread_bps = 2e4 * np.mean([_half_spread(moves[symbol], 0) for symbol in alone or moves])
    symbols = replays[0].simulation.pool.symbols
    where = f" of {listing([symbols[at] for at in alone], 4)}" if alone and len(symbols) > 1 else ""
    return (
        f"The profit may be the bounce between bid and ask: the closes{where} swing as under a spread of "
        f"{spread_bps:.3g} bp, and the orders buy at its bottom and sell at its top. "
        "Set spread_bps, or use mid prices.",
        money,
    )


def _leans(replays: Sequence[Track], moves: dict[int, np.ndarray]) -> bool:
    """Whether the decisions go against the last move, and the orders much so. Orders alone would not tell: they do
    after every stop, and whenever a true signal has just turned."""
    decided, ordered = map(
        np.concatenate, zip(*(replay.leanings(moves[replay.symbol]) for replay in replays), strict=True)
    )
    return _t(decided) < -3 and ordered.sum() < -LEANING * np.abs(ordered).sum()


def _half_spread(moves: np.ndarray, errors: float) -> float:
    """As a fraction of the price, and this many standard errors higher."""
    variances = [0.0]
    for bars in (1, SIDE_BARS):
        sums = np.convolve(moves, np.ones(bars), "valid")
        if len(products := sums[bars:] * sums[:-bars]):
            variances.append(errors * products.std() * np.sqrt(bars / len(products)) - products.mean())
    return float(np.sqrt(max(variances)))


def _opens(replays: Sequence[Track]) -> Sign:
    """A decision cannot know the next gap, so orders that keep getting a better price than the close that they were
    decided at are being shown an open from the past."""

    def improvements(replay: Track) -> np.ndarray:
        bars, steps, sides = replay.bars, replay.orders["step"], replay.orders["units"]
        if replay.rules.limit >= 0:  # such orders fill when the gap favours them, so all that were placed must count
            wishes = replay.tape.decisions - replay.per_bar("target")[:-1]
            steps, sides = np.flatnonzero(wishes) + 1, wishes[wishes != 0]
        return np.sign(sides * (bars["close"][steps - 1] - bars["open"][steps]))

    def money(replay: Track) -> np.ndarray:
        """What each order made by the close of its own bar."""
        units = (orders := replay.orders)["units"] * replay.rules.multiplier * (replay.symbol in favoured)
        bars = replay.bars[orders["step"]]
        return _by_bar(replay, orders["step"], units * (bars["close"] - bars["open"]))

    favoured = {replay.symbol for replay in replays if _t(signs := improvements(replay)) > 4 and signs.mean() > 0.3}
    if not favoured:
        return None
    return (
        "Orders keep filling at a better price than the close before, so the opens may not be prices that could be "
        "traded, as in Heikin-Ashi bars or a column that lags. Give the true opens, or only the closes with `columns`.",
        money,
    )


def _stale(replays: Sequence[Track]) -> Sign:
    """An order that fills at a price which has stopped changing, or at which nothing traded, may get an old quote."""

    def stale_orders(replay: Track) -> tuple[np.ndarray, np.ndarray]:
        """Those orders, and the bars with a new price."""
        orders, bars = replay.orders, replay.bars
        unchanged, steps = np.r_[False, np.diff(bars["close"]) == 0] | _lulls(replay), orders["step"]
        opens_there = unchanged[steps - 1] & (bars["open"][steps] == bars["close"][steps - 1])
        return orders[unchanged[steps] | opens_there], np.flatnonzero(~unchanged)

    def money(replay: Track) -> np.ndarray:
        """What those orders would have lost by waiting for the next new price."""
        (orders, fresh), bars = stale_orders(replay), replay.bars
        steps = np.r_[fresh, len(bars) - 1][fresh.searchsorted(orders["step"])]
        price = np.where(bars["open"][steps] != bars["close"][steps - 1], bars["open"][steps], bars["close"][steps])
        return _by_bar(
            replay, steps, orders["units"] * replay.rules.multiplier * (price - bars["open"][orders["step"]])
        )

    rows = np.unique(np.concatenate([replay.rows.start + stale_orders(replay)[0]["step"] for replay in replays]))
    if not len(rows):
        return None
    simulation = replays[0].simulation
    cure = "Drop those bars, or hold them at the last close with a volume of 0 for `halts`, and give true opens."
    cure = cure if simulation.settings.halts else "Leave `halts` on."
    return (
        f"The profit is made on stale bars: in {len(rows):,}, starting with {simulation.pool.describe_row(rows[0])}, "
        f"orders filled at a price that was unchanged or had no volume. {cure}",
        money,
    )


def _lulls(replay: Track) -> np.ndarray:
    """The bars without volume, between bars that have some."""
    traded = replay.simulation.pool.column("volume")[replay.rows.start : replay.rows.stop] > 0
    runs = traded.cumsum()
    return ~traded & (runs > 0) & (np.bincount(runs)[runs] <= LONGEST_LULL)


def _splits(replays: Sequence[Track]) -> Sign:
    pool = replays[0].simulation.pool
    suspected = np.array([split.row for split in suspected_splits(pool.frame)], int)

    def within(replay: Track) -> np.ndarray:
        return suspected[(suspected > replay.rows.start) & (suspected < replay.rows.stop)]

    def money(replay: Track) -> np.ndarray:
        steps, bars = within(replay) - replay.rows.start, replay.bars
        gaps = bars["open"][steps] - bars["close"][steps - 1]
        return _by_bar(replay, steps, replay.per_bar("held")[steps - 1] * replay.rules.multiplier * gaps)

    if not len(rows := np.unique(np.concatenate(list(map(within, replays))))):
        return None
    return (
        f"It rests on jumps that look like unadjusted splits, in {listing([*map(pool.describe_row, rows)], 4)}. "
        "Give an adjusted close for `adjust` to apply, or leave those dates out with `start` and `end`.",
        money,
    )


def _stops(replays: Sequence[Track]) -> Sign:
    """An exit inside a bar is paid its level, as if prices never jumped. Where they do not, it gains nothing on average
    over waiting for the close."""

    def money(replay: Track) -> np.ndarray:
        exits = replay.entries[(replay.entries["reason"] > Reason.RESIZE) & (replay.entries["units"] != 0)]
        units, bars = exits["units"] * replay.rules.multiplier, replay.bars[exits["step"]]
        quote = exits["price"] - exits["slippage"] / units
        inside = ~np.isclose(quote, bars["open"], rtol=1e-10, atol=0)
        return _by_bar(replay, exits["step"], units * (bars["close"] - quote) * inside)

    if not any((replay.entries["reason"] > Reason.RESIZE).any() for replay in replays):
        return None
    return (
        "The profit comes from stops that fill exactly at their level inside a bar, though prices may have jumped past "
        "it. Set slippage_bps or tick_size, or use finer bars.",
        money,
    )


def _rebates(replays: Sequence[Track]) -> Sign:
    """Exchanges pay only for orders that rest, and no more than they charge the other side."""

    def money(replay: Track) -> np.ndarray:
        return _by_bar(replay, replay.entries["step"], -np.minimum(replay.entries["fee"], 0))

    if not any(min(replay.rules.fee_rate, replay.rules.fee_rate + replay.rules.maker_rate) < 0 for replay in replays):
        return None
    return (
        "The profit is rebates that no exchange pays: to market orders, or above the taker's fee. Give the taker's as "
        "fee_bps, and the rebate as maker_fee_bps with limit_bps.",
        money,
    )


_CHECKS = {
    "bounce": (_bounce, "it may be the bounce between bid and ask"),
    "opens": (_opens, "its opens may not be prices that could be traded"),
    "stale": (_stale, "it was made on stale bars"),
    "splits": (_splits, "it rests on suspected splits"),
    "stops": (_stops, "it rests on stops filling exactly at their level"),
    "rebates": (_rebates, "it rests on rebates"),
}


def _by_bar(replay: Track, steps: np.ndarray, money: np.ndarray) -> np.ndarray:
    return np.bincount(steps, money, len(replay.rows))


def _relative_moves(close: np.ndarray) -> np.ndarray:
    """Into each bar. Over the mean of both prices, so that a move and its undoing cancel."""
    level = (np.abs(close[1:]) + np.abs(close[:-1])) / 2
    return np.r_[0.0, np.divide(np.diff(close), level, out=np.zeros(len(level)), where=level > 0)]


def _t(values: np.ndarray) -> float:
    """The sum, in standard errors of a sum of values that could as well have the other sign."""
    return float(values.sum() / (np.linalg.norm(values) or 1))
