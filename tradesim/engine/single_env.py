"""The env that trades one symbol. During a step, its account and position are held in local variables for speed."""

from tradesim.compiler.jit import index, rule
from tradesim.engine.buffers import Cursor, Moment, Output, State, Value
from tradesim.engine.episodes import AccountKind, make_env_rules
from tradesim.engine.ledger import load_single, store_single, update_single
from tradesim.engine.legs import flat_position, new_leg
from tradesim.engine.observation import Snapshot, decode, is_action, observe
from tradesim.engine.step import advance
from tradesim.engine.types import Account, Array, Market, Position, StepResult, Variant

Books = tuple[Account, Position]


@rule
def _accepts(market: Market, actions: Array, env: int) -> bool:
    return is_action(market, market.rules[0], actions[env])


@rule
def _restart(env: int, account: Account, state: State) -> Books:
    store_single(account, flat_position(), state.ledger, env)
    return account, flat_position()


@rule
def _start_step(env: int, state: State, out: Output) -> Books:
    return load_single(state.ledger, env)


@rule
def _advance(
    variant: Variant,
    env: int,
    market: Market,
    books: Books,
    actions: Array,
    acts: bool,
    is_last: bool,
    state: State,
    out: Output,
) -> tuple[Books, StepResult]:
    """Simulate one bar of env number `env`, and return its new account and position (`books`) and the bar's result.

    It trades towards `actions[env]` if `acts` is true, and otherwise keeps its current target. `is_last` marks the
    episode's final bar.
    """
    account, position = books
    symbol = index(state.cursor[env, Cursor.SYMBOL])
    row = index(state.cursor[env, Cursor.ROW])
    target = decode(market, market.rules[symbol], actions[env]) if acts else position.target
    leg = new_leg(symbol, row, target, position)
    account, leg, result = advance(variant, market, account, leg, is_last, out.terms[:, :, env])
    return (account, leg.position), result


@rule
def _publish(
    variant: Variant, env: int, market: Market, books: Books, is_final: bool, state: State, out: Output
) -> None:
    """Write one env's observation, equity and target position to the output arrays `out`.

    With `is_final`, they go to the separate entries that keep an ended episode's last values. Without it, they go to
    the current entries, and the account and position in `books` are also saved to `state`.
    """
    account, position = books
    rules = market.rules[index(state.cursor[env, Cursor.SYMBOL])]
    row = index(state.cursor[env, Cursor.ROW])
    if not is_final:
        update_single(variant, account, position, state.ledger, env)
    now = Snapshot(account, position, rules, market.bars[row], True)
    observe(variant, market, row, now, out.observations[Moment.FINAL if is_final else Moment.CURRENT, env])
    out.values[Value.FINAL_EQUITY if is_final else Value.EQUITY, env] = account.equity
    out.values[Value.FINAL_POSITION if is_final else Value.POSITION, env] = position.target


SINGLE_ENV = make_env_rules(AccountKind(_accepts, _restart, _start_step, _advance, _publish))
