"""Observes a portfolio as one row for each symbol, in terms that do not depend on how many symbols there are."""

from tradesim.compiler.jit import index, rule
from tradesim.engine.conditions import leverage
from tradesim.engine.ledger import load_account, load_leg_state, load_position
from tradesim.engine.legs import value_at
from tradesim.engine.observation import Snapshot, observe
from tradesim.engine.portfolio.limits.stage import applied_scale, is_member
from tradesim.engine.portfolio.weights import equal_share
from tradesim.engine.team import own_symbols
from tradesim.engine.types import Account, Array, Market, Position, Variant
from tradesim.market.feature_names import ACCOUNT_FEATURES, RISK_FACTORS
from tradesim.market.indicators import FEATURE_LIMIT, TINY

_MAX_ACCOUNT_VALUES = len(ACCOUNT_FEATURES) + 1  # with the forecast. An observation with more has the risk model too


@rule
def _blank(observation: Array) -> None:
    """Set a symbol's observation to zeros, which says that it cannot be held."""
    for column in range(observation.size):
        observation[column] = 0.0


@rule
def observe_legs(
    variant: Variant, market: Market, time_index: int, decides: bool, ledger: Array, out: Array, weights: Array
) -> None:
    """Write each symbol's observation into its row of `out`, and its weight at this close into `weights`.

    Each symbol's account features are computed as if it had its own account, with an equal share of the portfolio's
    equity. The drawdown features are those of the whole portfolio. A position is shown without the scaling by
    `portfolio_vol`, so that a policy which asks to keep what it sees is not scaled a second time.
    """
    account = load_account(ledger)
    share = equal_share(market.rules[0], market.calendar[time_index].listed)
    share_weight = share * applied_scale(market.limits, market.rules.size, ledger)
    inverse_equity = 1.0 / account.equity if account.equity > 0.0 else 0.0
    observes_risk = out.shape[1] > market.rules[0].window * market.features.shape[1] + _MAX_ACCOUNT_VALUES
    for symbol in own_symbols(market.rules.size):
        if market.rows[time_index, symbol] < 0:
            weights[symbol] = 0.0
            _blank(out[symbol])
            continue
        row = index(market.rows[time_index, symbol])
        rules = market.rules[symbol]
        held = load_position(ledger, symbol)
        segment_cash = load_leg_state(ledger, symbol).segment_cash
        value = value_at(held.units, market.bars[row].close, rules)
        weight = value * inverse_equity
        weights[symbol] = weight
        if not is_member(market.limits, time_index, symbol):
            _blank(out[symbol])
            continue

        shares_held = weight / max(share_weight * leverage(variant, market, rules, row), TINY)
        shares_held = min(max(shares_held, -FEATURE_LIMIT), FEATURE_LIMIT)
        start_equity = held.start_equity * share_weight
        equity = max(start_equity + segment_cash + value - held.start_equity, TINY)
        peak = equity * account.peak * inverse_equity
        leg_account = Account(0.0, equity, peak, account.worst_drawdown, 0.0, 0.0)
        position = Position(
            shares_held, held.units, start_equity, held.bars_held, held.entry_price, held.best_price, held.entry_atr
        )
        observe(variant, market, row, Snapshot(leg_account, position, rules, market.bars[row], decides), out[symbol])
        if observes_risk:
            _observe_risk(market, time_index, symbol, row, out[symbol])


@rule
def _observe_risk(market: Market, time_index: int, symbol: int, row: int, out: Array) -> None:
    """Write a symbol's volatility and factor loadings at the end of its observation `out`, before any forecast."""
    stop = out.size
    if market.forecast.size > 1:
        stop -= 1
        out[stop] = market.forecast[row]
    first = stop - RISK_FACTORS
    risk = market.risk
    out[first - 1] = min(risk.volatility[time_index, symbol], FEATURE_LIMIT)
    loadings = risk.loadings[risk.refresh[time_index], symbol]
    for factor in range(RISK_FACTORS):
        out[index(first + factor)] = loadings[factor] if factor < loadings.size else 0.0
