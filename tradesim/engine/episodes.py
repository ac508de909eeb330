"""One env's share of a batch step: decode, trade, autoreset and observe. A launcher only chooses `env`."""

from tradesim.compiling import index, rule
from tradesim.engine import tables as t
from tradesim.engine.observation import decode, is_action, observe
from tradesim.engine.reward import Terms, total
from tradesim.engine.step import advance, flat, load, opening_account, store
from tradesim.engine.tables import Account, Array, Market, Output, Position, State

# What `reset_env` is asked to do.
KEEP, RESTART, RESTART_STAGGERED = range(3)


@rule
def _mix(x: int) -> int:
    """A 32-bit hash. No product passes 63 bits, so Python, the CPU and the GPU get the same value."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)


@rule
def _draw(cursor: Array, env: int, count: int) -> int:
    """The env's next random integer below `count`. A float could round up to `count`; integers cannot."""
    cursor[env, t.DRAWS] += 1
    bits = _mix(_mix((cursor[env, t.DRAWS] + cursor[env, t.KEY_LOW]) & 0xFFFFFFFF) ^ cursor[env, t.KEY_HIGH])
    return (bits * count) >> 32


@rule
def _publish(env: int, market: Market, account: Account, position: Position, state: State, out: Output) -> None:
    rules = market.rules[index(state.cursor[env, t.SYMBOL])]
    store(account, position, state.ledger, env)
    observe(market, rules, index(state.cursor[env, t.ROW]), account, position, out.observations[t.CURRENT, env])
    out.values[t.EQUITY, env] = account.equity
    out.values[t.POSITION, env] = position.target


@rule
def _begin(env: int, market: Market, spans: Array, staggered: bool, cursor: Array) -> Account:
    span = spans[_draw(cursor, env, spans.size)]
    rules = market.rules[span.symbol]
    row = span.first + _draw(cursor, env, span.starts)
    length = 1 + _draw(cursor, env, rules.episode_bars) if staggered else rules.episode_bars
    cursor[env, t.ROW] = row
    cursor[env, t.STOP] = min(row + length, span.last)
    cursor[env, t.SYMBOL] = span.symbol
    cursor[env, t.ENDED] = 0
    return opening_account(rules)


@rule
def reset_env(env: int, market: Market, spans: Array, requests: Array, state: State, out: Output) -> None:
    if requests[env] != KEEP:
        account = _begin(env, market, spans, requests[env] == RESTART_STAGGERED, state.cursor)
        _publish(env, market, account, flat(), state, out)


@rule
def fault(env: int, market: Market, autoreset: int, actions: Array, cursor: Array) -> int:
    if autoreset == t.NO_AUTORESET and cursor[env, t.ENDED]:
        return t.NEEDS_RESET
    return t.NO_FAULT if is_action(market, market.rules[0], actions[env]) else t.BAD_ACTION


@rule
def move_env(env: int, market: Market, spans: Array, autoreset: int, actions: Array, state: State, out: Output) -> None:
    """All of the step but the reward's last arithmetic, which `pay_env` then does."""
    cursor = state.cursor
    account, position = load(state.ledger, env)
    terms, shortfall, terminated, truncated = Terms(0.0, 0.0, 0.0), 0.0, False, False
    problem = fault(env, market, autoreset, actions, cursor)
    if problem != t.NO_FAULT:
        # A kernel cannot raise. The position is held, and the host raises when it next looks.
        out.fault[1] = env
        out.fault[0] = problem

    restart = autoreset == t.NEXT_STEP and cursor[env, t.ENDED] != 0
    if not cursor[env, t.ENDED]:
        rules, row = market.rules[index(cursor[env, t.SYMBOL])], index(cursor[env, t.ROW])
        target = decode(market, rules, actions[env]) if problem == t.NO_FAULT else position.target
        last = row + 1 == cursor[env, t.STOP]
        account, position, receipt = advance(market, rules, row, target, last, account, position)
        terms, shortfall, terminated = receipt.terms, receipt.shortfall, receipt.terminated
        truncated = last and not terminated
        cursor[env, t.ROW] = row + 1
        if terminated or truncated:
            cursor[env, t.ENDED] = 1
            restart = autoreset == t.SAME_STEP
            observe(market, rules, row + 1, account, position, out.observations[t.FINAL, env])
            out.values[t.FINAL_EQUITY, env] = account.equity
            out.values[t.FINAL_POSITION, env] = position.target
    if restart:
        account, position = _begin(env, market, spans, False, cursor), flat()

    _publish(env, market, account, position, state, out)
    out.values[t.CLOSED_MOVE, env], out.values[t.BAR_MOVE, env], out.values[t.REWARD, env] = terms
    out.values[t.SHORTFALL, env] = shortfall
    out.flags[t.TERMINATED, env] = terminated
    out.flags[t.TRUNCATED, env] = truncated
    out.flags[t.DONE, env] = terminated or truncated


@rule
def pay_env(env: int, market: Market, out: Output) -> None:
    """Apart from `move_env` so that a CPU can do it for several envs at once. The weights are every symbol's."""
    terms = Terms(out.values[t.CLOSED_MOVE, env], out.values[t.BAR_MOVE, env], out.values[t.REWARD, env])
    out.values[t.REWARD, env] = total(terms, market.rules[0])
