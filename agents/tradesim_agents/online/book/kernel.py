"""The compiled loop of paper trading.

Up to four policies each have a sleeve, which trades a notional account at full size. That gives the policy its
observation and the gates its returns. The capital is in the book, one account for each symbol, whose target is the
sleeves' positions weighted by their shares. So moving capital is an order like any other, and pays like one.
"""

import math

from tradesim.backtesting.fills import write_fill
from tradesim.backtesting.metrics import RUIN_FLOOR
from tradesim.compiler.jit import compiled, rule
from tradesim.engine.accounting import opening_account
from tradesim.engine.conditions import is_on, leverage, must_wait, price_factor
from tradesim.engine.ledger import load_single, store_single
from tradesim.engine.legs import flat_position, new_leg, total_costs
from tradesim.engine.observation import Snapshot, decode, observe_account
from tradesim.engine.reward import sum_rewards
from tradesim.engine.sizing import changes_target
from tradesim.engine.step import advance
from tradesim.engine.types import Account, Array, Group, Leg, Market, Reason, Rules, StepResult, Variant
from tradesim.market.periods import DAY_NS
from tradesim.policies.network import Network, act
from tradesim_agents.online.book.harm import finish_tick
from tradesim_agents.online.book.records import BOOK, SLEEVES, Blotter, Books, Guard, Record, Role


@compiled(_nrt=False)
def _advance(
    variant: Variant, market: Market, account: Account, leg: Leg, terms: Array
) -> tuple[Account, Leg, StepResult]:
    return advance(variant, market, account, leg, False, terms)


@rule
def _settle(market: Market, blotter: Blotter, at: int, sleeve: int, books: Books) -> None:
    """Carry out the decision made at the last close."""
    arrival = blotter.arrivals[at]
    holding, ledger = books.holdings[arrival.account, sleeve], books.ledgers[arrival.account]
    step = blotter.steps[arrival.row - 1, sleeve]
    before, held = load_single(ledger, sleeve)
    if arrival.time // DAY_NS != holding.day:
        holding.day, holding.day_equity, holding.halted = arrival.time // DAY_NS, before.equity, 0
    rules = market.rules[arrival.symbol]
    leg = new_leg(arrival.symbol, arrival.row - 1, holding.target, held)
    account, leg, receipt = _advance(blotter.variant, market, before, leg, blotter.terms[sleeve, :, :, arrival.row - 1])
    sum_rewards(market, blotter.terms[sleeve], arrival.row - 1, arrival.row, blotter.rewards[sleeve])
    position, order, exit_ = leg.position, leg.trade.fill, leg.exit
    store_single(account, position, ledger, sleeve)

    factor = price_factor(blotter.variant, market, rules, arrival.row)
    step.settled, step.fill_units, step.fill_price = 1, order.units * factor, order.price / factor
    step.cost, step.gain = total_costs(leg), math.log(max(account.equity / before.equity, RUIN_FLOOR))
    if is_on(Group.BROKER, blotter.variant, rules):
        step.gain -= math.log1p(market.extras[arrival.row].interest)
    holding.ended = receipt.terminated
    holding.gain += step.gain
    holding.cost += step.cost / before.equity
    if sleeve == BOOK:
        bar = market.bars[arrival.row - 1]
        exposure = abs(bar.close) * rules.multiplier / before.equity if rules.sized_in_units else 1.0
        holding.move += bar.scale * exposure / rules.position_scale
        if (
            must_wait(blotter.variant, market, rules, arrival.row - 1) or order.unfilled > 0.0
        ) and holding.target != position.target:
            holding.blend = position.target  # its order did not fill, so the next decision must place it again
        ends = leg.event.fill.reason == Reason.SESSION_END  # at the close before
        write_fill(leg.event, arrival.row - ends, 0, blotter.trades[at, 0])
        write_fill(leg.trade, arrival.row, 0, blotter.trades[at, 1])
        write_fill(exit_, arrival.row, 0, blotter.trades[at, 2])
    elif books.sleeves[sleeve].role == Role.PRODUCTION:
        blotter.steps[arrival.row, BOOK].earned = step.gain


@rule
def _nearest(choices: Array, action: float) -> int:
    best = 0
    for at in range(choices.size):
        best = at if abs(choices[at] - action) < abs(choices[best] - action) else best
    return best


@rule
def _explore(action: float, choices: Array, draw: float, rate: float) -> tuple[float, float]:
    """The action taken and its probability. A continuous one counts as the choice that it is nearest to."""
    best = _nearest(choices, action)
    taken = min(int(draw / rate * choices.size), choices.size - 1) if draw < rate else best
    return (choices[taken] if draw < rate else action), rate / choices.size + (1.0 - rate) * (taken == best)


@rule
def _guarded(
    target: float, current: float, equity: float, arrival: Record, limits: Record, holding: Record
) -> tuple[float, int]:
    """What the guardrails leave of a target, and which of them acted."""
    guard = Guard.NONE
    if abs(target) > limits.max_position:
        target, guard = math.copysign(limits.max_position, target), Guard.MAX_POSITION
    if arrival.stale:
        target, guard = min(max(target, min(current, 0.0)), max(current, 0.0)), Guard.STALE
    if limits.daily_loss > 0.0 and (holding.halted or equity <= holding.day_equity * (1 - limits.daily_loss)):
        target, guard, holding.halted = 0.0, Guard.DAILY_LOSS, 1
    if holding.ended:
        target, guard = 0.0, Guard.ENDED
    return target, guard


@rule
def _commit(
    target: float, rules: Rules, arrival: Record, sleeve: int, limits: Record, books: Books, step: Record
) -> None:
    """Pass a sleeve's target through the guardrails, and leave it for the next bar."""
    holding = books.holdings[arrival.account, sleeve]
    account, position = load_single(books.ledgers[arrival.account], sleeve)
    target, step.guard = _guarded(target, position.target, account.equity, arrival, limits, holding)
    holding.target = target if changes_target(target, position.target, rules.no_trade_band) else position.target
    step.decided, step.target, step.equity, step.units = 1, holding.target, account.equity, position.units


@rule
def _open(equity: float, arrival: Record, sleeve: int, books: Books) -> None:
    holding = books.holdings[arrival.account, sleeve]
    holding.started, holding.ended, holding.day, holding.day_equity = 1, equity <= 0.0, arrival.time // DAY_NS, equity
    store_single(opening_account(equity), flat_position(), books.ledgers[arrival.account], sleeve)


@rule
def _blend(rules: Rules, holdings: Array, sleeves: Array) -> float:
    """The book's target. Written as a departure from production's, so that it is exactly that while all agree."""
    base, departure = 0.0, 0.0
    for at in range(SLEEVES):
        base = holdings[at].target if sleeves[at].role == Role.PRODUCTION else base
    for at in range(SLEEVES):
        departure += sleeves[at].share * (holdings[at].target - base)
    if rules.sized_in_units and rules.lot_size > 0.0:
        # The engine rounds toward zero, which would let 2% of the capital close a position of one lot.
        departure = round(departure / rules.lot_size) * rules.lot_size
    return base + departure


@rule
def _drift(unit_value: float, holdings: Array, ledger: Array, sleeves: Array) -> float:
    """How far prices have carried the sleeves that place no order from their targets, weighted by their shares."""
    drift = 0.0
    for at in range(SLEEVES):
        account, position = load_single(ledger, at)
        if holdings[at].target == position.target and account.equity > 0.0:
            drift += sleeves[at].share * (position.units * unit_value / account.equity - position.target)
    return drift


@rule
def _commit_book(price: float, rules: Rules, arrival: Record, limits: Record, books: Books, step: Record) -> None:
    """Order when the blend changes. An order sizes the whole book anew, so it carries over the other sleeves' drift:
    or else the smallest share would rebalance everyone's capital. `price` is the close, over any leverage."""
    holdings, ledger = books.holdings[arrival.account], books.ledgers[arrival.account]
    holding, (account, position) = holdings[BOOK], load_single(ledger, BOOK)
    current = holding.blend if position.target != 0.0 else 0.0  # a stop may have closed it
    blend, unit_value = _blend(rules, holdings, books.sleeves), price * rules.multiplier
    blend, step.guard = _guarded(blend, current, account.equity, arrival, limits, holding)
    target = blend if blend != current or blend == 0.0 else position.target
    if blend != current and blend != 0.0 and not rules.sized_in_units:
        drift = _drift(unit_value, holdings, ledger, books.sleeves)
        target = min(max(blend + drift, -limits.max_position), limits.max_position)
        if drift != 0.0 and abs(target * account.equity / unit_value - position.units) < rules.lot_size:
            target, blend = position.target, current  # the engine's rounding would make it a whole lot
    holding.target, holding.blend = target, blend
    step.decided, step.target, step.equity, step.units = 1, target, account.equity, position.units


@compiled(_nrt=False)
def trade(
    markets: tuple[Market, ...],
    networks: tuple[Network, ...],
    scratch: Array,
    limits: Record,
    blotter: Blotter,
    start: int,
    books: Books,
) -> int:
    """Trade the arrivals from `start`, until a gate is breached or something is due. Returns where to go on from."""
    clock, sleeves = books.clock[0], books.sleeves
    for at in range(start, blotter.arrivals.size):
        arrival = blotter.arrivals[at]
        holdings, ledger, row = books.holdings[arrival.account], books.ledgers[arrival.account], arrival.row
        rules, book_rules = markets[0].rules[arrival.symbol], markets[BOOK].rules[arrival.symbol]
        if arrival.time > clock.time:
            if clock.open and finish_tick(books, limits):
                return at
            clock.time, clock.open = arrival.time, 1
        if not holdings[BOOK].started:
            _open(rules.cash, arrival, BOOK, books)
        elif holdings[BOOK].time < arrival.time:
            for sleeve in range(SLEEVES + 1):
                if holdings[sleeve].started and not holdings[sleeve].ended:
                    _settle(markets[sleeve], blotter, at, sleeve, books)
        holdings[BOOK].time = arrival.time
        if arrival.alone and clock.open and finish_tick(books, limits):
            return at

        guard = Guard.NONE
        for sleeve in range(SLEEVES):
            if sleeves[sleeve].role == Role.VACANT:
                continue
            if not holdings[sleeve].started:
                _open(load_single(ledger, BOOK)[0].equity, arrival, sleeve, books)
            step, (account, position) = blotter.steps[row, sleeve], load_single(ledger, sleeve)
            market, variant = markets[sleeve], blotter.variant
            now = Snapshot(account, position, rules, market.bars[row], True)
            observe_account(variant, now, blotter.accounts[row, sleeve], 0)
            memory = books.memories[arrival.account, sleeve]
            action = act(variant, market, rules, row, account, position, networks[sleeve], scratch, memory)
            undecided, probability = math.isnan(action), 1.0
            if sleeves[sleeve].role == Role.EXPLORER and not undecided:
                action, probability = _explore(action, blotter.choices, arrival.draw, limits.explore_rate)
            step.action, step.probability = action, probability
            step.version, step.role, step.share = sleeves[sleeve].version, sleeves[sleeve].role, sleeves[sleeve].share
            target = 0.0 if undecided else decode(market, rules, step.action)
            _commit(target, rules, arrival, sleeve, limits, books, step)
            step.guard = Guard.UNDECIDED if undecided else step.guard
            guard = step.guard if step.role == Role.PRODUCTION else guard
        step = blotter.steps[row, BOOK]
        price = markets[0].bars[row].close / (leverage(blotter.variant, markets[0], rules, row) or 1.0)
        _commit_book(price, book_rules, arrival, limits, books, step)
        step.guard = max(step.guard, guard)
        step.units *= price_factor(blotter.variant, markets[0], rules, row)
    return blotter.arrivals.size
