"""Checks for changes of price that are not what they seem: interest, missing delisting returns, gaps and bad ticks."""

import numpy as np

from tradesim.engine.types import Group
from tradesim.market.calendar import delisting_rows
from tradesim.market.periods import YEAR_NS
from tradesim.market.rolling import futures_contracts
from tradesim.validation.artefacts.common import (
    DECISIVE_SHARE,
    Artefact,
    blame,
    moves_into,
    relative_change,
    symbol_names,
    takes_the_edge,
    without_price_errors,
)
from tradesim.validation.evidence import Backtests

# A symbol behaves like cash if its yearly volatility is under this, and its Sharpe ratio with no rate taken off is over
# this. The volatility of bills is about 0.003, and that of two-year bonds about 0.015.
CASH_VOLATILITY = 0.03
CASH_SHARPE = 0.8
DELISTING_RETURNS = {"been worthless": -1.0, "been taken over at a premium of 50%": 0.5}
MAX_FEED_LAG = 3  # bars that a symbol may lack at the end of the file, without having been delisted
TICK_WINDOW = 41  # the bars around each one, over which the typical move is measured
LARGE_GAP = 4.0  # in mean absolute gaps
MIN_SHARE_IN_GAPS = 0.4  # of the gross gain from timing
BAD_CLOSE_MOVES = 3.0  # in mean absolute moves, both there and back. One bar in 7,000 of a Gaussian walk passes this.
BAD_WICK_RANGES = 1.5  # in mean ranges of a bar, beyond its open and close


def interest(backtests: Backtests) -> Artefact | None:
    """Return a finding that a backtest's profit is only interest on cash-like symbols, or None if it is more than that.

    Treasury bill funds are an example. All the profit in such symbols counts as interest, even if the policy trades in
    and out of them.
    """
    market = backtests.simulation.market
    like_cash = [symbol for symbol, rows in backtests.symbol_rows.items() if _is_like_cash(backtests, rows)]
    if not like_cash:
        return None

    in_gaps = np.zeros(len(market.bars))
    in_bodies = np.zeros(len(market.bars))
    for symbol in like_cash:
        rows = backtests.symbol_rows[symbol]
        bars = market.bars[rows]
        in_gaps[rows][1:] = bars["open"][1:] - bars["close"][:-1]
        in_bodies[rows][1:] = (bars["close"] - bars["open"])[1:]
        if market.rules["groups"][symbol] & Group.EXTRAS and market.rules["funded"][symbol]:
            in_gaps[rows][1:] -= market.extras["interest"][rows][1:] * bars["close"][:-1]  # It is left out already.

    if not takes_the_edge(backtests, without_price_errors(backtests, in_gaps, in_bodies)):
        return None
    return blame(
        "interest",
        "that is interest",
        f"The profit is interest: {symbol_names(backtests, like_cash)} rose steadily and with almost no risk, as cash "
        "does. Set risk_free to the rate that cash earned, or leave such symbols out.",
    )


def _is_like_cash(backtests: Backtests, rows: slice) -> bool:
    times = backtests.simulation.panel.times[rows]
    years = (int(times[-1]) - int(times[0])) / YEAR_NS
    moves = moves_into(backtests.simulation.panel.column("close")[rows])[1:]
    volatility = moves.std() * np.sqrt(len(moves) / years)
    return bool(volatility < CASH_VOLATILITY and moves.sum() / years > CASH_SHARPE * volatility)


def delistings(backtests: Backtests) -> Artefact | None:
    """Return a finding that a backtest's profit is spurious if it needs delisted symbols valued at their last close.

    The data lacks their final return, which may have been a total loss. Return None if the profit survives that.
    """
    panel = backtests.simulation.panel
    cutoff = backtests.total.times[max(backtests.bars - MAX_FEED_LAG, 0)]
    settled = set(delisting_rows(panel).tolist())  # These bars already hold what the owners got.
    expiring = futures_contracts(panel.symbols)  # They are settled at their last price.
    symbols = [symbol for symbol in backtests.symbol_rows if panel.symbols[symbol] not in expiring]
    last_rows = {symbol: panel.bounds[symbol + 1] - 1 for symbol in symbols}
    ended = {
        symbol: row for symbol, row in last_rows.items() if panel.aligned_times[row] < cutoff and row not in settled
    }
    if not ended:
        return None

    rows = list(ended.values())
    for outcome, missing_return in DELISTING_RETURNS.items():
        errors = np.zeros(len(panel))
        errors[rows] = -missing_return * panel.column("close")[rows]
        if takes_the_edge(backtests, without_price_errors(backtests, errors)):
            return blame(
                "delistings",
                "it rests on leaving delisted symbols at their last price",
                f"The bars of {symbol_names(backtests, list(ended))} end early, and what was held is valued at the "
                f"last close. Had each delisted symbol {outcome}, the profit would not be significant. "
                "Give what its holders got in a delisting_return column, in its last row, with 0 for no change.",
            )
    return None


def gaps(backtests: Backtests) -> Artefact | None:
    """Return a finding that a backtest's profit is spurious if it comes from rare, large close-to-open gaps.

    Such gaps may be splits, dividends or futures rolls that the prices were not adjusted for. Return None if the profit
    does not depend on them.
    """
    panel = backtests.simulation.panel
    errors = np.zeros(len(panel))
    for rows in backtests.symbol_rows.values():
        bars = backtests.simulation.market.bars[rows]
        sizes = np.abs(relative_change(bars["close"][:-1], bars["open"][1:]))
        is_large = sizes > LARGE_GAP * _local_mean(sizes)
        errors[rows][1:] = (bars["open"][1:] - bars["close"][:-1]) * is_large
    errors[delisting_rows(panel)] = 0
    if not errors.any():
        return None

    # Part of any true signal lies in these gaps, so they are blamed only for a large share of the gain.
    rest = without_price_errors(backtests, errors)
    if not takes_the_edge(backtests, rest) or backtests.share_lost(rest) < MIN_SHARE_IN_GAPS:
        return None
    large = np.flatnonzero(errors)
    return blame(
        "splits",
        "it rests on gaps that may be splits, dividends or rolls",
        f"The profit rests on rare, large gaps, in {len(large):,} bars, starting with {panel.describe_row(large[0])}. "
        "They may be splits, dividends or rolls that the bars do not mark. "
        "Give an adjusted close for `adjust` to apply, or a dividend, split or contract column.",
    )


def bad_ticks(backtests: Backtests) -> Artefact | None:
    """Return a finding that a backtest's profit is spurious if it vanishes once isolated outlying prices are repaired.

    Return None otherwise.
    """
    simulation = backtests.simulation
    bars = simulation.market.bars.copy()
    has_bad_tick = np.zeros(len(bars), bool)
    for rows in backtests.symbol_rows.values():
        has_bad_tick[rows] = _remove_bad_ticks(bars[rows])
    if not has_bad_tick.any():
        return None

    rest = backtests.replayed_in(simulation.with_bars(bars))
    if not takes_the_edge(backtests, rest) and backtests.share_lost(rest) < DECISIVE_SHARE:
        return None
    first = simulation.panel.describe_row(int(has_bad_tick.argmax()))
    return blame(
        "ticks",
        "it rests on bad ticks",
        f"The profit rests on bad ticks: {np.count_nonzero(has_bad_tick):,} bars, starting with {first}, hold one "
        "price far from those around it. Check them against another source, and correct or drop them.",
    )


def _remove_bad_ticks(bars: np.ndarray) -> np.ndarray:
    """Replace the outlying prices in one symbol's bars, in place, and return which bars changed."""
    open_, high, low, close = (bars[name].copy() for name in ("open", "high", "low", "close"))
    close_before = np.r_[close[0], close[:-1]]
    close_after = np.r_[close[1:], close[-1]]
    limit = BAD_CLOSE_MOVES * _local_mean(np.abs(close - close_before))
    longest_wick = BAD_WICK_RANGES * _local_mean(np.maximum(high, close_before) - np.minimum(low, close_before))

    bad_close = _sticks_out(close, close_before, close_after, limit)
    clean_close = np.where(bad_close, (close_before + close_after) / 2, close)
    clean_before = np.r_[clean_close[0], clean_close[:-1]]

    # An open may be a copy of either close beside it, and then shares its repair.
    clean_open = np.where(open_ == close, clean_close, np.where(open_ == close_before, clean_before, open_))
    clean_open = np.where(_sticks_out(clean_open, clean_before, clean_close, limit), clean_before, clean_open)
    bad_body = bad_close | (clean_open != open_)

    top = np.maximum(clean_open, clean_close)
    bottom = np.minimum(clean_open, clean_close)
    bad_high = bad_body | (high - top > longest_wick)
    bad_low = bad_body | (bottom - low > longest_wick)

    bars["open"] = clean_open
    bars["close"] = clean_close
    bars["high"][bad_high] = top[bad_high]
    bars["low"][bad_low] = bottom[bad_low]
    return bad_high | bad_low


def _sticks_out(price: np.ndarray, before: np.ndarray, after: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """Return whether each price is above both of its neighbours, or below both, by more than the limit."""
    return (price - np.maximum(before, after) > limit) | (np.minimum(before, after) - price > limit)


def _local_mean(values: np.ndarray) -> np.ndarray:
    """Return a centred moving average. Each window is summed afresh, as prices may span many orders of magnitude."""
    half = TICK_WINDOW // 2
    if len(values) > half:  # This is what `np.pad` does, in a fifth of the time.
        padded = np.concatenate([values[half:0:-1], values, values[-2 : -half - 2 : -1]])
    else:
        padded = np.pad(values, half, "reflect")
    return np.convolve(padded, np.full(TICK_WINDOW, 1 / TICK_WINDOW), "valid")
