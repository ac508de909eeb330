"""Screens one symbol's arriving bars for wrong times and prices, one bar at a time.

A traded bar cannot be taken back, and one wrong time would make every later bar look late. So a suspicious bar is held
until the next bar confirms it. Bars are compared only with accepted ones, so how they are batched changes nothing.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from enum import Enum
from typing import NamedTuple

import numpy as np

from tradesim.errors import InputError
from tradesim.market.periods import DAY_NS, SECOND_NS, stamp
from tradesim.market.reading.feed.faults import FeedFaults, SkipReason
from tradesim.market.reading.feed.history import BarArrays, ColumnIndex

RECENT_BARS = 250  # that give the usual bar length and the mean true range
MIN_GAP_BARS = 5  # a suspicious gap in time is longer than this many bars,
MIN_GAP_FACTOR = 2  # and this many times the longest recent gap
RECENT_GAPS_NS = 35 * DAY_NS
MIN_JUMP = 0.05  # a move of up to this fraction of the last close is never suspicious
CERTAIN_JUMP = 1 / 3  # a move of more than this fraction always is
MAX_CORRECTED_BARS = 2  # a feed may correct this many bars in a row. More are taken for another history
SAME_PRICE_TOLERANCE = 1e-9  # as a fraction of the price
CLOCK_TOLERANCE_NS = SECOND_NS
_REPEATED = "already taken"


class ScreeningRules(NamedTuple):
    """The settings that decide which arriving bars are suspicious."""

    follow: bool  # whether bars are taken as they come. A replay trades every price, as a backtest does
    jump_ranges: float  # a move of this many mean true ranges is suspicious; 0 turns the test off
    positive_prices: bool  # whether a bar must be above 0 to be traded, as when positions are sized by equity


class Suspicion(Enum):
    """A reason to hold a bar back. The value completes the sentence "The bar ..."."""

    JUMP = "jumps in price"
    GAP = "follows a long gap"
    FORMING = "is still forming"
    FIRST = "is the first"


class _HeldBar(NamedTuple):
    """A symbol's latest bar, which looks suspicious and is kept from trading until the next bar confirms it."""

    bar: BarArrays  # of one row
    suspicion: Suspicion
    was_forming: bool  # whether it arrived before its close

    @property
    def time_ns(self) -> int:
        """Return the time of the bar's open, in nanoseconds since 1970 UTC."""
        return int(self.bar.times[0])


class _AcceptedBars:
    """The bars of one symbol that have passed screening: the earlier ones, and then those so far of a new batch."""

    def __init__(self, known: BarArrays, batch: BarArrays, columns: ColumnIndex) -> None:
        self.known = known
        self.batch = batch
        self.columns = columns
        self.rows: list[int] = []  # of the batch
        self.last_time: int | None = None
        self.last_close = np.nan
        self.last_factor = np.nan  # the adjustment factor, if the feed gives one
        self.last_is_delisted = False
        self._batch_closes: dict[int, float] = {}  # by time
        if len(known.times):
            self._set_last(known, -1)

    def accept(self, row: int) -> None:
        """Make this row of the batch the symbol's latest accepted bar."""
        self.rows.append(row)
        self._set_last(self.batch, row)
        self._batch_closes[int(self.batch.times[row])] = self.last_close

    def _set_last(self, bars: BarArrays, row: int) -> None:
        """Record this row's time, close, adjustment factor and delisting flag as those of the latest accepted bar."""
        self.last_time = int(bars.times[row])
        self.last_close = bars.values[row, self.columns.close]
        self.last_factor = bars.values[row, self.columns.adj_factor]
        self.last_is_delisted = bars.values[row, self.columns.delisted] == 1

    def reference_close(self, bar: np.ndarray) -> float:
        """Return the last accepted close, adjusted for any split or ex-rights price in `bar`.

        Vendors may invert a split's ratio or have applied it already, so the candidate nearest to `bar`'s close is
        chosen.
        """
        readings = [self.last_close]
        for ratio in (bar[self.columns.split], bar[self.columns.adj_factor] / self.last_factor):
            if ratio > 0:
                readings += [self.last_close / ratio, self.last_close * ratio]
        if bar[self.columns.pre_close] > 0:
            readings.append(bar[self.columns.pre_close])
        return min(readings, key=lambda price: abs(price - bar[self.columns.close]))

    def close_at(self, time_ns: int) -> float | None:
        """Return the close of the accepted bar at this time, or None if there is no such bar."""
        row = self.known.times.searchsorted(time_ns)
        if row < len(self.known.times) and self.known.times[row] == time_ns:
            return self.known.values[row, self.columns.close]
        return self._batch_closes.get(time_ns)

    def longest_gap_since(self, start_ns: int) -> int:
        """Return the longest time between consecutive accepted bars from `start_ns` on, in nanoseconds."""
        known_times = self.known.times[self.known.times.searchsorted(start_ns) :]
        first = bisect_left(self.rows, start_ns, key=self.batch.times.__getitem__)
        batch_times = self.batch.times[self.rows[first:]]
        return int(np.diff(np.concatenate([known_times, batch_times])).max(initial=0))

    def mean_true_range(self) -> float:
        """Return the mean true range of the latest accepted bars, in units of price."""
        values = np.concatenate([self.known.values[-RECENT_BARS:], self.batch.values[self.rows[-RECENT_BARS:]]])
        values = values[-RECENT_BARS:]
        close = values[:, self.columns.close]
        previous_close = np.append(close[0], close[:-1])
        true_high = np.maximum(values[:, self.columns.high], previous_close)
        true_low = np.minimum(values[:, self.columns.low], previous_close)
        return float((true_high - true_low).mean())


class SymbolScreen:
    """Screens one symbol's live bars: each is accepted for trading, held until the next bar confirms it, or skipped."""

    def __init__(
        self, symbol: str, bar_ns: int, rules: ScreeningRules, columns: ColumnIndex, faults: FeedFaults
    ) -> None:
        self.symbol = symbol
        self.bar_ns = bar_ns
        self.rules = rules
        self.columns = columns
        self.faults = faults
        self._held: _HeldBar | None = None
        self._continues_history = False  # whether the arriving bars are known to follow on from the stored ones
        self._corrected_times: set[int] = set()  # of the latest run of bars that came again with other prices
        self._skipped_times: dict[tuple[SkipReason, str], list[int]] = defaultdict(list)  # by reason and description

    def screen(self, known: BarArrays, batch: BarArrays) -> BarArrays:
        """Return the bars of a new `batch` that are safe to trade, given the symbol's `known` earlier bars.

        A suspicious last bar is held back, and a later call returns it if the next bar confirms it.
        """
        batch = self._drop_nonpositive(batch)
        self._update_bar_length(known, batch)
        now_ns = time.time_ns()
        # A bar that is over a day ahead is not on this clock: it is synthetic, or mistyped.
        future_ns = now_ns + DAY_NS
        is_forming = (batch.times + self.bar_ns > now_ns + CLOCK_TOLERANCE_NS) & (batch.times < future_ns)

        held_before = self._held
        if held_before is not None:
            batch = held_before.bar.followed_by(batch)
            is_forming = np.append(held_before.was_forming, is_forming)
            self._held = None
        accepted = _AcceptedBars(known, batch, self.columns)
        self._accept_rows(accepted, is_forming.tolist(), future_ns)

        self._report_skipped()
        self._report_held(held_before)
        return batch.select(accepted.rows)

    def _drop_nonpositive(self, batch: BarArrays) -> BarArrays:
        """Return the batch without its bars whose low is 0 or less, if the settings need positive prices to size
        orders.

        A bar that marks a delisting at a close of 0 is kept.
        """
        if not self.rules.positive_prices:
            return batch
        is_tradable = (batch.values[:, self.columns.low] > 0) | self.columns.total_losses(batch.values)
        for time_ns in batch.times[~is_tradable].tolist():
            self._skip(time_ns, "malformed", "whose price is not above 0, as sizing by equity needs")
        return batch.select(is_tradable)

    def _update_bar_length(self, known: BarArrays, batch: BarArrays) -> None:
        """Set the expected bar length to the median time between recent bars, if there are enough of them.

        It starts as the length that the policy was trained on, which may differ from the feed's.
        """
        recent_times = np.union1d(known.times[-RECENT_BARS:], batch.times[-RECENT_BARS:])
        if len(recent_times) > MIN_GAP_BARS:
            self.bar_ns = int(np.median(np.diff(recent_times)))

    def _accept_rows(self, accepted: _AcceptedBars, is_forming: list[bool], future_ns: int) -> None:
        """Accept, hold back or skip each new bar in order of arrival, and record those that pass in `accepted`.

        `is_forming` says which bars have not closed yet. A bar that leaps to a time past `future_ns` is skipped as
        misdated.
        """
        batch = accepted.batch
        times = batch.times.tolist()
        for row, time_ns in enumerate(times):
            bar = batch.values[row]
            close = bar[self.columns.close]
            follows_gap = False
            if accepted.last_time is not None:
                if time_ns <= accepted.last_time:
                    self._skip_old_bar(accepted, time_ns, close)
                    continue
                follows_gap = self._is_long_gap(accepted, accepted.last_time, time_ns)
                if follows_gap and accepted.last_time < future_ns < time_ns:
                    self._skip(time_ns, "malformed", "dated in the future")
                    continue
                # No later bar will confirm a listing's last. A mark that stands in every row of a symbol says nothing.
                if bar[self.columns.delisted] == 1 and (not accepted.last_is_delisted or close == 0):
                    accepted.accept(row)
                    continue

            jump_price = self._jump_price(accepted, bar)
            suspicion = self._suspicion(accepted, jump_price is not None, follows_gap, is_forming[row])
            if suspicion is not None:
                if row + 1 == len(times):
                    self._held = _HeldBar(batch.select(slice(row, None)), suspicion, is_forming[row])
                    continue
                if not self._is_confirmed(accepted, row, jump_price):
                    if time_ns not in times[row + 1 :]:  # a later copy of the bar is judged in its place
                        self._skip(time_ns, "malformed", f"that {suspicion.value}, and that the next did not confirm")
                    continue

            self._check_continues_history(accepted, bar)
            if jump_price is not None:
                move = f"from {accepted.last_close:g} to {jump_price:g}"
                self.faults.notify(f"{self.symbol} jumped {move} at {stamp(time_ns)}, and stayed.")
            accepted.accept(row)

    def _suspicion(self, accepted: _AcceptedBars, jumps: bool, follows_gap: bool, is_forming: bool) -> Suspicion | None:
        """Return why a bar should be held back until the next one arrives, or None if it need not be.

        In order of priority: its price jumps, it follows a long gap, it has not closed yet, or it is a live feed's
        first.
        """
        if jumps:
            return Suspicion.JUMP
        if follows_gap:
            return Suspicion.GAP
        if is_forming:
            return Suspicion.FORMING
        if self.rules.follow and accepted.last_time is None:
            return Suspicion.FIRST
        return None

    def _is_confirmed(self, accepted: _AcceptedBars, row: int, jump_price: float | None) -> bool:
        """Return whether the suspicious bar at `row` of the batch is confirmed by the bar that arrived next.

        The next bar must have a later time. If the suspicious bar jumped to `jump_price`, the next must also close
        nearer to that price than to the last accepted close.
        """
        batch = accepted.batch
        if batch.times[row + 1] <= batch.times[row]:
            return False
        next_close = batch.values[row + 1, self.columns.close]
        return jump_price is None or abs(next_close - jump_price) < abs(next_close - accepted.last_close)

    def _is_long_gap(self, accepted: _AcceptedBars, start_ns: int, end_ns: int) -> bool:
        """Return whether the time between two bars is several bars long, and far longer than any recent gap."""
        gap_ns = end_ns - start_ns
        if gap_ns <= MIN_GAP_BARS * self.bar_ns:
            return False
        return gap_ns > MIN_GAP_FACTOR * accepted.longest_gap_since(start_ns - RECENT_GAPS_NS)

    def _jump_price(self, accepted: _AcceptedBars, bar: np.ndarray) -> float | None:
        """Return the bar's high or low if it is suspiciously far from the last accepted close, or else None."""
        if not self.rules.follow or not self.rules.jump_ranges or accepted.last_time is None:
            return None
        last_close = accepted.reference_close(bar)
        extremes = (bar[self.columns.high], bar[self.columns.low])
        furthest = float(max(extremes, key=lambda price: abs(price - last_close)))
        move = abs(furthest - last_close)
        if move <= MIN_JUMP * abs(last_close):
            return None
        limit = min(self.rules.jump_ranges * accepted.mean_true_range(), CERTAIN_JUMP * abs(last_close))
        return furthest if move > limit else None

    def _skip_old_bar(self, accepted: _AcceptedBars, time_ns: int, close: float) -> None:
        """Skip a bar that is no later than the last accepted one, counting it as late or repeated.

        Raise an InputError if its close shows that the feed is a different price series from the one already traded.
        """
        accepted_close = accepted.close_at(time_ns)
        if accepted_close is None:
            self._skip(time_ns, "late", "that came late, after a later one")
        elif abs(close - accepted_close) <= SAME_PRICE_TOLERANCE * abs(accepted_close):
            self._skip(time_ns, "repeated", _REPEATED)
            self._continues_history = True
            self._corrected_times.clear()
        else:
            self._skip(time_ns, "repeated", "already taken with other prices")
            self._corrected_times.add(time_ns)
            may_be_correction = self.rules.follow and len(self._corrected_times) <= MAX_CORRECTED_BARS
            if time_ns == accepted.last_time and not may_be_correction:
                raise self._changed_history_error(
                    f"closed at {accepted_close:g} at {stamp(time_ns)}, and here at {close:g}"
                )

    def _check_continues_history(self, accepted: _AcceptedBars, bar: np.ndarray) -> None:
        """Raise an InputError if the feed seems to be a different price series from the bars that were traded before.

        The signs are a first new bar that is far from the last stored close, or several old bars that came again with
        other prices. Once the feed is known to match, nothing is checked.
        """
        if not self._continues_history:
            if len(self._corrected_times) > MAX_CORRECTED_BARS:
                raise self._changed_history_error(f"closed at other prices up to {stamp(max(self._corrected_times))}")
            last_close = accepted.last_close
            close = bar[self.columns.close]
            reference = accepted.reference_close(bar)
            if accepted.last_time is not None and abs(close - reference) > CERTAIN_JUMP * abs(reference):
                last_time = stamp(accepted.last_time)
                raise self._changed_history_error(
                    f"last closed at {last_close:g} at {last_time}, and goes on at {close:g}"
                )
        self._continues_history = True
        self._corrected_times.clear()

    def _changed_history_error(self, evidence: str) -> InputError:
        """Return the error for a feed that contradicts the bars already traded, as re-adjusted prices would."""
        return InputError(
            f"These are not the bars that the registry has traded: {self.symbol} {evidence}. Give the same bars, up to "
            "the last one traded, with new ones after them. Another instrument, or a history adjusted anew for a split "
            "or a dividend, needs a new --registry. --no-adjust keeps the prices as they were traded."
        )

    def _skip(self, time_ns: int, reason: SkipReason, description: str) -> None:
        """Record a skipped bar, so that all of a batch's bars with this description are reported in one notice."""
        self._skipped_times[reason, description].append(time_ns)

    def _report_skipped(self) -> None:
        """Count the bars that were skipped in this batch, and send one notice for each kind."""
        for (reason, description), times in self._skipped_times.items():
            if len(times) == 1:
                message = f"Skipped 1 bar of {self.symbol} {description} ({reason}), at"
            else:
                message = f"Skipped {len(times):,} bars of {self.symbol} {description} ({reason}), first at"
            # A file that is rewritten with its latest bars repeats some at every poll, which is worth saying once.
            topic = (self.symbol, _REPEATED) if description == _REPEATED else None
            self.faults.skip(reason, len(times), f"{message} {stamp(times[0])}.", topic)
        self._skipped_times.clear()

    def _report_held(self, held_before: _HeldBar | None) -> None:
        """Tell the user why a suspicious bar is being held back from trading until the next bar arrives.

        Nothing is said if it is held only for being the symbol's first, or if it is `held_before`, which was already
        reported.
        """
        held = self._held
        if held is None or held.suspicion is Suspicion.FIRST:
            return
        if held_before is not None and held_before.time_ns == held.time_ns:
            return
        cause = f"The bar of {self.symbol} at {stamp(held.time_ns)} {held.suspicion.value}, so it is held until"
        if held.suspicion is Suspicion.FORMING:
            # A live feed may show every bar while it forms, which is worth saying once.
            self.faults.notify(f"{cause} it comes again finished, or a later one comes.", (self.symbol, held.suspicion))
        else:
            self.faults.notify(f"{cause} the next bar confirms it.")
