"""Advances a portfolio by one bar: each symbol's order, costs and stops are applied to one shared account.

Stops are checked for each symbol within the bar. Margin and bankruptcy are checked for the whole account, and only at
the open and the close, since the symbols' lows do not happen at the same time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tradesim.compiler.jit import rule
from tradesim.engine.accounting import mark_account, mark_position
from tradesim.engine.conditions import cannot_exit, is_halted, is_on
from tradesim.engine.exits import breaches_drawdown_limit
from tradesim.engine.ledger import LegState, load_account, load_leg_state, load_position, store_account, store_leg
from tradesim.engine.legs import exit_order, new_leg, rules_of, value_at, with_position, with_reason, with_segment
from tradesim.engine.portfolio.headroom import Headroom, execute_within, headroom_for_purchases
from tradesim.engine.portfolio.limits.overshoot import track_overshoot
from tradesim.engine.portfolio.limits.stage import is_member, order_within_limits
from tradesim.engine.portfolio.opening import Opening, assess_opening, carry_to_open, liquidation_reason, value_at_close
from tradesim.engine.portfolio.sizing import LEG_COLLATERAL, leg_with_order, size_to_weight
from tradesim.engine.reward import Activity, Transition, activity_of, write_terms
from tradesim.engine.segments import V6_BOUND, score_ended_segments, squash
from tradesim.engine.step import book_trade, close_position, force_exit, pay_funding
from tradesim.engine.team import counted_once, own_symbols, team_sum, wait_for_team
from tradesim.engine.types import Array, Group, Leg, Market, Reason, Rules, StepResult, Variant


class LegResult(NamedTuple):
    """One portfolio symbol's cash flow, closing value, profit and trade reward over one step.

    The cash and equity in `leg`'s transactions are relative: they are computed from a starting cash of 0.
    """

    leg: Leg
    cash: float  # that it brought into the account
    value: float  # of its position at the close
    profit: float
    score: float  # the v6 score of the segments that it ended


def make_advance(on_leg: Callable[[Market, LegResult, Any], None]) -> Callable[..., tuple[StepResult, int]]:
    """Return the function that advances a portfolio by one bar, with a callback for each symbol's result.

    `on_leg(market, result, context)` is called once for each listed symbol, and a second time in the same step if the
    account is liquidated at the close or the episode ends.
    """

    @rule
    def advance(
        variant: Variant,
        market: Market,
        time_index: int,
        targets: Array,
        decides: bool,
        is_last: bool,
        ledger: Array,
        terms: Array,
        context: Any,
    ) -> tuple[StepResult, int]:
        """Advance the portfolio stored in `ledger` to the next close, trading to `targets` if `decides` is true.

        A NaN target leaves that symbol's position as it is. `is_last` ends the episode, and the reward's components are
        written to `terms`. Return the step's result, and the `Limit` bits of the limits that changed the weights.
        """
        before = load_account(ledger)
        opening = assess_opening(variant, market, time_index, targets, decides, ledger)
        decides, limits_acted = order_within_limits(
            market.limits, variant, market, time_index, targets, decides, opening, ledger
        )
        headroom = headroom_for_purchases(variant, market, time_index, targets, decides, opening, ledger)

        cash = counted_once(before.cash + opening.interest)
        value = 0.0
        margin = 0.0
        score = 0.0
        activity = Activity(0.0, 0.0, 0.0, 0.0, 0.0)
        share = 1.0 / market.calendar[time_index].listed
        for symbol in own_symbols(market.rules.size):
            if market.rows[time_index, symbol] >= 0:
                target = targets[symbol] if decides else math.nan
                moved = _move_leg(variant, market, time_index, symbol, target, opening, headroom, ledger)
                on_leg(market, moved, context)
                cash += moved.cash
                value += moved.value
                score += moved.score
                margin += market.rules[symbol].maintenance_margin * abs(moved.value)
                if variant.custom_reward:
                    has_new_bar = market.rows[time_index + 1, symbol] > market.rows[time_index, symbol]
                    own = activity_of(market, moved.leg, moved.value, has_new_bar)
                    activity = _add_activity(activity, own, share * is_member(market.limits, time_index, symbol))

        equity = team_sum(cash + value)
        liquidation = _liquidation_at_close(opening, equity, team_sum(margin), before.peak, market.rules[0])
        if liquidation != Reason.NONE or is_last:
            for symbol in own_symbols(market.rules.size):
                if market.rows[time_index + 1, symbol] >= 0:
                    closed = _finish_leg(variant, market, time_index, symbol, liquidation, equity, is_last, ledger)
                    on_leg(market, closed, context)
                    cash += closed.cash
                    value = value + closed.profit - closed.cash
                    score += closed.score
                    if variant.custom_reward and closed.leg.exit.fill.reason != Reason.NONE:
                        activity = _add_activity(activity, _liquidation_activity(market, closed), 0.0)

        cash = team_sum(cash)
        value = team_sum(value)
        score = team_sum(score)
        if variant.custom_reward:
            activity = _team_activity(activity)
        equity = cash + value
        shortfall = max(0.0, -equity)
        if liquidation == Reason.RUIN or equity <= 0.0:
            cash = equity = net_weight = 0.0
        else:
            net_weight = value / equity
        after = mark_account(variant, before, cash, equity, opening.mean_vol)
        wait_for_team()
        store_account(after, ledger)
        is_flat = value == 0.0 and equity == before.equity + opening.interest
        track_overshoot(market.limits, time_index, market.rules.size, before.equity, equity, is_flat, ledger)
        terminated = breaches_drawdown_limit(equity, before.peak, market.rules[0])
        scores = (0.0, score)
        transition = Transition(before, after, scores, opening.mean_vol, is_last, terminated, activity, net_weight)
        write_terms(variant, market, transition, terms)
        return StepResult(terminated, shortfall), limits_acted

    return advance


@rule
def _move_leg(
    variant: Variant,
    market: Market,
    time_index: int,
    symbol: int,
    target: float,
    opening: Opening,
    headroom: Headroom,
    ledger: Array,
) -> LegResult:
    """Advance one symbol of a portfolio to the next timestamp, store its state in `ledger`, and return its result.

    A symbol with no bar at that time keeps its units and its last price. Its order stays pending, as it also does in a
    halt or after a partial fill.
    """
    leg, band = leg_with_order(variant, market, time_index, symbol, target, opening, ledger)
    row = leg.row
    pending_weight = leg.order.target
    value_before = value_at_close(market, leg, row)
    cash = 0.0
    if market.rows[time_index + 1, symbol] > row:
        cash, leg = _run_stages(variant, market, leg, opening, headroom, band)
        order_waits = is_halted(variant, market, market.rules[symbol], row + 1) or leg.trade.fill.unfilled > 0.0
        if not order_waits:
            pending_weight = math.nan
        if leg.exit.fill.reason == Reason.SESSION_END and math.isnan(pending_weight):
            pending_weight = leg.exit.before.target  # it is bought back, whether or not a rebalance is due
    else:
        leg = new_leg(symbol, row - 1, pending_weight, leg.position)  # so that it is priced in its latest bar
        if market.rows[time_index + 1, symbol] < 0 and leg.position.units != 0.0:
            cash, leg = close_position(variant, market, leg, cash, exit_order(Reason.DELISTED, market.bars[row].close))
    return _score_and_store(variant, market, leg, cash, value_before, pending_weight, opening.equity, False, ledger)


@rule
def _run_stages(
    variant: Variant, market: Market, leg: Leg, opening: Opening, headroom: Headroom, band: float
) -> tuple[float, Leg]:
    """Apply one bar's dividends, financing, order and stops to one symbol. Return its cash flow and updated `leg`."""
    rules = rules_of(market, leg)
    cash, leg = carry_to_open(variant, market, leg, opening.debt_ratio)
    if not is_halted(variant, market, rules, leg.row + 1):
        if opening.liquidation == Reason.NONE:
            cash, leg = _rebalance(variant, market, leg, cash, opening, headroom, band)
        elif leg.position.units != 0.0 and not cannot_exit(variant, market, leg):
            order = exit_order(opening.liquidation, market.bars[leg.row + 1].open)
            cash, leg = close_position(variant, market, leg, cash, order)
    cash, leg = pay_funding(variant, market, leg, cash, LEG_COLLATERAL)
    if is_on(Group.EXITS, variant, rules) or is_on(Group.EVENTS, variant, rules):
        cash, leg = force_exit(variant, market, leg, cash, LEG_COLLATERAL, 0.0)
    return cash, with_position(leg, mark_position(variant, market, leg))


@rule
def _rebalance(
    variant: Variant, market: Market, leg: Leg, cash: float, opening: Opening, headroom: Headroom, band: float
) -> tuple[float, Leg]:
    """Size and execute one portfolio symbol's order, and return the new cash and the symbol's updated state, `leg`.

    Nothing trades if the weight is within `band` of its target, and `headroom` limits purchases. For the reward, a
    trade ends only when its position is closed or reversed. A mere change of size continues it.
    """
    held = leg.position.units
    order = size_to_weight(variant, market, leg, opening.sizing_equity, band)
    fill = execute_within(variant, market, leg, order, opening, headroom)
    if fill.units_after == held and fill.unfilled == 0.0:
        return cash, leg

    weight = order.target
    if fill.unfilled > 0.0:
        weight = value_at(fill.units_after, fill.quote, rules_of(market, leg)) / opening.sizing_equity
    weight = weight if fill.units_after != 0.0 else 0.0
    reason = Reason.RESIZE if fill.units_after * held > 0.0 else Reason.ORDER
    cash, leg = book_trade(variant, market, leg, cash, with_reason(fill, reason), weight)
    if leg.trade.fill.reason == Reason.ORDER:  # the new segment starts from the whole account's equity
        leg = with_position(leg, with_segment(leg.position, opening.equity - leg.trade.closing_cost, 0.0))
    return cash, leg


@rule
def _liquidation_at_close(opening: Opening, equity: float, margin: float, peak: float, rules: Rules) -> Reason:
    """Return why the portfolio must be liquidated at this close (bankruptcy, drawdown limit or margin), or NONE."""
    reason = liquidation_reason(equity, margin)
    if reason == Reason.RUIN or opening.liquidation == Reason.RUIN:
        return Reason.RUIN
    if breaches_drawdown_limit(equity, peak, rules):
        return Reason.MAX_DRAWDOWN
    if opening.staggered:  # one market may have shut before another's close made the margin call
        return Reason.NONE
    return reason


@rule
def _finish_leg(
    variant: Variant,
    market: Market,
    time_index: int,
    symbol: int,
    liquidation: Reason,
    equity: float,
    is_last: bool,
    ledger: Array,
) -> LegResult:
    """Apply a portfolio's liquidation at the close, or the episode's end, to one symbol, and return its result.

    The symbol's new state is stored in `ledger`. Bankruptcy always closes the position; any other liquidation closes it
    only if the symbol can be traded at this close.
    """
    row = market.rows[time_index + 1, symbol]
    position = load_position(ledger, symbol)
    pending_weight = load_leg_state(ledger, symbol).pending_weight
    leg = new_leg(symbol, row - 1, math.nan, position)
    value_before = value_at_close(market, leg, row)
    has_new_bar = row > market.rows[time_index, symbol]
    cash = 0.0
    if liquidation != Reason.NONE:
        pending_weight = math.nan
        can_trade = has_new_bar and not cannot_exit(variant, market, leg)
        if position.units != 0.0 and (liquidation == Reason.RUIN or can_trade):
            # As for any other exit in this bar, its close does not count toward the segment's age.
            leg = with_position(leg, with_segment(position, position.start_equity, position.bars_held - has_new_bar))
            cash, leg = close_position(variant, market, leg, cash, exit_order(liquidation, market.bars[row].close))
    return _score_and_store(variant, market, leg, cash, value_before, pending_weight, equity, is_last, ledger)


@rule
def _score_and_store(
    variant: Variant,
    market: Market,
    leg: Leg,
    cash: float,
    value_before: float,
    pending_weight: float,
    equity: float,
    is_last: bool,
    ledger: Array,
) -> LegResult:
    """Compute the reward for one symbol's closed trades, store its state in `ledger`, and return its step result.

    `cash` is the symbol's net cash flow in this step, and `value_before` its position's value at the step's start.
    `pending_weight` is the target weight of any order that has yet to fill. `equity` is the account's, from which a
    newly opened trade's return is measured. `is_last` means that the episode ends, so the open trade is scored too.
    """
    value = value_at_close(market, leg, leg.row + 1)
    profit = cash + value - value_before
    if not variant.terms:  # Only rewards and observations read the open trade, so none is tracked.
        store_leg(with_segment(leg.position, 0.0, 0.0), LegState(0.0, pending_weight), ledger, leg.symbol)
        return LegResult(leg, cash, value, profit, 0.0)

    old_segment_cash = load_leg_state(ledger, leg.symbol).segment_cash
    segment_cash = old_segment_cash
    if leg.trade.fill.reason == Reason.ORDER:
        segment_cash = equity - leg.trade.closing_cost - leg.trade.boundary
    segment_cash += cash
    vol = market.bars[leg.row].vol
    raw, score = score_ended_segments(leg, old_segment_cash, segment_cash + value, vol, is_last, rules_of(market, leg))

    if is_last:  # the open segment has been scored, so it starts anew, or bootstrapping would count it twice
        store_leg(with_segment(leg.position, equity, 0.0), LegState(equity - value, pending_weight), ledger, leg.symbol)
    else:
        store_leg(leg.position, LegState(segment_cash, pending_weight), ledger, leg.symbol)
    score += squash(raw, V6_BOUND) if raw != 0.0 else 0.0
    return LegResult(leg, cash, value, profit, score)


@rule
def _add_activity(total: Activity, leg: Activity, share: float) -> Activity:
    """Return the portfolio's `total` costs, turnover and exposure with one symbol's (`leg`) added.

    That symbol's market return is weighted by `share`, so that the total holds the mean across symbols.
    """
    return Activity(
        total.market_return + share * leg.market_return,
        total.costs + leg.costs,
        total.traded + leg.traded,
        total.gross + leg.gross,
        total.value_bars + leg.value_bars,
    )


@rule
def _team_activity(own: Activity) -> Activity:
    """Return the whole portfolio's costs, turnover and exposure, given those of the calling thread's symbols."""
    market_return, costs, traded, gross, value_bars = own
    return Activity(team_sum(market_return), team_sum(costs), team_sum(traded), team_sum(gross), team_sum(value_bars))


@rule
def _liquidation_activity(market: Market, closed: LegResult) -> Activity:
    """Return what to add to a step's costs, turnover and exposure when a position is liquidated at the close.

    `closed` is the result of that liquidation. The exposure is negative, to cancel what was already counted as held.
    """
    sale = activity_of(market, closed.leg, 0.0, False)
    value_sold = abs(closed.cash - closed.profit)
    bars_held = closed.leg.exit.before.bars_held + 1.0
    return Activity(0.0, sale.costs, sale.traded, -value_sold, -value_sold * bars_held)
