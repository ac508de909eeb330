"""A portfolio is observed as a row for each symbol, in terms that do not depend on how many there are."""

from tradesim.compiler.jit import index, rule
from tradesim.engine.legs import worth
from tradesim.engine.observation import Standing, observe
from tradesim.engine.orders import leverage
from tradesim.engine.portfolio.ledger import load_account, load_leg
from tradesim.engine.portfolio.weights import equal_share
from tradesim.engine.types import Account, Array, Market, Position, Variant
from tradesim.market.indicators import FEATURE_LIMIT, TINY


@rule
def observe_legs(
    variant: Variant, market: Market, slot: int, decides: bool, ledger: Array, out: Array, weights: Array
) -> None:
    """Each leg is shown as an account that holds one equal share, and is as far below its peak as the whole is.
    `weights` gets those at this close."""
    account, share = load_account(ledger), equal_share(market.rules[0], market.slots[slot].listed)
    for_each_unit = 1.0 / account.equity if account.equity > 0.0 else 0.0
    for symbol in range(market.rules.size):
        if market.rows[slot, symbol] < 0:
            weights[symbol] = 0.0
            for at in range(out.shape[1]):
                out[symbol, at] = 0.0
            continue
        row, rules, (held, own) = index(market.rows[slot, symbol]), market.rules[symbol], load_leg(ledger, symbol)
        value, start = worth(0.0, held.units, market.bars[row].close, rules), held.start_equity * share
        weights[symbol] = weight = value * for_each_unit
        shares = min(
            max(weight / max(share * leverage(variant, market, rules, row), TINY), -FEATURE_LIMIT), FEATURE_LIMIT
        )
        equity = max(start + own.cash + value - held.start_equity, TINY)
        alone = Account(0.0, equity, equity * account.peak * for_each_unit, account.deepest, 0.0, 0.0)
        position = Position(
            shares, held.units, start, held.bars_held, held.entry_price, held.best_price, held.entry_atr
        )
        observe(variant, market, row, Standing(alone, position, rules, market.bars[row], decides), out[symbol])
