"""The desk against each venue: the traps of orders, one at a time, and seeded runs of all of them together."""

from contextlib import contextmanager
from decimal import Decimal

import pytest

from tests.support.live import SERVERS, SYMBOLS, flat_bars, open_bar, positions, sent, venue_for
from tests.support.live_faults import PROTECTIONS, rig_for, whole_rig_for, without
from tests.support.venues.server import Reply
from tradesim.errors import InputError, Notice
from tradesim.market import DAY_NS
from tradesim.venues import VenueError
from tradesim_agents.online.live.brokers.base import Instrument, Needs
from tradesim_agents.online.live.connecting import connect
from tradesim_agents.online.live.desk import Desk
from tradesim_agents.online.live.options import LiveOptions
from tradesim_agents.online.live.records import create_records, open_records, read_live
from tradesim_agents.online.live.session import BackOff
from tradesim_agents.online.live.sizing import Target, next_order
from tradesim_agents.online.live.types import Account, Halt, Holding, Mode

pytestmark = pytest.mark.slow
each_venue = pytest.mark.parametrize("name", SERVERS)


class Trader:
    """Gives a desk the positions that a book with the same money would want."""

    def __init__(self, venue, desk):
        self.venue = venue
        self.desk = desk
        self.symbols = list(desk.broker.instruments)
        self.decisions = 0

    def want(self, *units):
        self.decisions += 1
        targets = {
            symbol: Target(self.decisions, 100.0, 100.0, each, True, 10_000.0, 0)
            for symbol, each in zip(self.symbols, units, strict=False)
        }
        return self.desk.trade(targets, self.symbols)

    def go_on(self, rounds=12, seconds=1.0):
        """Do rounds until the desk is at rest, and return whether it is."""
        back_off = BackOff()
        for _ in range(rounds):
            self.venue.clock.sleep(seconds)
            if not back_off.attempt(lambda: float(self.desk.trade({}, self.symbols))):
                return True
        return False

    def reach(self, *units):
        self.want(*units)
        assert self.go_on()


@contextmanager
def trading(name, folder, bars=None, max_order=None, skew_s=0, **terms):
    with venue_for(name, flat_bars(name, 3) if bars is None else bars, **terms) as venue:
        symbols = SYMBOLS[name][:2]
        broker, _ = connect(LiveOptions(name, Mode.DEMO, venue.url), symbols, DAY_NS, venue.clock.skewed(skew_s))
        holdings = {symbol: Holding() for symbol in symbols}
        account = Account(name, "demo", True, 0, True, 20_000, broker.now(), 10_000, max_order, holdings=holdings)
        folder.mkdir()
        create_records(folder, account)
        with open_records(folder) as records:
            yield Trader(venue, Desk(broker, records)), venue


def posts(venue):
    return sum(request.method == "POST" for request in venue.requests)


@each_venue
def test_a_dozen_seeded_runs_under_faults_double_nothing_and_converge(name):
    with rig_for(name) as rig:
        trials = [rig.run(seed) for seed in range(4)]
    assert [trial.problems for trial in trials] == [set()] * 4
    assert sum(trial.faults.total() for trial in trials) > 20


@each_venue
def test_a_seeded_run_through_the_feed_and_the_runner_survives_its_crashes(name):
    with whole_rig_for(name) as rig:
        trial = rig.run(list(SERVERS).index(name))
    assert trial.problems == set()
    assert trial.orders > 2
    assert trial.faults["crash"]


@pytest.mark.parametrize("protection", PROTECTIONS)
def test_the_seeded_runs_fail_without_a_protection(protection):
    with rig_for("bybit") as rig, without(protection, rig):
        assert any(rig.run(seed).problems for seed in range(20))


@each_venue
def test_an_order_whose_reply_is_lost_or_an_error_is_looked_up_and_never_sent_again(name, folder):
    with trading(name, folder) as (trader, venue):
        for count, fault in enumerate(["lost_reply", "error_after_success", "unknown_outcome", "late_request"], 1):
            venue.faults.script(fault, "order", "POST")
            with pytest.raises(VenueError):
                trader.want(10 * count)
            assert trader.go_on()
            assert posts(venue) == count
        assert sent(venue) == [10] * 4


def test_binances_408_is_no_refusal_whatever_its_code(folder):
    with trading("binance", folder) as (trader, venue):
        venue.fault_reply = lambda fault: Reply({"code": -1016, "msg": "Timeout."}, 408)
        venue.faults.script("error_after_success", "order", "POST")
        with pytest.raises(VenueError):
            trader.want(10)
        assert trader.go_on()
        assert sent(venue) == [10]


@each_venue
def test_an_order_that_never_arrived_freezes_only_its_symbol_and_only_for_two_minutes(name, folder):
    with trading(name, folder) as (trader, venue):
        venue.faults.script("lost_request", "order", "POST")
        with pytest.raises(VenueError):
            trader.want(10, 20)
        assert not trader.go_on(rounds=4, seconds=30)
        assert sent(venue) == [20]
        assert trader.go_on(seconds=30)
        assert sent(venue) == [20, 10]
    assert read_live(folder).orders["status"].tolist() == ["lost", "done", "done"]


@each_venue
def test_the_rest_of_a_partial_fill_waits_for_the_order_to_end_and_the_position_to_show_it(name, folder):
    with trading(name, folder, lot=1) as (trader, venue):
        for fault in ("partial_fill", "slow_fill", "lagging_position"):
            venue.faults.script(fault, "order", "POST")
        trader.want(50)
        (first,) = venue.account.orders
        assert trader.go_on(rounds=40, seconds=0.25)
        assert sent(venue) == [50, 50 - first.filled]
        assert venue.account.orders[1].created_ms >= first.due_ms + first.lag_ms


def stick(venue, *faults):
    """Make the next order stay open until it is cancelled."""
    for fault in ("stuck_order", *faults):
        venue.faults.script(fault, "order", "POST")


@each_venue
def test_an_open_order_is_cancelled_at_the_next_decision_and_the_part_that_filled_is_booked(name, folder):
    with trading(name, folder, lot=1) as (trader, venue):
        stick(venue, "partial_fill")
        trader.want(50)
        assert not trader.go_on(rounds=3, seconds=60)
        (stuck,) = venue.account.open_orders()
        assert 0 < stuck.filled < 50

        with pytest.warns(Notice, match="being cancelled"):
            trader.reach(60)
        assert sent(venue) == [50, 60 - stuck.filled]
        assert positions(venue) == {trader.symbols[0]: 60}
        records = read_live(folder)
        assert records.orders["filled"].tolist() == [stuck.filled, 60 - stuck.filled]
        assert records.account["holdings"][trader.symbols[0]]["cash"] == pytest.approx(venue.account.cash - 100_000)


@each_venue
@pytest.mark.parametrize("fault", ["lost_request", "lost_reply"])
def test_a_cancellation_that_fails_is_repeated_and_no_order_follows_until_it_is_confirmed(name, fault, folder):
    with trading(name, folder) as (trader, venue):
        stick(venue)
        trader.want(10)
        venue.faults.script(fault, "order", "POST" if name == "bybit" else "DELETE")
        with pytest.warns(Notice, match="could not be cancelled yet"):
            trader.want(20)
        assert sent(venue) == [10]
        trader.desk = Desk(trader.desk.broker, trader.desk.records)  # as after a crash
        assert trader.go_on()
        assert sent(venue) == [10, 20]
        assert positions(venue) == {trader.symbols[0]: 20}


@each_venue
def test_an_order_that_fills_just_before_its_cancellation_is_booked_once(name, folder, recwarn):
    def fill_first(request):
        if request.method == "DELETE" or request.path.endswith("cancel"):
            venue.account.orders[0].due_ms = venue.clock.ms

    with trading(name, folder) as (trader, venue):
        venue.faults.script("slow_fill", "order", "POST")
        trader.want(10)
        venue.account.orders[0].due_ms += 60_000
        venue.on_request = fill_first
        trader.reach(25)
        assert sent(venue) == [10, 15]
    assert not [notice for notice in recwarn if "could not be cancelled" in str(notice.message)]


@pytest.mark.parametrize("event", ["stale bars", "halt", "market closes", "runner stops"])
def test_an_open_order_is_cancelled_when_the_policy_could_not_send_it(event, folder):
    with trading("alpaca", folder) as (trader, venue):
        stick(venue)
        trader.want(10)
        if event == "halt":
            trader.desk.records.set_halt(Halt.KEEP)
        if event == "market closes":
            venue.clock.advance(8 * 3600)
        if event == "runner stops":
            trader.desk.cancel_policy_orders("it is stopping")
        else:
            for _ in range(2):
                trader.desk.trade({}, () if event == "stale bars" else trader.symbols)
        assert venue.account.open_orders() == trader.desk.records.pending_orders() == []
        assert sent(venue) == [10]


def test_stopping_cancels_an_order_even_if_the_positions_cannot_be_read(folder):
    with trading("alpaca", folder) as (trader, venue):
        stick(venue)
        trader.want(10)
        venue.faults.script("outage", "positions", "GET")
        with pytest.warns(Notice, match="could not be read"):
            trader.desk.cancel_policy_orders("it is stopping")
        assert venue.account.open_orders() == trader.desk.records.pending_orders() == []


def test_closing_cancels_the_policys_order_and_keeps_its_own_until_the_halt_is_lifted(folder):
    with trading("bybit", folder) as (trader, venue):
        trader.reach(10)
        stick(venue)
        trader.want(30)
        trader.desk.records.set_halt(Halt.CLOSE)
        trader.go_on(rounds=1)
        stick(venue)
        trader.want(30)
        trader.want(30)
        trader.desk.cancel_policy_orders("it is stopping")
        assert [order.units for order in venue.account.open_orders()] == [-10]

        trader.desk.records.set_halt(None)
        assert trader.go_on()
        assert sent(venue) == [10, 20, -10, 20]
        assert positions(venue) == {trader.symbols[0]: 30}


@each_venue
def test_a_flip_closes_first_and_purchases_wait_for_sales(name, folder):
    with trading(name, folder) as (trader, venue):
        trader.reach(0, 30)
        venue.faults.script("slow_fill", "order", "POST")
        trader.reach(20, -10)
        assert sent(venue) == [30, -30, 20, -10]
        _, sale, purchase, _ = venue.account.orders
        assert purchase.created_ms >= sale.due_ms
        assert sale.reduce_only or name == "alpaca"


@each_venue
def test_other_symbols_are_left_alone_and_a_position_changed_by_hand_freezes_its_symbol(name, folder):
    own, second, other = SYMBOLS[name]
    with trading(name, folder) as (trader, venue):
        venue.account.hold(other, 7)
        trader.reach(10, 10)
        venue.account.hold(own, 5)
        venue.account.hold(second, -4)
        venue.clock.advance(180)
        with pytest.warns(Notice, match="--adopt"):
            trader.reach(30, 30)
        assert sent(venue) == [10, 10]

        trader.desk.records.set_halt(Halt.CLOSE)
        assert trader.go_on(seconds=60)
        assert positions(venue) == {own: 5, other: 7}

        trader.desk.records.set_halt(None)
        trader.desk.adopt_positions()
        assert trader.go_on(seconds=60)
        assert positions(venue) == {own: 30, second: 30, other: 7}


def test_a_position_that_may_be_lagging_is_not_adopted(folder):
    with trading("bybit", folder) as (trader, venue):
        venue.faults.script("lagging_position", "order", "POST")
        trader.want(10)
        with pytest.raises(InputError, match="only just been traded"):
            trader.desk.adopt_positions()


@each_venue
def test_a_refused_order_is_tried_again_less_and_less_often(name, folder):
    with trading(name, folder) as (trader, venue):
        venue.account.leverage = 0.001
        with pytest.warns(Notice, match="was refused"):
            trader.want(10)
        trader.go_on(rounds=10, seconds=2)
        assert posts(venue) == 5
        venue.account.leverage = 2
        assert trader.go_on(seconds=10)
        assert sent(venue) == [10]


def test_neither_refused_purchases_nor_unreadable_funding_delay_a_close(folder):
    with trading("bybit", folder) as (trader, venue):
        trader.reach(10)
        venue.account.leverage = 0.001
        trader.want(20)
        trader.go_on(rounds=6, seconds=100)
        venue.faults.at_random("execution", outage=1.0)
        venue.clock.advance(600)
        trader.want(20)
        trader.desk.records.set_halt(Halt.CLOSE)
        assert trader.go_on(rounds=2)
        assert positions(venue) == {}
        assert venue.faults.seen["outage"]


def test_a_position_that_is_smaller_than_any_order_is_reported(folder):
    with trading("alpaca", folder) as (trader, _), pytest.warns(Notice, match="smallest order"):
        trader.reach(0.9)


def test_max_order_bounds_a_bars_purchases_but_does_not_trap_a_position(folder):
    with trading("binance", folder, max_order=1000) as (trader, venue):
        with pytest.warns(Notice, match="--max-order"):
            trader.reach(25)
        assert sent(venue) == [10]
        trader.reach(25)
        trader.reach(0)
        assert sent(venue) == [10, 10, -10, -10]


@pytest.mark.parametrize("name", ["binance", "bybit"])
def test_exact_lots_dust_funding_and_fees_with_a_clock_that_is_ahead(name, folder):
    bars = flat_bars(name, 3).assign(funding_rate=0.001)
    with trading(name, folder, bars, skew_s=30, min_notional=5) as (trader, venue):
        for units in (0.1, 0.3, 0.33):  # The last step is worth 3.
            trader.reach(units)
        open_bar(venue, venue.row + 1)
        trader.reach(0)
        assert [order.units for order in venue.account.orders] == [Decimal("0.1"), Decimal("0.2"), Decimal("-0.3")]
        records = read_live(folder)
        assert records.payments["amount"].tolist() == pytest.approx([-0.03])
        assert records.account["equity"] - 20_000 == pytest.approx(venue.account.cash - 100_000)


def test_alpaca_gets_whole_shares_and_the_fraction_from_a_split_is_sold_with_the_balance(folder):
    bars = flat_bars("alpaca", 3, opens=[150, 100])
    bars["split"] = (bars.index % 80 == 71) * 0.5 + 1
    with trading("alpaca", folder, bars) as (trader, venue):
        trader.reach(3.9, -2.9)
        open_bar(venue, venue.row + 1)
        assert trader.go_on()
        trader.reach(0, 0)
        assert sent(venue) == [3, -2, -4.5, 3]


def test_the_orders_of_a_later_release_are_refused(folder):
    folder.mkdir()
    create_records(folder, Account("binance", "demo", True, 0, True, 20_000, 0))
    with open_records(folder) as records:
        records.sql.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match=r"orders\.sqlite has format version 2.*Upgrade"):
        read_live(folder)


def test_an_order_is_cut_to_the_venues_largest():
    instrument = Instrument(lot=0.001, min_units=0.001, max_units=120, min_value=5)
    assert next_order(500, 0, 100, instrument, 1e9) == 120
    assert next_order(0, 500, 100, instrument, 1e9) == -120
    assert next_order(0, 0.001, 100, instrument, 1e9) == -0.001


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("binance", {"hedge_mode": "hedge", "isolated": "isolated", "multi_asset": "multi", "leverage": "leverage"}),
        ("bybit", {"hedge_mode": "hedge", "isolated": "isolated", "multi_asset": "portfolio", "leverage": "leverage"}),
        ("alpaca", {"can_short": "sell short", "can_trade": "not allow", "leverage": "leverage"}),
    ],
)
def test_an_account_in_another_mode_is_refused_and_not_changed(name, settings, folder):
    needs = Needs(leverage=2, shorts=True)
    with trading(name, folder) as (trader, venue):
        trader.desk.broker.check_account(needs)
        for setting, cause in settings.items():
            venue.reset(now=venue.clock.now)
            setattr(venue.account, setting, 1 if setting == "leverage" else not getattr(venue.account, setting))
            with pytest.raises(InputError, match=cause):
                trader.desk.broker.check_account(needs)
            assert {request.method for request in venue.requests} == {"GET"}


def test_a_contract_that_is_not_counted_in_coins_is_refused(folder):
    with trading("binance", folder) as (trader, _):
        broker = trader.desk.broker
        broker.exchange.markets["AAA/USDT:USDT"]["contractSize"] = 100
        with pytest.raises(InputError, match="counted in coins"):
            type(broker)(broker.exchange, ["AAA/USDT:USDT"])


def test_a_fee_in_another_coin_is_valued_in_usdt(folder):
    with trading("binance", folder) as (trader, venue):
        trades, signed = venue._routes["GET", "/fapi/v1/userTrades"]

        def paid_in_coins(request):
            return [trade | {"commission": "0.002", "commissionAsset": "CCC"} for trade in trades(request)]

        venue._routes["GET", "/fapi/v1/userTrades"] = (paid_in_coins, signed)
        trader.reach(10)
    assert read_live(folder).orders["fee"].tolist() == [pytest.approx(0.2)]
