"""The compiled loop of paper trading.

Up to four policies each have a seat. A seat trades a notional account at full size, which gives the policy its
observation and the gates its returns. The capital is in the book, one account for each symbol, whose target is the
seats' positions weighted by their shares. So moving capital is an order like any other, and pays like one.

Numba's cache watches only this file outside the tradesim package, so whatever is compiled in must stay here.
"""

import math
from typing import Any

from tradesim.compiling import compiled, rule
from tradesim.engine.legs import Leg, flat, leg_of
from tradesim.engine.observation import decode, observe
from tradesim.engine.orders import changes_target
from tradesim.engine.reward import pay
from tradesim.engine.step import Receipt, advance, is_halted, load, opening_account, store
from tradesim.engine.tables import Account, Array, Market, Rules, Variant
from tradesim.evaluation.replay import enter
from tradesim.market.periods import DAY_NS
from tradesim.policies.network import Network, best_action
from tradesim_agents.online.records import Books, Stretch

SEATS = BOOK = 4  # the book's row comes after the seats'
VACANT, PRODUCTION, EXPLORER, CANARY, FALLBACK = range(5)
ROLES = ("", "production", "explorer", "canary", "fallback")
CLEAR, CAPPED, STALE, DAILY_LOSS, ENDED, UNDECIDED = range(6)
GUARDS = ("", "max_position", "stale", "daily_loss", "ended", "undecided")
SOUND, RISK, RETURN, RETURN_AGAINST_PRODUCTION, CAPITAL, COST = range(6)
GATES = ("", "risk", "return", "return against production", "capital", "cost")
VOLATILITY_BARS = 250
RUIN = 1e-6  # as in `metrics`, which the cache does not watch


Record = Any  # a row of one of the arrays that `records` describes


@compiled(_nrt=False)
def _advance(
    variant: Variant, market: Market, account: Account, leg: Leg, terms: Array
) -> tuple[Account, Leg, Receipt]:
    account, (leg,), receipt = advance(variant, market, account, (leg,), False, terms)
    return account, leg, receipt


@rule
def _settle(market: Market, stretch: Stretch, at: int, seat: int, books: Books) -> None:
    """Carry out the decision made at the last close."""
    visit = stretch.visits[at]
    holding, ledger, step = (
        books.holdings[visit.account, seat],
        books.ledgers[visit.account],
        stretch.steps[visit.row - 1, seat],
    )
    before, held = load(ledger, seat)
    if visit.time // DAY_NS != holding.day:
        holding.day, holding.day_equity, holding.halted = visit.time // DAY_NS, before.equity, 0
    rules = market.rules[visit.symbol]
    leg = leg_of(visit.symbol, visit.row - 1, holding.target, held)
    account, leg, receipt = _advance(stretch.variant, market, before, leg, stretch.terms[seat, :, :, visit.row - 1])
    pay(market, stretch.terms[seat], visit.row - 1, visit.row, stretch.rewards[seat])
    position, order, exit_ = leg.position, leg.order, leg.exit
    store(account, position, ledger, seat)

    step.settled, step.fill_units, step.fill_price = 1, order.units, order.price
    step.cost = order.fee + order.slippage + exit_.fee + exit_.slippage + leg.carry + leg.funding
    step.gain = math.log(max(account.equity / before.equity, RUIN))
    holding.ended = receipt.terminated
    holding.gain += step.gain
    holding.cost += step.cost / before.equity
    if seat == BOOK:
        bar = market.bars[visit.row - 1]
        exposure = abs(bar.close) * rules.multiplier / before.equity if rules.sized_in_units else 1.0
        holding.move += bar.scale * exposure / rules.position_scale
        if is_halted(stretch.variant, market, rules, visit.row) and holding.target != position.target:
            holding.blend = position.target  # its order did not fill, so the next decision must place it again
        enter(order, visit.row, holding.target, stretch.trades[at, 0])
        enter(exit_, visit.row, 0.0, stretch.trades[at, 1])
    elif books.seats[seat].role == PRODUCTION:
        stretch.steps[visit.row, BOOK].earned = step.gain


@rule
def _judge(seat: Record, move: float, limits: Record) -> None:
    """Look for harm, in the order risk, return, cost. Only the first applies once a rollout is over."""
    bars = max(seat.bars, limits.stage_bars)
    allowed = limits.shortfall * move * math.sqrt(bars)
    for gate, value, threshold in (
        (RISK, seat.peak - seat.growth, limits.drawdown * move),
        (RETURN, -seat.growth, allowed),
        (RETURN_AGAINST_PRODUCTION, -seat.lead, math.sqrt(2.0) * allowed),  # two policies' luck adds up
        # A share that rose after a lucky start makes the fall cost more than the lag shows.
        (CAPITAL, seat.harm, 1.25 * allowed * seat.cap),
        (COST, seat.cost, limits.cost * move * bars),
    ):
        if value > threshold and (gate == RISK or seat.role == CANARY):
            seat.breach, seat.value, seat.threshold = gate, value, threshold
            break


@compiled(_nrt=False)
def _finish_tick(books: Books, limits: Record) -> bool:
    """Add up the symbols, in their own order and not that of arrival. Returns whether the kernel must stop."""
    clock, holdings = books.clock[0], books.holdings
    clock.open, clock.ticks = 0, clock.ticks + 1
    count, moved, move, benchmark = 0, 0, 0.0, 0.0
    for own in holdings:
        count, moved, move = count + own[BOOK].started, moved + (own[BOOK].move > 0.0), move + own[BOOK].move
        own[BOOK].move = own[BOOK].gain = own[BOOK].cost = 0.0
        for at in range(SEATS):
            benchmark += own[at].gain if books.seats[at].role == PRODUCTION else 0.0
    if move > 0.0:
        memory = min(max(clock.ticks - 1, 1), VOLATILITY_BARS) if clock.move > 0.0 else 1
        clock.move += (move / moved - clock.move) / memory  # a symbol with no bar at this time has not stood still

    stop, keep = clock.ticks >= clock.due, 1.0 - 1.0 / limits.stage_bars
    for at in range(SEATS):
        seat, gain, cost = books.seats[at], 0.0, 0.0
        for own in holdings:
            gain, cost = gain + own[at].gain, cost + own[at].cost
            own[at].gain = own[at].cost = 0.0
        if seat.role != VACANT and seat.role != EXPLORER and count:
            lead = (gain - benchmark) / count
            seat.bars, seat.growth, seat.cost = seat.bars + 1, seat.growth + gain / count, seat.cost + cost / count
            seat.peak, seat.lead = max(seat.peak, seat.growth), seat.lead + lead
            seat.harm -= seat.share * lead
            seat.recent_weight = keep * seat.recent_weight + 1.0
            seat.recent_growth = keep * seat.recent_growth + gain / count
            seat.recent_lead = keep * seat.recent_lead + lead
            seat.recent_square = keep * seat.recent_square + lead * lead
            if limits.gated:
                _judge(seat, clock.move, limits)
            stop = stop or seat.breach != SOUND
    return stop and limits.gated != 0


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
    target: float, current: float, equity: float, visit: Record, limits: Record, holding: Record
) -> tuple[float, int]:
    """What the guardrails leave of a target, and which of them acted."""
    guard = CLEAR
    if abs(target) > limits.max_position:
        target, guard = math.copysign(limits.max_position, target), CAPPED
    if visit.stale:
        target, guard = min(max(target, min(current, 0.0)), max(current, 0.0)), STALE
    if limits.daily_loss > 0.0 and (holding.halted or equity <= holding.day_equity * (1 - limits.daily_loss)):
        target, guard, holding.halted = 0.0, DAILY_LOSS, 1
    if holding.ended:
        target, guard = 0.0, ENDED
    return target, guard


@rule
def _commit(target: float, rules: Rules, visit: Record, seat: int, limits: Record, books: Books, step: Record) -> None:
    """Pass a seat's target through the guardrails, and leave it for the next bar."""
    holding = books.holdings[visit.account, seat]
    account, position = load(books.ledgers[visit.account], seat)
    target, step.guard = _guarded(target, position.target, account.equity, visit, limits, holding)
    holding.target = target if changes_target(target, position.target, rules) else position.target
    step.decided, step.target, step.equity, step.units = 1, holding.target, account.equity, position.units


@rule
def _open(equity: float, visit: Record, seat: int, books: Books) -> None:
    holding = books.holdings[visit.account, seat]
    holding.started, holding.ended, holding.day, holding.day_equity = 1, equity <= 0.0, visit.time // DAY_NS, equity
    store(opening_account(equity), flat(), books.ledgers[visit.account], seat)


@rule
def _blend(rules: Rules, holdings: Array, seats: Array) -> float:
    """The book's target. Written as a departure from production's, so that it is exactly that while all agree."""
    base, departure = 0.0, 0.0
    for at in range(SEATS):
        base = holdings[at].target if seats[at].role == PRODUCTION else base
    for at in range(SEATS):
        departure += seats[at].share * (holdings[at].target - base)
    if rules.sized_in_units and rules.lot_size > 0.0:
        # The engine rounds toward zero, which would let 2% of the capital close a position of one lot.
        departure = round(departure / rules.lot_size) * rules.lot_size
    return base + departure


@rule
def _drift(unit_value: float, holdings: Array, ledger: Array, seats: Array) -> float:
    """How far prices have carried the seats that place no order from their targets, weighted by their shares."""
    drift = 0.0
    for at in range(SEATS):
        account, position = load(ledger, at)
        if holdings[at].target == position.target and account.equity > 0.0:
            drift += seats[at].share * (position.units * unit_value / account.equity - position.target)
    return drift


@rule
def _commit_book(close: float, rules: Rules, visit: Record, limits: Record, books: Books, step: Record) -> None:
    """Order when the blend changes. An order sizes the whole book anew, so it carries over the other seats' drift:
    or else the smallest share would rebalance everyone's capital."""
    holdings, ledger, unit_value = books.holdings[visit.account], books.ledgers[visit.account], close * rules.multiplier
    holding, (account, position) = holdings[BOOK], load(ledger, BOOK)
    current = holding.blend if position.target != 0.0 else 0.0  # a stop may have closed it
    blend, step.guard = _guarded(_blend(rules, holdings, books.seats), current, account.equity, visit, limits, holding)
    target = blend if blend != current or blend == 0.0 else position.target
    if blend != current and blend != 0.0 and not rules.sized_in_units:
        drift = _drift(unit_value, holdings, ledger, books.seats)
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
    stretch: Stretch,
    start: int,
    books: Books,
) -> int:
    """Trade the visits from `start`, until a gate is breached or something is due. Returns where to go on from."""
    clock, seats = books.clock[0], books.seats
    for at in range(start, stretch.visits.size):
        visit = stretch.visits[at]
        holdings, ledger, steps = books.holdings[visit.account], books.ledgers[visit.account], stretch.steps[visit.row]
        rules, book_rules = markets[0].rules[visit.symbol], markets[BOOK].rules[visit.symbol]
        if visit.time > clock.time:
            if clock.open and _finish_tick(books, limits):
                return at
            clock.time, clock.open = visit.time, 1
        if not holdings[BOOK].started:
            _open(rules.cash, visit, BOOK, books)
        elif holdings[BOOK].time < visit.time:
            for seat in range(SEATS + 1):
                if holdings[seat].started and not holdings[seat].ended:
                    _settle(markets[seat], stretch, at, seat, books)
        holdings[BOOK].time = visit.time
        if visit.alone and clock.open and _finish_tick(books, limits):
            return at

        guard = CLEAR
        for seat in range(SEATS):
            if seats[seat].role == VACANT:
                continue
            if not holdings[seat].started:
                _open(load(ledger, BOOK)[0].equity, visit, seat, books)
            step, (account, position) = steps[seat], load(ledger, seat)
            observe(stretch.variant, markets[seat], rules, visit.row, account, position, scratch[0])
            for feature in range(stretch.accounts.shape[2]):
                stretch.accounts[visit.row, seat, feature] = scratch[0, networks[seat].position_at + feature]
            step.action, step.probability = best_action(networks[seat], scratch), 1.0
            undecided = math.isnan(step.action)
            if seats[seat].role == EXPLORER and not undecided:
                step.action, step.probability = _explore(step.action, stretch.choices, visit.draw, limits.explore_rate)
            step.version, step.role, step.share = seats[seat].version, seats[seat].role, seats[seat].share
            target = 0.0 if undecided else decode(markets[seat], rules, step.action)
            _commit(target, rules, visit, seat, limits, books, step)
            step.guard = UNDECIDED if undecided else step.guard
            guard = step.guard if step.role == PRODUCTION else guard
        _commit_book(markets[0].bars[visit.row].close, book_rules, visit, limits, books, steps[BOOK])
        steps[BOOK].guard = max(steps[BOOK].guard, guard)
    return stretch.visits.size
