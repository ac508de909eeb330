"""Trading with an account for each symbol: batches the bars, and provides the trading loop's compiled functions."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tradesim.backtesting import AccountSpan, account_span
from tradesim.compiler import compiled, rule
from tradesim.engine import (
    GOLDEN,
    Market,
    MarketSettings,
    Rules,
    Simulation,
    Snapshot,
    Variant,
    changes_target,
    decode,
    leverage,
    load_single,
    must_wait,
    observe_account,
    record_type,
    split_mix,
)
from tradesim.errors import format_list
from tradesim.market import WARM_UP, Layout, Period
from tradesim.policies import Network, Policy, act
from tradesim_agents.online.broker import NewBar, Statement, fill_symbol_on_paper
from tradesim_agents.online.guardrails import find_stale_bars, limit_target
from tradesim_agents.online.history import NewBars, Open
from tradesim_agents.online.trading.batch import Batch, BatchArrays, MarketSlice, simulate
from tradesim_agents.online.trading.loop import Delivery, NextPosition, Stages, Trading, make_trading_loop
from tradesim_agents.online.types import BOOK, MAX_POLICIES, Accounts, Array, Guard, Role, Row

BATCH_BARS = 2048  # for every `BATCH_SYMBOLS` symbols, with a window of up to `BATCH_WINDOW` bars
BATCH_SYMBOLS = 8
BATCH_WINDOW = 16
MAX_BATCHES_WITH_CODE = 16  # The user's functions read the whole history for each batch, so batches grow with it.


class Context(NamedTuple):
    """The market data, policy networks and scratch memory that the trading loop needs with an account per symbol."""

    variant: Variant
    markets: tuple[Market, ...]  # for each holder, with the features as its policy observes them
    networks: tuple[Network, ...]  # for each deployed policy
    scratch: Array  # room for any of those networks' activations
    actions: Array  # that the explorer draws from
    strategy_targets: Array  # (rows,) if a strategy decides in place of the networks, and otherwise empty


def explorer_actions(market: MarketSettings) -> np.ndarray:
    """Return the actions that random exploration draws from: `market.positions`, or their indices if discrete."""
    positions = np.array(market.positions, float)
    return positions if market.action_type == "continuous" else np.arange(len(positions), dtype=float)


@rule
def _measure(context: Context, batch: BatchArrays, index: int, holder: int, accounts: Accounts, equity: float) -> None:
    """Add a bar's volatility to the traded account's running total, and arrange to repeat any unfilled order.

    Volatility is the ATR as a fraction of equity at the largest position. Nothing happens unless `holder` is `BOOK`,
    the account that trades the blend of all the deployed policies.
    """
    if holder != BOOK:
        return
    bar = batch.bars[index]
    market = context.markets[BOOK]
    rules = market.rules[bar.symbol]
    bar_before = market.bars[bar.row - 1]
    exposure = abs(bar_before.close) * rules.multiplier / equity if rules.sized_in_units else 1.0
    accounts.statuses[bar.account, BOOK].volatility += bar_before.scale * exposure / rules.position_scale

    leg = accounts.legs[bar.account, BOOK]
    _, position = load_single(accounts.ledgers[bar.account], BOOK)
    is_unfilled = batch.statements.legs[index, BOOK, 0].unfilled > 0.0
    if (is_unfilled or must_wait(context.variant, market, rules, bar.row - 1)) and leg.target != position.target:
        leg.blend = position.target  # so that the next decision places the order again


@rule
def _decide(
    context: Context, batch: BatchArrays, index: int, holder: int, accounts: Accounts, guard: Guard, limits: Row
) -> None:
    """Set the target position of the deployed policy at index `holder`, at the close of the batch's bar `index`.

    The network's action passes through any random exploration, the guardrails and the no-trade band, in that order.
    """
    bar = batch.bars[index]
    market = context.markets[holder]
    rules = market.rules[bar.symbol]
    account, position = load_single(accounts.ledgers[bar.account], holder)
    snapshot = Snapshot(account, position, rules, market.bars[bar.row], True)
    observe_account(context.variant, snapshot, batch.account_features[index, holder, 0], 0)

    network = context.networks[holder]
    memory = accounts.memories[bar.account, holder]
    follows_strategy = context.strategy_targets.size > 0
    if follows_strategy:
        action = context.strategy_targets[bar.row]
    else:
        action = act(context.variant, market, rules, bar.row, account, position, network, context.scratch, memory)
    has_action = not math.isnan(action)
    probability = 1.0
    if has_action and accounts.policies[holder].role == Role.EXPLORER:
        action, probability = _explore(action, context.actions, bar.draw, limits.explore_rate)

    target = action if has_action else 0.0
    if has_action and not follows_strategy:
        target = decode(market, rules, action)
    target, guard = limit_target(target, position.target, batch.stale[index, 0], guard, limits)
    if not changes_target(target, position.target, rules.no_trade_band):
        target = position.target
    decision = batch.decisions[index, holder, 0]
    decision.action = action
    decision.probability = probability
    decision.guard = guard if has_action else Guard.UNDECIDED
    _set_target(target, position.units, decision, accounts.legs[bar.account, holder])


@rule
def _explore(action: float, actions: Array, draw: float, rate: float) -> tuple[float, float]:
    """Return an epsilon-greedy action and its probability.

    The action is a random one of `actions` if the uniform `draw` is below `rate`, or else the policy's `action`. For
    the probability, a continuous action counts as the nearest of `actions`.
    """
    nearest = 0
    for other in range(actions.size):
        if abs(actions[other] - action) < abs(actions[nearest] - action):
            nearest = other
    taken = nearest
    if draw < rate:
        taken = min(int(draw / rate * actions.size), actions.size - 1)
        action = actions[taken]
    return action, rate / actions.size + (1.0 - rate) * (taken == nearest)


@rule
def _blend(
    context: Context, batch: BatchArrays, index: int, holder: int, accounts: Accounts, guard: Guard, limits: Row
) -> None:
    """Set the book's target to the sum of each policy's target times its share of capital, within the guardrails.

    An order is placed only when that sum changes. An order resizes the whole position, so the target also includes the
    price drift of the policies that are not trading. Otherwise a policy with a small share would trigger a rebalance of
    all the capital.
    """
    bar = batch.bars[index]
    market = context.markets[BOOK]
    rules = market.rules[bar.symbol]
    leg = accounts.legs[bar.account, BOOK]
    account, position = load_single(accounts.ledgers[bar.account], BOOK)
    ordered_blend = leg.blend if position.target != 0.0 else 0.0  # a stop may have closed the position
    blend = _blended_target(rules, accounts.legs[bar.account], accounts.policies)
    blend, guard = limit_target(blend, ordered_blend, batch.stale[index, 0], guard, limits)

    target = blend
    if blend != 0.0 and blend == ordered_blend:
        target = position.target
    elif blend != 0.0 and not rules.sized_in_units:
        price = market.bars[bar.row].close / (leverage(context.variant, market, rules, bar.row) or 1.0)
        unit_value = price * rules.multiplier
        drift = _drift(unit_value, bar.account, accounts)
        target = min(max(blend + drift, -limits.max_position), limits.max_position)
        order_units = target * account.equity / unit_value - position.units
        if drift != 0.0 and abs(order_units) < rules.lot_size:  # the engine's rounding would make it a whole lot
            target = position.target
            blend = ordered_blend
    leg.blend = blend
    decision = batch.decisions[index, BOOK, 0]
    decision.guard = guard
    _set_target(target, position.units, decision, leg)


@rule
def _blended_target(rules: Rules, legs: Array, policies: Array) -> float:
    """Return the sum of each policy's target times its share of capital, which is exactly their target if all agree."""
    production_target = 0.0
    for holder in range(MAX_POLICIES):
        if policies[holder].role == Role.PRODUCTION:
            production_target = legs[holder].target
    departure = 0.0
    for holder in range(MAX_POLICIES):
        departure += policies[holder].share * (legs[holder].target - production_target)
    if rules.sized_in_units and rules.lot_size > 0.0:
        # The engine rounds toward zero, which would let 2% of the capital close a position of one lot.
        departure = round(departure / rules.lot_size) * rules.lot_size
    return production_target + departure


@rule
def _drift(unit_value: float, account_index: int, accounts: Accounts) -> float:
    """Return the sum over policies of (position held − target position) × share of capital, which price moves cause.

    Only policies that place no new order count. `unit_value` is the money value of one unit, divided by any leverage.
    """
    drift = 0.0
    for holder in range(MAX_POLICIES):
        account, position = load_single(accounts.ledgers[account_index], holder)
        if accounts.legs[account_index, holder].target == position.target and account.equity > 0.0:
            held = position.units * unit_value / account.equity
            drift += accounts.policies[holder].share * (held - position.target)
    return drift


@rule
def _set_target(target: float, units: float, decision: Row, leg: Row) -> None:
    leg.target = target
    decision.target = target
    decision.shown_target = target
    decision.units = units


_trade = compiled(_nrt=False)(make_trading_loop(Stages(fill_symbol_on_paper, _measure, _decide, _blend)))


class SymbolTrading(Trading):
    """Trades each symbol in an account of its own, as soon as its bar comes."""

    @property
    def gate_scale(self) -> float:
        return min((self.settings.guard.max_position or math.inf) / self.settings.largest_position, 1)

    def deliveries(self, new_bars: NewBars) -> Iterator[Delivery]:
        if not new_bars:
            return
        self._warn_of_new_symbols(new_bars)
        names = list(new_bars)
        symbols = np.repeat(range(len(names)), [len(times) for times, _ in new_bars.values()])
        times, values = map(np.concatenate, zip(*new_bars.values(), strict=True))
        in_time_order = np.argsort(times, kind="stable")
        size = BATCH_BARS * math.ceil(len(names) / BATCH_SYMBOLS) // math.ceil(self.settings.window / BATCH_WINDOW)
        starts = np.arange(0, len(times), size)
        if self.code.is_used:  # It may compare symbols, so a batch ends only after all the bars of a time.
            sorted_times = times[in_time_order]
            starts = np.unique(
                sorted_times.searchsorted(sorted_times[:: max(size, len(times) // MAX_BATCHES_WITH_CODE)])
            )

        for start, stop in pairwise([*starts.tolist(), len(times)]):
            chosen = in_time_order[start:stop]
            added = {}
            for symbol in np.unique(symbols[chosen]):
                name = names[symbol]
                rows = chosen[symbols[chosen] == symbol]
                self.state.add_symbol(name)
                self.history.extend(name, times[rows], values[rows])
                count = self.history.series[name].count
                added[name] = range(count - len(rows), count)
            added = dict(sorted(added.items()))
            yield Delivery(added, self.batch_of(added))

    def batch_of(self, wanted: dict[str, range]) -> Batch | None:
        """Return a batch of the `wanted` rows of each symbol's history, or None if none of them can be traded yet.

        The keys of `wanted` must be in sorted order.
        """
        self.code.update_features(self.history, self.history.counts)
        panel = self.history.panel(wanted.items())
        if self.history.lacks_feature(panel):
            return None
        simulation = simulate(panel, self.market, self.history.layout)
        parts = [self._new_bars(simulation, symbol, rows) for symbol, rows in enumerate(wanted.values())]
        bars = np.concatenate([bars for bars, _ in parts]).astype(record_type(NewBar))
        stale = np.concatenate([stale for _, stale in parts])
        if not len(bars):
            return None
        in_time_order = np.argsort(bars["time"], kind="stable")
        bars = bars[in_time_order]
        rows = bars["row"][:, None]
        market = MarketSlice(simulation, self.history, {name: rows.stop for name, rows in wanted.items()})
        market.strategy_targets = self.code.targets(self.history, market.stops, panel)
        return Batch(market, bars, rows, rows - 1, stale[in_time_order].reshape(-1, 1))

    def run(self, batch: Batch, start: int, policies: Sequence[Policy | None], limits: Row) -> int:
        networks = tuple(Network.absent() if policy is None else policy.network for policy in policies)
        self.state.widen_memories(max((policy.memory_size for policy in policies if policy is not None), default=0))
        markets = [batch.market.observed_by(policy).market for policy in policies]
        simulation = batch.market.simulation
        context = Context(
            variant=simulation.variant,
            markets=(*markets, without_band(simulation).market),
            networks=networks,
            scratch=max((network.scratch() for network in networks), key=np.size),
            actions=explorer_actions(self.market),
            strategy_targets=batch.market.strategy_targets,
        )
        return _trade(context, batch.arrays, start, self.state.accounts, limits)

    def preview(self, time_ns: int, opens: Mapping[str, Open]) -> dict[str, NextPosition]:
        with self.history.with_trial_bars(time_ns, opens):
            counts = self.history.counts
            panel = self.history.panel((name, range(counts[name] - 2, counts[name])) for name in sorted(opens))
        simulation = without_band(simulate(panel, self.market, self.history.layout))
        accounts = self.state.accounts
        previews = {}
        for symbol, name in enumerate(panel.symbols):
            account = self.state.symbols.index(name)
            bars = np.zeros(1, record_type(NewBar))
            bars["row"] = panel.bounds[symbol + 1] - 1
            bars["symbol"] = symbol
            legs = accounts.legs[account, BOOK:].copy()
            ledger = accounts.ledgers[account, BOOK].copy()
            statement = Statement.blank(1)
            if not accounts.statuses["ended"][account, BOOK]:
                fill_symbol_on_paper(simulation.variant, simulation.market, bars[0], legs, ledger, statement)
            book, position = load_single(ledger[None, :], 0)
            (factor,) = simulation.price_factors(symbol, bars["row"])
            previews[name] = NextPosition.after(statement, 0, position.units * factor, book.equity)
        return previews

    def traded_spans(self, periods: dict[str, Period], layout: Layout | None) -> list[AccountSpan]:
        simulation = without_band(simulate(self.history.during(Period()), self.market, layout))
        spans = []
        for symbol, name in enumerate(simulation.panel.symbols):
            rows = simulation.panel.rows(symbol, periods[name]) if name in periods else range(0)
            if len(rows) > 1:
                spans.append(account_span(simulation, symbol, rows))
        return spans

    def _new_bars(self, simulation: Simulation, symbol: int, new_rows: range) -> tuple[np.ndarray, np.ndarray]:
        """Return a record (time, row, account and so on) for each tradable bar among a symbol's `new_rows` of history.

        The second result is a mask of those that are stale: repeated, late or just after an outage, and so unfit for
        new risk.
        """
        panel = simulation.panel
        name = panel.symbols[symbol]
        series = self.history.series[name]
        times = series.times[new_rows.start : new_rows.stop]
        stop = panel.bounds[symbol + 1]
        others_begin = min(
            (other.times[0] for other in self.history.series.values() if other is not series), default=None
        )

        bars = np.zeros(len(times), record_type(NewBar))
        bars["time"] = times
        bars["row"] = np.arange(stop - len(times), stop)
        bars["symbol"] = symbol
        bars["account"] = self.state.symbols.index(name)
        bars["completes_time"] = True if others_begin is None else times <= others_begin
        bars["is_latest"][-1] = True
        bars["draw"] = _uniform_draws(times, zlib.crc32(f"{self.settings.seed} {name}".encode()))
        extras = simulation.market.extras
        if len(extras) == len(panel):  # a market without interest may have no extras
            bars["cash_return"] = np.log1p(extras["interest"][bars["row"]])

        stale = find_stale_bars(series, new_rows, self.state.bar_ns, self.settings)
        if not self.settings.frozen and self.state.time is not None:
            stale |= times < self.state.time  # the gates have already seen other symbols' later bars
        start = Period.from_settings(self.settings).local(panel.zones[symbol]).start
        is_traded = (bars["row"] >= simulation.ready[symbol]) & (times >= start)
        return bars[is_traded], stale[is_traded]

    def _warn_of_new_symbols(self, new_bars: NewBars) -> None:
        """Warn of symbols that first appear after trading has begun, which may mean that the feed renamed one."""
        has_traded = self.state.time is not None
        firsts = {name: times[0] for name, (times, _) in new_bars.items() if len(times)}
        new = firsts.keys() - self.history.series.keys()
        if not new or not (has_traded or self.settings.follow):
            return
        if not has_traded:  # only those that begin after the others' warm-up are late
            all_times = np.unique(np.concatenate([times for times, _ in new_bars.values()]))
            new = {name for name in new if firsts[name] > all_times[: WARM_UP + 1][-1]}
        if new:
            self.faults.notify(
                f"New since trading began: {format_list(sorted(map(repr, new)), 4)}. A new symbol has its own account, "
                "and no decisions until its features have warmed up. If it renames another, that one's position stays "
                "open."
            )


def without_band(simulation: Simulation) -> Simulation:
    """Return a copy of the simulation with `no_trade_band` set to 0, for the book.

    The no-trade band has already filtered each policy's own target. Applied again to the blended target, it would
    suppress the orders of a policy with a small share of the capital.
    """
    rules = simulation.market.rules.copy()
    rules["no_trade_band"] = 0.0
    settings = simulation.settings.model_copy(update={"no_trade_band": 0.0})
    return replace(simulation, settings=settings).with_rules(rules)


def _uniform_draws(times: np.ndarray, key: int) -> np.ndarray:
    """Return a pseudo-random number in [0, 1) for each bar time, which depends only on that time and `key`."""
    hashed = split_mix(times.astype(np.uint64) + np.uint64(key * GOLDEN % 2**64))
    return (hashed >> 11) / 2.0**53  # the top 53 bits fill a float's mantissa
