"""Trading with one account for all the symbols: waits for every symbol's bar of a timestamp, and batches them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tradesim.backtesting import AccountSpan, account_span
from tradesim.engine import (
    ACCOUNT_WIDTH,
    LEG_FIELDS,
    VOL_STATE_WIDTH,
    Simulation,
    legs_of,
    load_account,
    record_type,
    scale_column,
    warn_of_empty_universe,
)
from tradesim.errors import format_list, notify
from tradesim.market import (
    MIN_DAILY_NS,
    MONTHS_TO_END,
    PATTERN_WEEKS,
    PER_RISK,
    RANK,
    RELATIVE,
    STEADY,
    TREND_FEATURES,
    WEEK_NS,
    Layout,
    Panel,
    Period,
    period_numbers,
    source_of,
    stamp,
    trading_days,
)
from tradesim.policies import Policy
from tradesim_agents.online.broker import NewBar, Statement, fill_portfolio_on_paper
from tradesim_agents.online.guardrails import find_stale_bars
from tradesim_agents.online.history import NewBars, Open, is_total_loss
from tradesim_agents.online.trading.batch import Batch, simulate
from tradesim_agents.online.trading.loop import Delivery, NextPosition, Trading, make_trading_loop
from tradesim_agents.online.trading.portfolio_stages import STAGES, Context, PortfolioMarket
from tradesim_agents.online.types import BOOK, HOLDERS, NEVER, Accounts, Row

PATIENCE = 10  # times without a bar, after which a symbol is no longer waited for
RECENT_BARS = 250  # that tell which date a daily bar's stamp stands for
BATCH_BARS = 16_384  # of all the symbols together
MIN_BATCH_TIMES = 32  # however many symbols there are, since each batch stores the whole state
# Training may add these to a candidate's features.
_ADDED_BY_TRAINING = (*TREND_FEATURES, f"{RELATIVE}return_256", f"{RANK}return_256")


class PortfolioTrading(Trading):
    """Trades all the symbols in one account.

    It decides for a timestamp once every symbol's bar has arrived, or once a bar with a later timestamp has.
    """

    def deliveries(self, new_bars: NewBars) -> Iterator[Delivery]:
        stored = self.history.counts
        for name, (times, values) in new_bars.items():
            times, values = self._without_late_bars(name, times, values)
            if len(times):
                self.state.add_symbol(name)
                self.history.extend(name, times, values)
        counts = self.history.counts

        # Bars are stored with the batch that trades them, and those that must wait with the last.
        for batch, is_last in self._batches():
            stops = counts if is_last else self.state.decided_bars
            yield Delivery(_rows_between(stored, stops), batch)
            stored = {name: max(stored.get(name, 0), stops.get(name, 0)) for name in counts}
        waiting = _rows_between(stored, counts)
        if waiting:
            yield Delivery(waiting, None)

    def run(self, batch: Batch, start: int, policies: Sequence[Policy | None], limits: Row) -> int:
        assert isinstance(batch.market, PortfolioMarket)
        context = Context(batch.market, policies, float(limits["max_position"]))
        trade = make_trading_loop(STAGES)
        with self._working_accounts(batch.market.simulation) as accounts:
            return trade(context, batch.arrays, start, accounts, limits)

    def preview(self, time_ns: int, opens: Mapping[str, Open]) -> dict[str, NextPosition]:
        with self.history.with_trial_bars(time_ns, opens):
            panel = self._panel(self.history.counts)
        simulation = simulate(panel, self.market, self._layout(), self.open_ended)
        bars = np.zeros(1, record_type(NewBar))
        bars["row"] = len(panel.calendar.times) - 1
        with self._working_accounts(simulation) as accounts:
            legs = accounts.legs[:, BOOK].copy()
            ledger = accounts.ledgers[0, BOOK].copy()
        statement = Statement.blank(len(legs))
        if not accounts.statuses["ended"][0, BOOK]:
            fill_portfolio_on_paper(simulation.variant, simulation.market, bars[0], legs, ledger, statement)
        previews = {}
        for name in opens:
            symbol = panel.symbols.index(name)
            (factor,) = simulation.price_factors(symbol, np.array([panel.bounds[symbol + 1] - 1]))
            units = legs_of(ledger, len(legs))[symbol, LEG_FIELDS.index("units")] * factor
            previews[name] = NextPosition.after(statement, symbol, units, load_account(ledger).equity)
        return previews

    def traded_spans(self, periods: dict[str, Period], layout: Layout | None) -> list[AccountSpan]:
        panel = self.history.until(self.state.decided_bars)
        simulation = simulate(panel, self.market, layout, self.open_ended)
        times = panel.calendar.times
        first = min(period.start for period in periods.values())
        last = max(period.end for period in periods.values())
        time_indices = range(times.searchsorted(first), times.searchsorted(last, "right"))
        if len(time_indices) < 2:
            return []
        self._warn_of_silent_symbols(simulation)
        return [account_span(simulation, 0, time_indices)]

    # Which bars are complete

    def _keys(self, name: str, times: np.ndarray) -> np.ndarray:
        """Return an integer for each of a symbol's bar times, which is equal for all symbols' simultaneous bars.

        For intraday bars it is the timestamp. For daily or longer bars it numbers the trading day, week or month.
        """
        bar_ns = self.state.bar_ns
        if bar_ns < MIN_DAILY_NS:
            return times
        known = self.history.series[name].times[-RECENT_BARS:] if name in self.history.series else times[:0]
        days = trading_days(np.r_[known, times], self.state.zones[name])[len(known) :]
        return period_numbers(days, bar_ns)

    def _without_late_bars(self, name: str, times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a symbol's new bars, minus any that arrived after the portfolio's decision for their timestamp.

        The late bars are reported as skipped.
        """
        state = self.state
        keys = self._keys(name, times)
        late = int(np.count_nonzero(keys <= state.decided_key))
        if not late or state.time is None:
            return times, values
        if late == len(times) and is_total_loss(values).any():  # a loss counts however late it is known
            return np.array([state.time + state.bar_ns]), values[-1:]
        state.late_keys[name] = int(keys[late - 1])  # so that its next bar is waited for
        message = f"Skipped {late:,} bars of {name} from {stamp(times[0])}: the portfolio had decided (late)."
        self.faults.skip("late", late, message)
        return times[late:], values[late:]

    def _complete_bars(self) -> dict[str, int] | None:
        """Return each symbol's count of bars up to the last timestamp for which no more bars are awaited.

        Return None if the portfolio has already made its decision for that timestamp.
        """
        state = self.state
        all_series = self.history.series
        starts = {name: max(state.decided_bars.get(name, 0) - PATIENCE, 0) for name in all_series}
        keys = {name: self._keys(name, series.times[starts[name] :]) for name, series in all_series.items()}
        recent = np.unique(np.concatenate(list(keys.values())))[-PATIENCE:]

        latest_keys = dict(state.late_keys)
        for name, series in all_series.items():
            latest_keys[name] = max(keys[name][-1], latest_keys.get(name, NEVER))
            if is_total_loss(series.values[-1:]).any():
                del latest_keys[name]
        is_waiting = self.open_ended and any(recent[0] <= key < recent[-1] for key in latest_keys.values())
        complete_key = recent[-2] if is_waiting else recent[-1]
        if complete_key <= state.decided_key:
            return None
        return {name: starts[name] + int(keys[name].searchsorted(complete_key, "right")) for name in sorted(keys)}

    # Batches

    def _batches(self) -> Iterator[tuple[Batch, bool]]:
        """Yield `(batch, is_last)` for the timestamps whose bars have all arrived but have not been traded yet."""
        stops = self._complete_bars() if self.history.series else None
        market = None if stops is None else self._market(stops)
        if market is None:
            return
        time_indices = self._undecided_times(market)
        stale = self._stale_rows(market)
        size = max(BATCH_BARS // len(market.panel.symbols), MIN_BATCH_TIMES)
        for start in range(0, len(time_indices), size):
            part = time_indices[start : start + size]
            batch = self._batch(market, part, stale)
            self._note_decided(market, part[-1])
            yield batch, part.stop == time_indices.stop

    def _market(self, stops: dict[str, int]) -> PortfolioMarket | None:
        """Return a simulation of the recent bars, up to each symbol's row in `stops` (exclusive).

        Return None while one of the user's feature columns has had no value yet.
        """
        self.code.update_features(self.history, stops)
        panel = self._panel(stops)
        if self.history.lacks_feature(panel):
            return None
        layout = self._layout()
        simulation = simulate(panel, self.market, layout, self.open_ended)
        simulation.check_limits()  # A feed's symbols are not known until their bars come.
        warn_of_empty_universe(simulation, -1)

        # A symbol that has long been silent was last compared with bars that the others' slices no longer reach.
        features = simulation.market.features.copy()
        columns = _compared_columns(layout)
        for name, panel_stop in zip(panel.symbols, panel.bounds[1:], strict=True):
            kept = self.state.compared_features.get(name)
            if kept:
                stop = panel_stop - (stops[name] - self.state.decided_bars[name])
                features[stop - len(kept) : stop, columns] = kept
        market = PortfolioMarket(simulation.with_features(features), self.history, stops)
        market.strategy_weights = self.code.weights(self.history, stops, panel)
        return market

    def _panel(self, stops: dict[str, int]) -> Panel:
        """Return a panel of the bars that the next step needs, up to each symbol's row in `stops` (exclusive)."""
        wanted = ((name, range(self._first_needed_row(name), stop)) for name, stop in sorted(stops.items()))
        panel = self.history.panel(wanted)
        if self.state.time is not None:
            panel.needed_from = self.state.time - self.state.bar_ns
        return panel

    def _layout(self) -> Layout:
        """Return the layout of the features that any deployed policy may observe."""
        layout = self.history.layout
        if self.code.strategy is not None:
            return layout
        smoothed = [prefix + name for prefix in (STEADY, PER_RISK) for name in self.history.user_features]
        return replace(layout, names=tuple(dict.fromkeys((*layout.names, *_ADDED_BY_TRAINING, *smoothed))))

    def _first_needed_row(self, name: str) -> int:
        """Return the first row of a symbol's history that the next batch needs, normally that of the last decision.

        Rebalancing at the end of calendar periods needs some weeks more, to infer which weekdays the market trades on.
        """
        row = max(self.state.decided_bars.get(name, 0) - 1, 0)
        if self.market.rebalance not in MONTHS_TO_END:
            return row
        times = self.history.series[name].times
        return int(times.searchsorted(times[row] - (PATTERN_WEEKS + 1) * WEEK_NS))

    def _undecided_times(self, market: PortfolioMarket) -> range:
        """Return the indices of the timestamps in `market` that still need a trading decision.

        Before the first decision, they begin where a symbol can first be traded, on or after the `start` date.
        """
        calendar = market.panel.calendar
        if self.state.decided_bars:
            last_rows = [market.panel_row(name, count - 1) for name, count in self.state.decided_bars.items()]
            return range(calendar.time_indices[last_rows].max() + 1, len(calendar.times))
        start = Period.from_settings(self.settings).local(market.panel.zone).start
        can_trade = (market.simulation.market.rows >= 0).any(axis=1) & (calendar.times >= start)
        return range(can_trade.argmax(), len(calendar.times)) if can_trade.any() else range(0)

    def _stale_rows(self, market: PortfolioMarket) -> np.ndarray:
        """Return a mask of the rows in `market` whose bars are stale: repeated, late, or the first after an outage.

        Rows before each symbol's last traded bar are not checked, and are False.
        """
        stale = np.zeros(len(market.panel), bool)
        for name in market.panel.symbols:
            rows = range(max(self.state.decided_bars.get(name, 0) - 1, 0), market.stops[name])
            first = market.panel_row(name, rows.start)
            stale[first : first + len(rows)] = find_stale_bars(
                self.history.series[name], rows, self.state.bar_ns, self.settings
            )
        return stale

    def _batch(self, market: PortfolioMarket, time_indices: range, stale_rows: np.ndarray) -> Batch:
        simulation = market.simulation
        calendar = market.panel.calendar
        indices = np.array(time_indices)
        bars = np.zeros(len(indices), record_type(NewBar))
        bars["time"] = calendar.times[indices]
        bars["row"] = indices
        bars["completes_time"] = True
        bars["is_latest"][-1] = True
        bars["is_rebalance"] = account_span(simulation, 0, time_indices).due(elapsed=self.state.bars)
        bars["cash_return"] = np.log1p(simulation.market.calendar["interest"][indices])

        rows = simulation.market.rows[indices]
        return Batch(market, bars, rows, simulation.market.rows[indices - 1], stale_rows[rows] & (rows >= 0))

    def _note_decided(self, market: PortfolioMarket, time_index: int) -> None:
        """Mark every bar up to and including the timestamp at `time_index` as traded, in the run's persistent state.

        Each symbol's latest cross-sectional features are saved too, because later batches may not load the other
        symbols' bars that they were computed from.
        """
        state = self.state
        panel = market.panel
        layout = market.simulation.layout
        assert layout is not None
        columns = _compared_columns(layout)
        for name, rows in zip(panel.symbols, panel.slices(), strict=True):
            later = int(np.count_nonzero(panel.calendar.time_indices[rows] > time_index))
            count = market.stops[name] - later
            if count == state.decided_bars.get(name, 0):
                continue
            stop = rows.stop - later
            window = market.simulation.market.features[stop - min(layout.window, count) : stop]
            state.compared_features[name] = window[:, columns].tolist()
            state.decided_bars[name] = count
            (key,) = self._keys(name, panel.times[stop - 1 : stop])
            state.decided_key = max(state.decided_key, int(key))
        state.decided_bars = dict(sorted(state.decided_bars.items()))
        state.compared_features = dict(sorted(state.compared_features.items()))

    @contextmanager
    def _working_accounts(self, simulation: Simulation) -> Iterator[Accounts]:
        """Yield a copy of the accounts for a `with` block to trade in, and save it to the run's state afterwards.

        The copy holds only this simulation's symbols, in the arrays that the engine expects. The saved state keeps each
        symbol's position separately, by name, since the set of symbols changes over time.
        """
        state = self.state
        symbols = np.searchsorted(state.symbols, simulation.panel.symbols)
        legs = state.accounts.legs[symbols]
        ledgers = np.tile(simulation.new_ledger(), (1, HOLDERS, 1))
        # What `portfolio_vol` remembers is stored straight after the account's own fields.
        vol_columns = scale_column(len(symbols)) + np.arange(VOL_STATE_WIDTH if simulation.market.limits else 0)
        account_columns = [*range(ACCOUNT_WIDTH), *vol_columns]
        stored_columns = slice(len(account_columns))
        ledgers[..., account_columns] = state.accounts.ledgers[..., stored_columns]
        for holder in range(HOLDERS):
            is_opened = legs["opened"][:, holder] == 1
            legs_of(ledgers[0, holder], len(symbols))[is_opened] = state.leg_ledgers[symbols[is_opened], holder]

        yield state.accounts._replace(legs=legs, ledgers=ledgers)

        for holder in np.flatnonzero(state.accounts.statuses["started"][0]).tolist():
            legs["opened"][:, holder] = 1
            state.accounts.legs[symbols, holder] = legs[:, holder]
            state.accounts.ledgers[0, holder, stored_columns] = ledgers[0, holder, account_columns]
            state.leg_ledgers[symbols, holder] = legs_of(ledgers[0, holder], len(symbols))

    def _warn_of_silent_symbols(self, simulation: Simulation) -> None:
        """Warn of positions in symbols that have had no bar for a long time."""
        recent_rows = simulation.market.rows[-PATIENCE:]
        symbols = np.searchsorted(self.state.symbols, simulation.panel.symbols)
        is_held = self.state.leg_ledgers[symbols, BOOK, LEG_FIELDS.index("units")] != 0
        silent = np.array(simulation.panel.symbols)[is_held & (recent_rows[0] == recent_rows[-1])].tolist()
        if silent:
            notify(
                f"No bars have come lately for {format_list(silent, 8)}. A feed cannot say that a symbol has ended, "
                "so what is held stays at its last close."
            )


def _compared_columns(layout: Layout) -> list[int]:
    """Return the column indices of the cross-sectional features, which compare a symbol with the other symbols."""
    return [column for column, name in enumerate(layout.columns) if source_of(name) != name]


def _rows_between(starts: dict[str, int], stops: dict[str, int]) -> dict[str, range]:
    """Return `range(starts[symbol], stops[symbol])` by symbol, without empty ranges. A missing start counts as 0."""
    rows = {name: range(starts.get(name, 0), stop) for name, stop in sorted(stops.items())}
    return {name: each for name, each in rows.items() if each}
