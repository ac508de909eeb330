"""Each sleeve's running record, and the gates that it must keep passing."""

import math

from tradesim.compiler.jit import compiled, rule
from tradesim_agents.online.book.records import BOOK, SLEEVES, Books, Gate, Record, Role

VOLATILITY_BARS = 250


@rule
def _judge(sleeve: Record, move: float, limits: Record) -> None:
    """Look for harm, in the order risk, return, cost. Only the first applies once a rollout is over."""
    bars = max(sleeve.bars, limits.stage_bars)
    allowed = limits.shortfall * move * math.sqrt(bars)
    for gate, value, threshold in (
        (Gate.RISK, sleeve.peak - sleeve.growth, limits.drawdown * move),
        (Gate.RETURN, -sleeve.growth, allowed),
        (Gate.RETURN_AGAINST_PRODUCTION, -sleeve.lead, math.sqrt(2.0) * allowed),  # two policies' luck adds up
        # A share that rose after a lucky start makes the fall cost more than the lag shows.
        (Gate.CAPITAL, sleeve.harm, 1.25 * allowed * sleeve.cap),
        (Gate.COST, sleeve.cost, limits.cost * move * bars),
    ):
        if value > threshold and (gate == Gate.RISK or sleeve.role == Role.CANARY):
            sleeve.breach, sleeve.value, sleeve.threshold = gate, value, threshold
            break


@compiled(_nrt=False)
def finish_tick(books: Books, limits: Record) -> bool:
    """Add up the symbols, in their own order and not that of arrival. Returns whether the kernel must stop."""
    clock, holdings = books.clock[0], books.holdings
    clock.open, clock.ticks = 0, clock.ticks + 1
    count, moved, move, benchmark = 0, 0, 0.0, 0.0
    for accounts in holdings:
        book = accounts[BOOK]
        count, moved, move = count + book.started, moved + (book.move > 0.0), move + book.move
        book.move = book.gain = book.cost = 0.0
        for at in range(SLEEVES):
            benchmark += accounts[at].gain if books.sleeves[at].role == Role.PRODUCTION else 0.0
    if move > 0.0:
        memory = min(max(clock.ticks - 1, 1), VOLATILITY_BARS) if clock.move > 0.0 else 1
        clock.move += (move / moved - clock.move) / memory  # a symbol with no bar at this time has not stood still

    stop, keep = clock.ticks >= clock.due, 1.0 - 1.0 / limits.stage_bars
    for at in range(SLEEVES):
        sleeve, gain, cost = books.sleeves[at], 0.0, 0.0
        for accounts in holdings:
            gain, cost = gain + accounts[at].gain, cost + accounts[at].cost
            accounts[at].gain = accounts[at].cost = 0.0
        if sleeve.role != Role.VACANT and sleeve.role != Role.EXPLORER and count:
            lead = (gain - benchmark) / count
            sleeve.bars += 1
            sleeve.growth, sleeve.cost = sleeve.growth + gain / count, sleeve.cost + cost / count
            sleeve.peak, sleeve.lead = max(sleeve.peak, sleeve.growth), sleeve.lead + lead
            sleeve.harm -= sleeve.share * lead
            sleeve.recent_weight = keep * sleeve.recent_weight + 1.0
            sleeve.recent_growth = keep * sleeve.recent_growth + gain / count
            sleeve.recent_lead = keep * sleeve.recent_lead + lead
            sleeve.recent_square = keep * sleeve.recent_square + lead * lead
            if limits.gated:
                _judge(sleeve, clock.move, limits)
            stop = stop or sleeve.breach != Gate.NONE
    return stop and limits.gated != 0
