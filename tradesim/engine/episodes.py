"""One env's share of a batch step: decode, trade, autoreset and observe. A launcher only chooses `env`."""

from tradesim.compiler.jit import index, rule
from tradesim.engine.legs import flat, leg_of
from tradesim.engine.observation import Standing, decode, is_action, observe
from tradesim.engine.reward import TERMS, has_failed
from tradesim.engine.step import Receipt, advance, load, opening_account, store, store_followed
from tradesim.engine.types import (
    Account,
    Array,
    Autoreset,
    Cursor,
    Fault,
    Flag,
    Market,
    Moment,
    Output,
    Position,
    Request,
    State,
    Value,
    Variant,
)

_TERMS = len(TERMS)


@rule
def _mix(x: int) -> int:
    """A 32-bit hash. No product passes 63 bits, so Python, the CPU and the GPU get the same value."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)


@rule
def _draw(cursor: Array, env: int, count: int) -> int:
    """The env's next random integer below `count`. A float could round up to `count`; integers cannot."""
    cursor[env, Cursor.DRAWS] += 1
    bits = _mix(
        _mix((cursor[env, Cursor.DRAWS] + cursor[env, Cursor.KEY_LOW]) & 0xFFFFFFFF) ^ cursor[env, Cursor.KEY_HIGH]
    )
    return (bits * count) >> 32


@rule
def _publish(
    variant: Variant, env: int, market: Market, account: Account, position: Position, state: State, out: Output
) -> None:
    rules, row = market.rules[index(state.cursor[env, Cursor.SYMBOL])], index(state.cursor[env, Cursor.ROW])
    store_followed(variant, account, position, state.ledger, env)
    now = Standing(account, position, rules, market.bars[row], True)
    observe(variant, market, row, now, out.observations[Moment.CURRENT, env])
    out.values[Value.EQUITY, env] = account.equity
    out.values[Value.POSITION, env] = position.target


@rule
def begin(env: int, market: Market, spans: Array, staggered: bool, cursor: Array) -> Account:
    span = spans[_draw(cursor, env, spans.size)]
    rules = market.rules[span.symbol]
    row = span.first + _draw(cursor, env, span.starts)
    length = 1 + _draw(cursor, env, rules.episode_bars) if staggered else rules.episode_bars
    cursor[env, Cursor.ROW] = row
    cursor[env, Cursor.STOP] = min(row + length, span.last)
    cursor[env, Cursor.SYMBOL] = span.symbol
    cursor[env, Cursor.ENDED] = 0
    return opening_account(rules.cash)


@rule
def reset_env(
    variant: Variant, env: int, market: Market, spans: Array, requests: Array, state: State, out: Output
) -> None:
    if requests[env] != Request.KEEP:
        account = begin(env, market, spans, requests[env] == Request.RESTART_STAGGERED, state.cursor)
        store(account, flat(), state.ledger, env)
        _publish(variant, env, market, account, flat(), state, out)


@rule
def fault(env: int, market: Market, autoreset: int, actions: Array, cursor: Array) -> Fault:
    if autoreset != Autoreset.SAME_STEP and cursor[env, Cursor.ENDED]:  # an env that is restarting takes no action
        return Fault.NEEDS_RESET if autoreset == Autoreset.DISABLED else Fault.NONE
    return Fault.NONE if is_action(market, market.rules[0], actions[env]) else Fault.BAD_ACTION


@rule
def step_env(
    variant: Variant, env: int, market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output
) -> None:
    """All of the step but the reward's last arithmetic, which the launcher leaves to `pay`."""
    cursor, (account, position) = state.cursor, load(state.ledger, env)
    receipt, truncated = Receipt(False, 0.0), False
    problem = fault(env, market, autoreset, actions, cursor)
    report(env, problem, out)

    restart = autoreset == Autoreset.NEXT_STEP and cursor[env, Cursor.ENDED] != 0
    if cursor[env, Cursor.ENDED]:
        earn_nothing(env, out)
    else:
        symbol, row = index(cursor[env, Cursor.SYMBOL]), index(cursor[env, Cursor.ROW])
        rules = market.rules[symbol]
        target = decode(market, rules, actions[env]) if problem == Fault.NONE else position.target
        last, leg = row + 1 == cursor[env, Cursor.STOP], leg_of(symbol, row, target, position)
        account, leg, receipt = advance(variant, market, account, leg, last, out.terms[:, :, env])
        position, truncated = leg.position, last and not receipt.terminated
        cursor[env, Cursor.ROW] = row + 1
        check_reward(variant, env, out)
        if receipt.terminated or truncated:
            cursor[env, Cursor.ENDED] = 1
            restart = autoreset == Autoreset.SAME_STEP
            now = Standing(account, position, rules, market.bars[row + 1], True)
            observe(variant, market, row + 1, now, out.observations[Moment.FINAL, env])
            out.values[Value.FINAL_EQUITY, env] = account.equity
            out.values[Value.FINAL_POSITION, env] = position.target
    if restart:
        account, position = begin(env, market, spans, False, cursor), flat()

    _publish(variant, env, market, account, position, state, out)
    flag(env, receipt, truncated, out)


@rule
def report(env: int, problem: Fault, out: Output) -> None:
    """A kernel cannot raise. The position is held, and the host raises when it next looks."""
    if problem != Fault.NONE:
        out.fault[1] = env
        out.fault[0] = problem


@rule
def check_reward(variant: Variant, env: int, out: Output) -> None:
    if has_failed(variant, out.terms[:, :, env]):
        report(env, Fault.BAD_REWARD, out)


@rule
def earn_nothing(env: int, out: Output) -> None:
    for term in range(_TERMS):
        out.terms[0, term, env] = out.terms[1, term, env] = 0.0


@rule
def flag(env: int, receipt: Receipt, truncated: bool, out: Output) -> None:
    out.values[Value.SHORTFALL, env] = receipt.shortfall
    out.flags[Flag.TERMINATED, env] = receipt.terminated
    out.flags[Flag.TRUNCATED, env] = truncated
    out.flags[Flag.DONE, env] = receipt.terminated or truncated
