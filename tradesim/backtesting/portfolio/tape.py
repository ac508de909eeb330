"""The kernel that plays a portfolio's episode, and what it writes down."""

from functools import cache
from typing import Any, NamedTuple

from tradesim.backtesting.episode import MAX_EQUITY, Tally, tally_unfilled
from tradesim.backtesting.track import enter
from tradesim.compiler.jit import compiled, index, rule
from tradesim.engine.legs import Fill, Reason, keeps_segment
from tradesim.engine.portfolio.ledger import load_account, load_leg
from tradesim.engine.portfolio.observation import observe_legs
from tradesim.engine.portfolio.step import Outcome, advancing
from tradesim.engine.types import Array, Market, Variant


class Sums(NamedTuple):
    """Of one leg, so far."""

    cash: float  # that it has brought the account
    opened_at: float  # its profit as its segment began
    fees: float
    slippage: float
    financing: float
    turnover: float
    fills: int
    trades: int
    closed: int
    won: int
    delisted: int  # 1 if it was sold because its bars ended


class Tape(NamedTuple):
    equity: Array  # (slots,) at each close
    decisions: Array  # (slots − 1, symbols) as asked for; NaN where there was none
    terms: Array  # (planes, terms, slots − 1)
    units: Array  # (slots, symbols) at each close
    paid: Array  # (slots,)
    turnover: Array  # (slots,) the value traded, over the equity before
    sums: Array  # (symbols,) Sums
    totals: Array  # (Tally,)
    ledger: Array
    # Fills are kept only when they are asked for, by playing again: there may be one for every symbol and bar.
    entries: Array  # Entry, by symbol. Their steps are rows of the panel
    firsts: Array  # (symbols,) where each symbol's entries begin
    financing: Array  # (rows, 2)


@rule
def _note_fill(market: Market, fill: Fill, outcome: Outcome, target: float, tape: Tape, step: int, row: int) -> None:
    symbol = outcome.leg.decision.symbol
    sums = tape.sums[symbol]
    turnover = abs(fill.units * fill.price) * market.rules[symbol].multiplier / load_account(tape.ledger).equity
    sums.fees, sums.slippage, sums.turnover = (
        sums.fees + fill.fee,
        sums.slippage + fill.slippage,
        sums.turnover + turnover,
    )
    tape.paid[step] += fill.fee + fill.slippage
    tape.turnover[step] += turnover
    if not keeps_segment(fill.reason):
        profit, was_held = sums.cash + fill.boundary, fill.closed.units != 0.0
        sums.trades, sums.closed = sums.trades + (fill.held != 0.0), sums.closed + was_held
        sums.won, sums.opened_at = sums.won + (was_held and profit > sums.opened_at), profit
        sums.delisted = fill.reason == Reason.DELISTED
    if tape.entries.size:
        entry = tape.entries[tape.firsts[symbol] + sums.fills]
        enter(fill, row, target, entry)
        entry.boundary += sums.cash
    sums.fills += 1
    tape.totals[Tally.FILLS] += 1


@rule
def _note_early_end(market: Market, outcome: Outcome, tape: Tape, step: int, first: int) -> None:
    """The leg was sold at its last close, though only now is that known."""
    (symbol, row, _), sale = outcome.leg.decision, outcome.leg.event
    while step > 0 and market.rows[first + step - 1, symbol] == row:
        step -= 1
        tape.units[step, symbol] = 0.0
        tape.equity[step] -= sale.fee + sale.slippage
    _note_fill(market, sale, outcome, 0.0, tape, step, row)


@rule
def _note(market: Market, outcome: Outcome, notes: tuple[Tape, int, int]) -> None:
    (tape, step, first), leg = notes, outcome.leg
    if leg.event.reason == Reason.SESSION_END:
        _note_early_end(market, outcome, tape, step, first)
    elif leg.event.reason != Reason.NONE:
        _note_fill(market, leg.event, outcome, leg.event.closed.target, tape, step, leg.decision.row + 1)
    if leg.order.reason != Reason.NONE:
        _note_fill(market, leg.order, outcome, leg.decision.target, tape, step, leg.decision.row + 1)
    if leg.exit.reason != Reason.NONE:
        _note_fill(market, leg.exit, outcome, 0.0, tape, step, leg.decision.row + 1)
    tally_unfilled(leg.order, tape.totals)
    sums = tape.sums[leg.decision.symbol]
    sums.cash += outcome.cash
    if leg.carry != 0.0 or leg.funding != 0.0:
        sums.financing += leg.carry + leg.funding
        tape.paid[step] += leg.carry + leg.funding
        if tape.financing.size:
            tape.financing[leg.decision.row + 1, 0], tape.financing[leg.decision.row + 1, 1] = leg.carry, leg.funding


_advance = advancing(_note)


@cache
def kernels(variant: Variant) -> tuple[Any, Any]:
    @compiled(variant, _nrt=False)
    def look_at_legs(market: Market, slot: int, decides: bool, ledger: Array, out: Array, weights: Array) -> None:
        observe_legs(variant, market, slot, decides, ledger, out, weights)

    @compiled(variant, _nrt=False)
    def play_legs(market: Market, first: int, steps: tuple[int, int, int], targets: Array, tape: Tape) -> None:
        """`steps` has where to start and stop, and where the episode ends."""
        for count in range(steps[1] - steps[0]):
            step, decision = index(steps[0] + count), tape.decisions[steps[0] + count]
            for symbol in range(decision.size):
                decision[symbol] = targets[count, symbol]
            last, terms = step + 1 == steps[2], tape.terms[:, :, step]
            notes = tape, step + 1, first
            receipt, scale = _advance(variant, market, first + step, decision, True, last, tape.ledger, terms, notes)
            tape.equity[step + 1] = equity = load_account(tape.ledger).equity
            tape.totals[Tally.SCALED] += scale < 0.99
            for symbol in range(decision.size):
                tape.units[step + 1, symbol] = load_leg(tape.ledger, symbol)[0].units
            if receipt.terminated or not equity < MAX_EQUITY:
                tape.totals[Tally.ENDED], tape.totals[Tally.SHORTFALL] = step + 1, receipt.shortfall
                tape.equity[step + 1 :] = equity
                break

    return look_at_legs, play_legs
