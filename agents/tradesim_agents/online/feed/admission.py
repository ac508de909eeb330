"""Which of a symbol's arriving bars may be traded.

A bar that has been traded cannot be taken back, and one wrong time would make every later bar late. So a doubtful bar
waits for the next to bear it out. Bars are compared only with those that were taken, however they are batched.
"""

import time
from bisect import bisect_left
from collections import defaultdict

import numpy as np

from tradesim.errors import InputError
from tradesim.market.periods import DAY_NS, stamp
from tradesim_agents.online.book.history import CLOSE, ENDS, HIGH, LOW, Series, total_losses
from tradesim_agents.online.book.staleness import MEMORY_NS
from tradesim_agents.online.book.state import NEVER
from tradesim_agents.online.feed.faults import Faults
from tradesim_agents.online.settings import OnlineSettings

RECENT_BARS = 250
GAP_BARS, GAP_FACTOR = 5, 2  # an extraordinary gap is longer than these bars, and this times the longest of late
SMALLEST_JUMP, SURE_JUMP = 0.05, 1 / 3  # of the last close; between them, the market's own moves decide
ALTERED_BARS = 3  # in a row make another history; fewer are a feed's corrections
CLOCK_SLACK_NS = 10**9

FIRST, GAP, JUMP, FORMING = "is the first", "follows a long gap", "jumps in price", "is still forming"
TAKEN = "already taken"


class Admission:
    def __init__(self, name: str, bar_ns: int, settings: OnlineSettings, faults: Faults) -> None:
        self.name, self.bar_ns, self.settings, self.faults = name, bar_ns, settings, faults
        self.held: tuple[np.ndarray, np.ndarray] | None = None  # the time and values of one bar
        self.doubt, self.forming = "", False  # of that bar
        self.continues = False  # whether these bars are known to go on from the registry's
        self.altered: set[int] = set()  # times of the latest bars in a row that came again with other prices
        self.skipped: dict[tuple[str, str], list[int]] = defaultdict(list)

    def admit(self, known: Series, times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bars to add to `known`, of these and of the one that was held."""
        sound = (values[:, LOW] > 0) | total_losses(values) | (self.settings.sizing == "units")
        self.skipped["malformed", "whose price is not above 0, as sizing by equity needs"] += times[~sound].tolist()
        times, values, told = times[sound], values[sound], self.held and int(self.held[0][0])
        if len(recent := np.unique(np.r_[known.times[-RECENT_BARS:], times[-RECENT_BARS:]])) > GAP_BARS:
            self.bar_ns = int(np.median(np.diff(recent)))  # the policy may have learned on bars of another length
        # A bar that is over a day ahead is not on this clock: it is synthetic, or mistyped.
        now = time.time_ns()
        forming = (times > now + CLOCK_SLACK_NS - self.bar_ns) & (times < now + DAY_NS)
        if self.held:
            times, values = np.r_[self.held[0], times], np.r_[self.held[1], values]
            forming, self.held = np.r_[self.forming, forming], None
        taken = self._sift(known, times, values, forming.tolist(), now + DAY_NS)

        for (kind, why), skipped in self.skipped.items():
            if skipped:
                count, where = ("1 bar", "at") if len(skipped) == 1 else (f"{len(skipped):,} bars", "first at")
                message = f"Skipped {count} of {self.name} {why} ({kind}), {where} {stamp(skipped[0])}."
                # A file that is rewritten with its latest bars repeats some at every poll.
                self.faults.add(kind, len(skipped), message, topic=(self.name, why) if why == TAKEN else None)
        self.skipped.clear()
        if self.held and self.held[0][0] != told and self.doubt != FIRST:
            # A live feed may show every bar while it forms, which is worth saying once.
            self.faults.tell(self._waiting(), topic=(self.name, FORMING) if self.doubt == FORMING else None)
        return times[taken], values[taken]

    def _waiting(self) -> str:
        assert self.held
        until = "it comes again finished, or a later one comes" if self.doubt == FORMING else "the next bears it out"
        return f"The bar of {self.name} at {stamp(int(self.held[0][0]))} {self.doubt}, so it is held until {until}."

    def _sift(self, known: Series, times: np.ndarray, values: np.ndarray, forming: list[bool], limit: int) -> list[int]:
        past, when = _Past(known, times, values), times.tolist()
        for at, time_ns in enumerate(when):
            if time_ns <= past.time:
                self._again(past, time_ns, values[at, CLOSE])
                continue
            gap = past.time != NEVER and self._long_gap(past, time_ns)
            if gap and past.time < limit < time_ns:
                self.skipped["malformed", "dated in the future"].append(time_ns)
                continue
            # No bar will bear out a listing's last. A mark that stands in every row of a symbol says nothing.
            if values[at, ENDS] == 1 and past.time != NEVER and (not past.marked or values[at, CLOSE] == 0):
                past.take(at)
                continue
            jump = self._jump(past, values[at])
            first = self.settings.follow and past.time == NEVER
            doubt = JUMP if jump is not None else GAP if gap else FORMING if forming[at] else FIRST if first else ""
            if doubt and at + 1 == len(when):
                self.held, self.doubt, self.forming = (times[at:], values[at:]), doubt, forming[at]
            elif not doubt or _borne_out(when[at + 1] > time_ns, jump, past.close, values[at + 1, CLOSE]):
                self._check_continues(past, values[at, CLOSE])
                if jump is not None:
                    self.faults.tell(
                        f"{self.name} jumped from {past.close:g} to {jump:g} at {stamp(time_ns)}, and stayed."
                    )
                past.take(at)
            elif time_ns not in when[at + 1 :]:  # or else the later copy is judged
                self.skipped["malformed", f"that {doubt}, and that the next did not bear out"].append(time_ns)
        return past.taken

    def _long_gap(self, past: "_Past", time_ns: int) -> bool:
        gap = time_ns - past.time
        return gap > GAP_BARS * self.bar_ns and gap > GAP_FACTOR * past.longest_gap()

    def _jump(self, past: "_Past", bar: np.ndarray) -> float | None:
        """The bar's furthest price, if that is extraordinary. A replay trades what a backtest would."""
        if not (self.settings.follow and self.settings.guard.jump_ranges) or past.time == NEVER:
            return None
        price = float(max(bar[HIGH], bar[LOW], key=lambda price: abs(price - past.close)))
        move, level = abs(price - past.close), abs(past.close)
        if move <= SMALLEST_JUMP * level:
            return None
        return price if move > min(self.settings.guard.jump_ranges * past.mean_range(), SURE_JUMP * level) else None

    def _again(self, past: "_Past", time_ns: int, close: float) -> None:
        if (before := past.close_at(time_ns)) is None:
            self.skipped["late", "that came late, after a later one"].append(time_ns)
        elif abs(close - before) <= 1e-9 * abs(before):
            self.skipped["repeated", TAKEN].append(time_ns)
            self.continues, self.altered = True, set()
        else:
            self.skipped["repeated", "already taken with other prices"].append(time_ns)
            self.altered.add(time_ns)
            if time_ns == past.time and (len(self.altered) >= ALTERED_BARS or not self.settings.follow):
                raise self._other_bars(f"closed at {before:g} at {stamp(time_ns)}, and here at {close:g}")

    def _check_continues(self, past: "_Past", close: float) -> None:
        if len(self.altered) >= ALTERED_BARS and not self.continues:
            raise self._other_bars(f"closed at other prices up to {stamp(max(self.altered))}")
        if not self.continues and past.time != NEVER and abs(close - past.close) > SURE_JUMP * abs(past.close):
            raise self._other_bars(f"last closed at {past.close:g} at {stamp(past.time)}, and goes on at {close:g}")
        self.continues = True
        self.altered.clear()

    def _other_bars(self, cause: str) -> InputError:
        return InputError(
            f"These are not the bars that the registry has traded: {self.name} {cause}. Give the same bars, up to the "
            "last one traded, with new ones after them. Another instrument, or a history adjusted anew for a split or "
            "a dividend, needs a new --registry. --no-adjust keeps the prices as they were traded."
        )


def _borne_out(later: bool, jump: float | None, before: float, after: float) -> bool:
    return later and (jump is None or abs(after - jump) < abs(after - before))


class _Past:
    """The bars taken so far: the known ones, and then the rows `taken` of those that have just come."""

    def __init__(self, known: Series, times: np.ndarray, values: np.ndarray) -> None:
        self.known, self.times, self.values = known, times, values
        self.taken: list[int] = []
        self.closes: dict[int, float] = {}  # of those, by time
        self.time = int(known.times[-1]) if known.count else NEVER
        self.close = float(known.values[-1, CLOSE]) if known.count else np.nan
        self.marked = bool(known.count and known.values[-1, ENDS] == 1)  # whether the last bar says `delisted`

    def take(self, at: int) -> None:
        self.taken.append(at)
        self.time, self.close = int(self.times[at]), self.values[at, CLOSE]
        self.closes[self.time] = self.close
        self.marked = self.values[at, ENDS] == 1

    def close_at(self, when: int) -> float | None:
        at = self.known.times.searchsorted(when)
        is_known = at < self.known.count and self.known.times[at] == when
        return self.known.values[at, CLOSE] if is_known else self.closes.get(when)

    def longest_gap(self) -> int:
        since = self.time - MEMORY_NS
        known = self.known.times[self.known.times.searchsorted(since) :]
        new = self.times[self.taken[bisect_left(self.taken, since, key=self.times.__getitem__) :]]
        return int(np.diff(np.r_[known, new]).max(initial=0))

    def mean_range(self) -> float:
        bars = np.r_[self.known.values[-RECENT_BARS:], self.values[self.taken[-RECENT_BARS:]]][-RECENT_BARS:]
        before = np.r_[bars[0, CLOSE], bars[:-1, CLOSE]]
        return float((np.maximum(bars[:, HIGH], before) - np.minimum(bars[:, LOW], before)).mean())
