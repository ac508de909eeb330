"""Applies the data checks for historical files to a live feed, whose bars arrive a few at a time.

New bars are checked together with those accepted before them, so a restart does not change the result. An accepted bar
is never changed. If a backtest would reject the bars, paper trading stops before it trades them.
"""

import numpy as np
import pandas as pd

from tradesim.errors import InputError
from tradesim.market.indicators import WARM_UP
from tradesim.market.periods import DAY_NS, Period, stamp
from tradesim.market.reading.bars.dividends import misstated_payments, refuse_dividends
from tradesim.market.reading.bars.events import column_for
from tradesim.market.reading.bars.jumps import MIN_JUMP
from tradesim.market.reading.bars.rates import FUNDING, MAX_PLAUSIBLE_RATE, refuse_filled_funding, refuse_percent_rates
from tradesim.market.reading.bars.units import convert_to_one_unit
from tradesim.market.reading.bars.unmarked_splits import check_jumps
from tradesim.market.reading.feed.faults import FeedFaults
from tradesim.market.reading.feed.frames import FeedReport, to_frame
from tradesim.market.reading.feed.history import RECENT_BARS, BarArrays, BarHistory, ColumnIndex
from tradesim.market.reading.schema import FINAL_ZERO, TRUSTED, delisted_rows, last_rows, nanoseconds
from tradesim.market.settings import DELISTED, DIVIDEND, PRICES, RISK_FREE, SPLIT, ReadSettings

MAX_SILENCE_NS = 7 * DAY_NS  # a symbol that sends nothing for this long after a close of 0 has ended


class FeedChecks:
    """Repairs or refuses a feed's new bars, as the reader would if they were at the end of a whole file."""

    def __init__(self, history: BarHistory, bar_ns: int, settings: ReadSettings, faults: FeedFaults) -> None:
        self.history = history
        self.bar_ns = bar_ns
        self.settings = settings
        self.faults = faults
        self._columns = ColumnIndex.of(history)
        self._trusted = set[str](settings.trust or ())
        self._skipped_zeros: dict[str, int] = {}  # the time of each symbol's latest close of 0 that was not traded
        self._last_times = {symbol: int(bars.times[-1]) for symbol, bars in history.series.items()}

    def drop_doubtful_zero_closes(self, bars: pd.DataFrame) -> pd.DataFrame:
        """Return the bars without those flagged as closing at 0 where that could be a missing price or a total loss.

        The dropped bars are remembered, so that an error can be raised later if no price follows them.
        """
        if column_for(bars, "funding_hours"):
            self._trusted.add("funding")
        self._trusted.update(filter(None, bars.attrs.get(TRUSTED, "").split(",")))  # as the feed's file records
        if FINAL_ZERO not in bars:
            return bars
        is_zero = (bars[FINAL_ZERO] == 1).to_numpy()
        for symbol, time_ns in zip(bars["symbol"][is_zero], nanoseconds(bars)[is_zero].tolist(), strict=True):
            if self._is_yet_to_trade(symbol, time_ns):
                self._skipped_zeros[symbol] = time_ns
                self.faults.skip("malformed", 1, f"Skipped the bar of {symbol} at {stamp(time_ns)}, whose close is 0.")
        return bars[~is_zero]

    def check(self, symbol: str, known: BarArrays, new: BarArrays) -> BarArrays:
        """Return a symbol's new bars with the repairs that a backtest would make, or raise the error that it would."""
        if not len(new.times):
            return new
        recent = known.select(slice(-RECENT_BARS, None))
        first_new = len(recent.times)
        bars = self._end_at_total_loss(symbol, recent.followed_by(new))
        self._refuse_misstated_dividends(symbol, bars, first_new)
        if self._needs_checks(bars.values, first_new):
            self._repair(symbol, bars, first_new)
        self._last_times[symbol] = int(bars.times[-1])
        return bars.select(slice(first_new, None))

    def refuse_final_zeros(self, feed_ended: bool = False) -> None:
        """Raise an InputError if a symbol's last close was 0, and no bar has come for long or the feed ended.

        Only the user can say whether that 0 is a total loss or a missing price.
        """
        zeros = {
            symbol: time_ns
            for symbol, time_ns in self._skipped_zeros.items()
            if time_ns > self._last_times.get(symbol, time_ns)
        }
        if not zeros:
            return
        latest_ns = max(self._last_times.values())
        # Several symbols at 0 after everyone's last price are a vendor's placeholders for a holiday.
        is_holiday = len(zeros) > 1 and min(zeros.values()) > latest_ns
        for symbol, time_ns in zeros.items():
            is_long_silent = latest_ns - time_ns > MAX_SILENCE_NS + self.bar_ns
            if is_long_silent or (feed_ended and not is_holiday):
                raise InputError(
                    f"The last bar of {symbol}, at {stamp(time_ns)}, closes at 0, which could be a total loss or a "
                    "missing price. If it is a loss, give --trust zeros. If not, remove that row."
                )

    def _is_yet_to_trade(self, symbol: str, time_ns: int) -> bool:
        """Return whether this time is after the symbol's last accepted bar, and not past the `end` setting."""
        end_ns = Period.from_settings(self.settings).local(self.history.zones.get(symbol)).end
        return self._last_times.get(symbol, Period.start) < time_ns <= end_ns

    def _refuse_misstated_dividends(self, symbol: str, arrays: BarArrays, first_new: int) -> None:
        """Raise an InputError if a bar from row `first_new` on has a large dividend but no matching opening gap."""
        if "dividends" in self._trusted or not (self._column(arrays.values, DIVIDEND)[first_new:] > 0).any():
            return
        bars = to_frame(self.history, {symbol: arrays})
        is_misstated = misstated_payments(bars) & (bars.index >= first_new)
        is_ambiguous = np.zeros(len(bars), bool)
        refuse_dividends(bars, "the dividend", is_misstated, is_ambiguous, FeedReport(bars, self._trusted))

    def _end_at_total_loss(self, symbol: str, bars: BarArrays) -> BarArrays:
        """Return the bars up to and including the first that marks a delisting at a close of 0, or all if none does.

        Raise an InputError if a later bar has a nonzero close.
        """
        is_loss = self._columns.total_losses(bars.values)
        if not is_loss.any():
            return bars
        loss_row = int(is_loss.argmax())
        if bars.values[loss_row + 1 :, self._columns.close].any():
            raise InputError(
                f"{symbol} was a total loss at {stamp(bars.times[loss_row])}, and has prices again. "
                "If it is a new listing, give the later rows another symbol."
            )
        return bars.select(slice(loss_row + 1))

    def _needs_checks(self, values: np.ndarray, first_new: int) -> bool:
        """Return whether the new rows hold a jump, a funding rate or a high interest rate.

        Most bars hold none, and this quick test spares them the slow checks.
        """
        new = values[first_new:]
        close = values[:, self._columns.close]
        previous_close = np.append(close[0], close[:-1])[first_new:]
        true_high = np.maximum(new[:, self._columns.high], previous_close)
        true_low = np.minimum(new[:, self._columns.low], previous_close)
        has_jump = true_high > MIN_JUMP * true_low
        has_funding = np.abs(self._column(new, FUNDING)) > 0
        trading = self.settings.trading()
        has_high_rate = np.abs(self._column(new, trading.rate_column if trading else RISK_FREE)) >= MAX_PLAUSIBLE_RATE
        return bool((has_jump | has_funding | has_high_rate).any())

    def _repair(self, symbol: str, arrays: BarArrays, first_new: int) -> None:
        """Check a symbol's new bars for wrong units and price jumps, and write corrected prices and splits into
        `arrays`.

        Raise an InputError at a fault that cannot be repaired. The new bars start at row `first_new`. The earlier ones
        have already been traded, so they are compared with but never changed.
        """
        bars = to_frame(self.history, {symbol: arrays})
        report = FeedReport(bars, self._trusted)
        refuse_percent_rates(bars[first_new:], self.settings, report)
        if len(bars) >= WARM_UP:  # a few equal rates show nothing, and nothing is traded yet
            refuse_filled_funding(bars, self.settings, report)
        converted = convert_to_one_unit(bars, report, ranges_are_valid=True)
        bars = pd.concat([bars[:first_new], converted[first_new:]])
        bars[DELISTED] = delisted_rows(bars) & last_rows(bars)
        bars = check_jumps(bars, self.settings, report, read_before=False, traded_rows=first_new)

        for name in bars.columns.intersection([*PRICES, SPLIT]):
            self._column(arrays.values, name)[first_new:] = bars[name].to_numpy()[first_new:]
        for notice in report.notices():
            self.faults.notify(notice)

    def _column(self, values: np.ndarray, name: str) -> np.ndarray:
        """Return a view of the named column in an array of values."""
        return values[:, self.history.columns.index(name)]
