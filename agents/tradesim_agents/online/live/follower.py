"""Feeds a venue's bars to the runner, and has the real account follow the latest decision that it has committed."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import pandas as pd

from tradesim.errors import notify
from tradesim.market import MINUTE_NS, SECOND_NS, Period, stamp
from tradesim.venues import VenueError
from tradesim_agents.online.history import CLOSE, Open
from tradesim_agents.online.live.brokers.base import current_session, forbids_requests
from tradesim_agents.online.live.desk import Desk
from tradesim_agents.online.live.feed import VenueFeed, is_latest_bar
from tradesim_agents.online.live.sizing import Target
from tradesim_agents.online.runner import Runner
from tradesim_agents.online.trading.batch import Batch
from tradesim_agents.online.types import BOOK

# The pause between the desk's rounds grows while it has more to do. Otherwise it does one round a minute.
BUSY_PAUSES_SECONDS = (0.5, 1, 1, 1, 1, 2, 2, 4, 8, 15)
LATE_NS = MINUTE_NS  # a bar that is this late is reported
OPENING_NS = 5 * MINUTE_NS  # how long a portfolio waits, after the market opens, for every symbol's first trade
OPENING_PAUSE_SECONDS = 3
MAX_PRICE_RATIO = 1.5  # A price that is further from the last close is not believed until a bar confirms it.


class Follower:
    """Runs live trading one `step` at a time. `on_batch` is called with each batch of committed decisions."""

    def __init__(self, runner: Runner, feed: VenueFeed, desk: Desk, on_batch: Callable[[Batch], None]) -> None:
        self.runner = runner
        self.feed = feed
        self.desk = desk
        self.broker = desk.broker
        self.bar_ns = feed.bar_ns
        self.is_busy = True  # whether the desk has more to do at once
        self._on_batch = on_batch
        self._busy_rounds = 0
        self._awaits_first_trades = False
        self._checked_at = 0
        self._book_orders: Counter[str] = Counter()
        self._last_fill_id = 0

    def step(self) -> float:
        """Trade any new bars on paper, let the desk do a round if one is needed, and return the seconds to wait.

        After a `VenueError`, it is safe to call this again.
        """
        now = self.broker.now()
        try:
            bars = self.feed.poll(self.broker.sessions(now), now)
            if bars is not None:
                self.trade_on_paper(bars)
                now = self.broker.now()
            fresh, targets = self._latest_decisions(now)
        except VenueError as error:
            self.is_busy = True
            if not forbids_requests(error):
                self.desk.trade({}, fresh=())  # The limits on losses must hold even while no bars can be had.
            raise

        if targets or not self.is_busy:
            self._busy_rounds = 0
        if targets or self.is_busy or now // MINUTE_NS != self._checked_at // MINUTE_NS:
            self.is_busy = True  # in case the round fails
            self.is_busy = self.desk.trade(targets, fresh)
            self._checked_at = now
        return self._pause_seconds(now)

    def _pause_seconds(self, now: int) -> float:
        """Return how long to wait before the next step. If no order is urgent, first see to any retraining."""
        seconds = min(self.feed.pause_ns, MINUTE_NS - now % MINUTE_NS) / SECOND_NS
        if self._awaits_first_trades:
            return min(seconds, OPENING_PAUSE_SECONDS)
        if self.is_busy and self._busy_rounds < len(BUSY_PAUSES_SECONDS):
            self._busy_rounds += 1
            return min(seconds, BUSY_PAUSES_SECONDS[self._busy_rounds - 1])
        self.runner.learn()
        return min(seconds, BUSY_PAUSES_SECONDS[-1]) if self.is_busy else seconds

    def trade_on_paper(self, bars: pd.DataFrame) -> None:
        """Have the runner decide on these bars, and commit its decisions. This sends no order."""
        for batch in self.runner.trade(bars):
            self._on_batch(batch)

    def _latest_decisions(self, now: int) -> tuple[set[str], dict[str, Target]]:
        """Return the symbols that may follow the policy now, and the targets of those that have a new decision."""
        sessions = self.broker.sessions(now)
        session = current_session(sessions, now)
        fresh = self._fresh_symbols(sessions, now) if session else set()
        holdings = self.desk.records.read_account().holdings
        new = {
            symbol
            for symbol in fresh
            if holdings[symbol].bar_time != self._last_time(symbol) or holdings[symbol].simulated_orders is None
        }
        targets = self._targets(fresh, session, now) if new and session else {}
        targets = {symbol: target for symbol, target in targets.items() if symbol in new}
        self._awaits_first_trades = bool(new - targets.keys()) and _is_opening(session, now)
        return (fresh - new) | targets.keys(), targets

    def _last_time(self, symbol: str) -> int:
        """Return the time of a symbol's latest bar."""
        return int(self.runner.history.series[symbol].times[-1])

    def _fresh_symbols(self, sessions: Sequence[Period], now: int) -> set[str]:
        """Return the symbols whose decision is on the last bar that the market has finished, and report the others."""
        state = self.runner.state
        is_started = state.accounts.statuses["started"][:, BOOK]
        is_waiting = self.runner.complete_bars != self.runner.history.counts
        fresh = set()
        for index, symbol in enumerate(state.symbols):
            if symbol not in self.broker.instruments or not is_started[0 if self.runner.settings.portfolio else index]:
                continue
            bar_end = self._last_time(symbol) + self.bar_ns
            if is_latest_bar(bar_end, self.bar_ns, sessions, now):
                if not is_waiting:
                    fresh.add(symbol)
            elif not is_latest_bar(bar_end, self.bar_ns, sessions, now - LATE_NS):
                notify(
                    f"The bars of {symbol} are stale: the last is that of {stamp(self._last_time(symbol))}. "
                    "Its position is kept, and it is not traded until a new bar comes."
                )
        return fresh

    def _targets(self, symbols: Collection[str], session: Period, now: int) -> dict[str, Target]:
        """Return the book's positions after its latest decision, sized at the venue's prices, where there are any."""
        history = self.runner.history
        prices = self.broker.prices(session.start)
        if self.runner.settings.portfolio and _is_opening(session, now) and not prices.keys() >= set(symbols):
            return {}
        last_time = max(map(self._last_time, symbols))
        actions = self.broker.corporate_actions(Period(last_time + 1, now))

        opens = {}
        closes = {symbol: float(history.series[symbol].values[-1, CLOSE]) for symbol in symbols}
        for symbol in prices.keys() & symbols:
            own = [action for action in actions if action.symbol == symbol]
            split = math.prod(action.value for action in own if action.kind == "split")
            opening = Open(prices[symbol], split, sum(action.value for action in own if action.kind == "dividend"))
            ratio = (opening.price + opening.dividend) * opening.split / closes[symbol]
            if 1 / MAX_PRICE_RATIO <= ratio <= MAX_PRICE_RATIO:
                opens[symbol] = opening
            else:
                notify(f"The price of {symbol} is far from its close of {closes[symbol]:g}, so it waits for a new bar.")
        if not opens:
            return {}

        zone = history.zones.get(min(opens))
        previews = self.runner.trading.preview(_forming_bar(last_time, self.bar_ns, now, zone), opens)
        self._count_book_orders()
        return {
            symbol: Target(self._last_time(symbol), closes[symbol], prices[symbol], *preview, self._book_orders[symbol])
            for symbol, preview in sorted(previews.items())
        }

    def _count_book_orders(self) -> None:
        """Add the book's latest fills to each symbol's count."""
        query = "SELECT id, symbol FROM fills WHERE id > ? AND units != 0 ORDER BY id"
        for fill_id, symbol in self.runner.registry.sql.execute(query, (self._last_fill_id,)):
            self._book_orders[symbol] += 1
            self._last_fill_id = fill_id


def _is_opening(session: Period | None, now: int) -> bool:
    """Return whether the market has only just opened, so that some symbols may not have traded yet."""
    return session is not None and now < session.start + OPENING_NS


def _forming_bar(last_time: int, bar_ns: int, now: int, zone: str | None) -> int:
    """Return the time of the bar that is forming now. Bars keep to the local clock, which summer time moves."""
    last = stamp(last_time, zone)
    length = pd.Timedelta(bar_ns)
    bars = (stamp(now, zone).tz_localize(None) - last.tz_localize(None)) // length
    local = last.tz_localize(None) + bars * length
    return max(local.tz_localize(last.tz, ambiguous=False, nonexistent="shift_forward").value, last_time + 1)
