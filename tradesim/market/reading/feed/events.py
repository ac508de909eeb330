"""Finds the splits, dividends, price corrections and funding payments in a live feed's new bars.

Each depends on earlier bars, which may have come in another file or before a restart. So the vendor's raw columns are
stored with the bars, and are interpreted here together with the bars already accepted.
"""

import time
from collections.abc import Mapping

import numpy as np
import pandas as pd

from tradesim.market.adjustment import CORRECTION
from tradesim.market.periods import DAY_NS, stamp
from tradesim.market.reading.bars.adjusting import MIN_RESTART, add_feed_events, read_factors
from tradesim.market.reading.bars.dividends import refuse_dividends
from tradesim.market.reading.bars.events import column_for, read_amounts
from tradesim.market.reading.bars.rates import FUNDING, pay_funding_once
from tradesim.market.reading.feed.faults import FeedFaults
from tradesim.market.reading.feed.frames import FeedReport, to_frame
from tradesim.market.reading.feed.history import RECENT_BARS, WRITTEN_COLUMNS, BarArrays, BarHistory
from tradesim.market.reading.report import ReadReport
from tradesim.market.reading.schema import AMBIGUOUS_DIVIDEND, MISSTATED_DIVIDEND, nanoseconds
from tradesim.market.settings import DIVIDEND, PRICES, SPLIT, UNADJUSTED_CLOSE, ReadSettings

LIVE_NS = 7 * DAY_NS  # a bar that closed this recently has its prices as traded, whatever a vendor does to older ones
_NO_EVENT = {DIVIDEND: 0.0, SPLIT: 1.0, CORRECTION: 1.0}


def written_events(bars: pd.DataFrame, settings: ReadSettings, report: ReadReport) -> dict[str, np.ndarray]:
    """Return the vendor's raw split, dividend, adjustment and funding columns in a chunk of a feed, by name.

    Raise an InputError if a value is impossible. Placeholder columns of no dividends and no splits are added, so that
    the simulator is compiled to handle those before the first one arrives.
    """
    written = _written_adjustments(bars, report) if settings.adjust else {}
    hours_name = column_for(bars, "funding_hours")
    if FUNDING in bars and (settings.funding_hours or hours_name):
        written[FUNDING] = bars[FUNDING].fillna(0).to_numpy()
        if hours_name:
            written["funding_interval_hours"] = bars[hours_name].to_numpy()
    columns = {WRITTEN_COLUMNS[name]: values for name, values in written.items()}
    if "dividend" in written:
        columns[DIVIDEND] = np.zeros(len(bars))
    if SPLIT not in bars and written.keys() & {"split", "adj_factor", "pre_close"}:
        columns[SPLIT] = np.ones(len(bars))
    return columns


def _written_adjustments(bars: pd.DataFrame, report: ReadReport) -> dict[str, np.ndarray]:
    """Return the vendor's raw columns for adjusting prices, under standard keys such as "adj_close" and "split"."""
    written = {}
    if "adj_close" in bars:
        written["adj_close"] = bars["adj_close"].to_numpy()
    elif name := column_for(bars, "adj_factor"):
        written["adj_factor"] = read_factors(bars, name, report).to_numpy()
    elif name := column_for(bars, "pre_close"):
        written["pre_close"] = bars[name].to_numpy()
    if SPLIT not in bars and (name := column_for(bars, "split")):
        written["split"] = read_amounts(bars, name, report)
    if DIVIDEND not in bars and (name := column_for(bars, "dividend")):
        written["dividend"] = read_amounts(bars, name, report)
        written["capital_gains"] = read_amounts(bars, column_for(bars, "capital_gain"), report)
    return written


class FeedEvents:
    """Works out the splits, dividends and funding payments of a live feed's new bars, just as a backtest would."""

    def __init__(self, history: BarHistory, bar_ns: int, settings: ReadSettings, faults: FeedFaults) -> None:
        self.history = history
        self.bar_ns = bar_ns
        self.settings = settings
        self.faults = faults
        self._written = {name: history.columns.index(stored) for name, stored in WRITTEN_COLUMNS.items()}

    def learn_from_repeats(self, known: BarArrays, arrived: BarArrays) -> None:
        """Fill in missing vendor columns, such as raw dividends, in the `known` bars from their repeats in `arrived`.

        Stored bars lack those columns if they came from a historical file, or were saved by an older version of
        tradesim.
        """
        if not len(known.times) or arrived.times.min() > known.times[-1]:
            return
        _, known_rows, arrived_rows = np.intersect1d(known.times, arrived.times, return_indices=True)
        for column in self._written.values():
            is_blank = np.isnan(known.values[known_rows, column])
            known.values[known_rows[is_blank], column] = arrived.values[arrived_rows[is_blank], column]

    def add_to(self, new_bars: Mapping[str, BarArrays], known_bars: Mapping[str, BarArrays]) -> None:
        """Write splits, dividends and funding into each symbol's new bars. Raise if a backtest would reject one."""
        with_events = {}
        for symbol, new in new_bars.items():
            known = known_bars[symbol]
            if np.isnan(new.values[:, list(self._written.values())]).all():
                continue
            latest = known.select(slice(-1, None)).followed_by(new)
            self._carry_factor_forward(symbol, latest, has_known_bar=len(known.times) > 0)
            self._carry_adjusted_close_forward(latest.values)
            new.values[:] = latest.values[-len(new.times) :]
            if self._may_have_events(latest.values):
                with_events[symbol] = known.select(slice(-RECENT_BARS, None)).followed_by(new)
        if not with_events:
            return

        # The symbols are judged together, since one whose own gaps do not decide follows the others.
        is_traded = [arrays.times < new_bars[symbol].times[0] for symbol, arrays in with_events.items()]
        events = self._find_events(with_events, np.concatenate(is_traded))
        for symbol, bars in events.groupby("symbol", observed=True):
            self._write_events(bars, new_bars[str(symbol)].values)

    def _carry_factor_forward(self, symbol: str, bars: BarArrays, has_known_bar: bool) -> None:
        """Forward-fill the vendor's `adj_factor` column of one symbol's bars, in place.

        With `has_known_bar`, the first bar is one that was received earlier. Warn if it lacks a factor and the next bar
        has one, since a split or dividend between the two would be missed.
        """
        factors = bars.values[:, self._written["adj_factor"]]
        is_given = ~np.isnan(factors)
        if has_known_bar and not is_given[0] and is_given[1]:
            self.faults.notify(
                f"The adj_factor of {symbol} before {stamp(bars.times[1])} is not known, so a split or a dividend in "
                "that bar is not seen. Begin a feed with the last bar that was traded."
            )
        last_given_rows = np.maximum.accumulate(np.arange(len(factors)) * is_given)
        factors[:] = factors[last_given_rows]

    def _carry_adjusted_close_forward(self, values: np.ndarray) -> None:
        """Mark bars that follow adjusted ones as adjusted too, by copying their close into a blank unadjusted close.

        The adjusted and unadjusted closes are equal after a vendor's latest dividend. If those bars were treated as
        unadjusted, that dividend would be counted twice.
        """
        close = self._column(values, "close")
        real_close = self._column(values, UNADJUSTED_CLOSE)
        follows_adjusted = np.logical_or.accumulate(~np.isnan(real_close))
        is_unmarked = follows_adjusted & np.isnan(real_close) & ~np.isnan(values[:, self._written["adj_close"]])
        real_close[is_unmarked] = close[is_unmarked]
        if is_unmarked[-1] and close[-1] == 0 and real_close[-2] > 0:  # a total loss takes the previous bar's factor
            for name in PRICES:
                self._column(values, name)[-1] *= close[-2] / real_close[-2]

    def _may_have_events(self, values: np.ndarray) -> bool:
        """Return whether any bar after the first may have a split, dividend, price correction or funding payment.

        This quick test lets most bars skip the full search.
        """
        written = {name: values[1:, column] for name, column in self._written.items()}
        close = self._column(values, "close")
        with np.errstate(all="ignore"):
            log_vendor_factors = np.nan_to_num(np.log(close / self._column(values, UNADJUSTED_CLOSE)))
        signs = [
            written["dividend"] + written["capital_gains"] > 0,
            (written["split"] > 0) & (written["split"] != 1),
            np.abs(np.diff(values[:, self._written["adj_factor"]])) > 0,
            np.abs(written["pre_close"] - close[:-1]) > 0,
            np.abs(written[FUNDING]) > 0,
            np.diff(log_vendor_factors) < -MIN_RESTART,
        ]
        return bool(np.any(signs))

    def _find_events(self, by_symbol: Mapping[str, BarArrays], is_traded: np.ndarray) -> pd.DataFrame:
        """Return the new bars with columns for their splits, dividends and funding, and report any warnings.

        `is_traded` marks the earlier bars in `by_symbol`, which are there only for comparison and are not returned.
        """
        bars = to_frame(self.history, by_symbol)
        written = {name: bars[stored] for name, stored in WRITTEN_COLUMNS.items() if stored in bars}
        if FUNDING in written and FUNDING in bars:
            written[FUNDING] = written[FUNDING].fillna(bars[FUNDING])
        # The events of traded bars are found again with the new ones, for which they are evidence.
        found_again = [CORRECTION]
        if "dividend" in written:
            found_again.append(DIVIDEND)
        if "split" in written:
            found_again.append(SPLIT)
        bars = bars.drop(columns=[*WRITTEN_COLUMNS.values(), *found_again], errors="ignore").assign(**written)

        report = FeedReport(bars, set[str](self.settings.trust or ()), is_traded)
        bars = pay_funding_once(bars, self.settings, report)
        bars = add_feed_events(bars, self.settings, report)
        if AMBIGUOUS_DIVIDEND in bars:
            is_live = np.abs(nanoseconds(bars) - time.time_ns()) < LIVE_NS + self.bar_ns
            is_ambiguous = bars[AMBIGUOUS_DIVIDEND].to_numpy() & ~is_live
            refuse_dividends(bars, "the dividend", bars[MISSTATED_DIVIDEND].to_numpy(), is_ambiguous, report)
        for notice in report.notices():
            self.faults.notify(notice)
        return bars[~is_traded]

    def _write_events(self, bars: pd.DataFrame, values: np.ndarray) -> None:
        """Copy the splits, dividends, price corrections and funding from one symbol's DataFrame `bars` into `values`.

        `values` is the (bars, fields) array in which the same bars are stored.
        """
        if FUNDING in bars:
            self._column(values, FUNDING)[:] = bars[FUNDING].to_numpy()
        for name, no_event in _NO_EVENT.items():
            if name in bars:
                events = bars[name].to_numpy()
                has_event = events != no_event
                self._column(values, name)[has_event] = events[has_event]

    def _column(self, values: np.ndarray, name: str) -> np.ndarray:
        """Return a view of one field, such as "close", of a (bars, fields) array of stored bar values."""
        return values[:, self.history.columns.index(name)]
