"""No rule earns on a martingale. Bars are cut from a walk of single ticks, and traded at no cost under drawn rules."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support.bars import repriced
from tradesim.backtesting.run import follow
from tradesim.backtesting.scoring import backtest_period
from tradesim.backtesting.spans import account_span, account_spans
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import Simulation
from tradesim.market.feature_tables import Scaling
from tradesim.market.features import Layout
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.reading import read_bars
from tradesim.market.settings import ReadSettings
from tradesim.policies.models import BandedPerceptron
from tradesim.policies.policy import Policy

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")

PATHS, BARS, TICKS = 200, 60, 48
# A stop fills at the first tick past its level. With `tick_size` set to the walk's own step, a bar's stop does too.
TICK = 0.125
LIMIT = 3.7  # standard errors: one in ten thousand, for each of about 600 comparisons
RULES = {
    "stop_loss": (0.003, 0.02),
    "take_profit": (0.003, 0.02),
    "trailing_stop": (0.003, 0.015),
    "maintenance_margin": (0.04, 0.048),
    "max_drawdown": (0.02, 0.3),
    "no_trade_band": (0.3, 0.7),
    "lot_size": (1, 7),
    "multiplier": (0.5, 4),
    "vol_target": (0.5, 0.1),
    "max_leverage": (0.9, 2.5),
}
LIMITS = {"max_weight": (0.3, 4), "long_only": (True,), "rebalance": (3, "1w", "2d", "month-end")}  # of a portfolio
# These count bars or their ranges, so ticks cannot stand beside them.
TERMS = {
    "limit_bps": (0, 40),
    "stop_atr": (0.3, 1.5),
    "take_profit_atr": (0.3, 1.5),
    "max_volume_share": (0.03, 0.5),
    "cash_account": (True,),
    "risk_free": (0.9,),
    "futures": (True,),
    "session": ("05:00-17:00", "20:00-12:00"),
    "calendar": ("XNYS",),
    "flat_overnight": (True,),
    "price_limit": (0.004, 0.001),
}
WHOLE_LIMITS = {  # of a portfolio as a whole
    "portfolio_vol": (0.3, 2),
    "max_net": (0, 0.3),
    "max_beta": (0, 0.2),
    "beta_to": ("0",),
    "max_turnover": (0.2, 1),
    "min_weight": (-0.1, 0.02),
    "universe": ("member",),
    "universe_top": (3,),
}
DRAWN_OTHERWISE = {"positions", "sizing", "halts", "tick_size", "portfolio", "max_gross"}
LEGS = 4
COSTS = {"fee_bps", "fee_per_unit", "fee_fixed", "spread_bps", "slippage_bps", "impact_bps"}
COSTS |= {"borrow_bps_per_day", "interest_bps_per_day", "maker_fee_bps", "fee_min", "slippage_ticks"}
NOT_RULES = {"cash", "per_symbol", "action_type", "episode_bars", "random_start", "loss_aversion", "reward", "vouch"}
NOT_RULES |= {"reward_fn", "feature_fn"}
NOT_RULES |= {"features", "window", "slow_timeframe"}
MARKETS = ("plain", "gaps", "halts", "no opens")
SIDES = ("long", "short", "random", "trend", "contrary", "live price")


def frame(prices, volume, every):
    """`prices` is (paths, bars, ticks in a bar)."""
    paths, count, _ = prices.shape
    columns = {"open": prices[..., 0], "high": prices.max(2), "low": prices.min(2), "close": prices[..., -1]}
    return pd.DataFrame(
        {
            "timestamp": np.tile(pd.date_range("2020-01-01", periods=count, freq=every), paths),
            "symbol": pd.Categorical(np.repeat([f"{path:03}" for path in range(paths)], count)),
            **{name: values.ravel() for name, values in (columns | {"volume": volume}).items()},
        }
    )


@cache
def market(kind):
    """Its bars, its ticks, the ticks in a bar, and at each close the price shown and the true one."""
    random = np.random.default_rng(MARKETS.index(kind))
    true = 100 + TICK * random.choice([-1, 1], (PATHS, BARS * TICKS)).cumsum(1).reshape(PATHS, BARS, TICKS)
    shown, volume = true[..., TICKS // 2 * (kind == "gaps") :].copy(), np.ones((PATHS, BARS))
    if kind == "halts":
        for bar in range(1, BARS):
            halted = random.random(PATHS) < 0.4
            shown[halted, bar], volume[halted, bar] = shown[halted, bar - 1, -1:], 0
    width = shown.shape[2]
    bars, ticks = frame(shown, volume, "D"), frame(shown.reshape(PATHS, -1, 1), volume.repeat(width, 1), "min")
    if kind == "no opens":
        bars["open"] = 0.0
    return Panel(tradesim.load_bars(bars)), Panel(tradesim.load_bars(ticks)), width, shown[..., -1], true[..., -1]


def targets_for(side, shown, true, random):
    move = np.sign(np.diff(shown, prepend=100))
    return {
        "long": np.ones(shown.shape),
        "short": -np.ones(shown.shape),
        "random": random.choice([-1, -0.5, 0, 0.5, 1], shown.shape),
        "trend": move,
        "contrary": -move,
        "live price": np.where(true == shown, np.resize([1, -1], PATHS)[:, None], np.sign(true - shown)),
    }[side]


def gain(replay):
    """What a ruined account could not pay is its broker's loss, and no gain of the rule's."""
    return replay.equity[-1] - replay.shortfall - 10_000


def free(panel, rules):
    return Simulation.build(panel, MarketSettings.parse({"fee_bps": 0, "tick_size": TICK}, rules), None)


def gains(panel, targets, rules):
    simulation = free(panel, rules)
    return np.array(
        [gain(follow(span, targets[span.symbol])) for span in account_spans(simulation, simulation.usable())]
    )


def standard_errors(values):
    return values.mean() / (values.std(ddof=1) / len(values) ** 0.5 or 1)


@pytest.mark.slow
@pytest.mark.parametrize("draw", range(104))
def test_no_rule_earns_on_a_martingale_and_bars_do_no_better_than_ticks(draw):
    random, (turn, kind) = np.random.default_rng(draw), divmod(draw, len(MARKETS))
    bars, ticks, width, shown, true = market(MARKETS[kind])
    if turn < len(RULES):  # each alone first, since one that loses on bars could hide another that gains
        name, (value, _) = list(RULES.items())[turn]
        rules, side, leverage = {name: value}, "live price", 20 if name == "maintenance_margin" else 1
    else:
        rules = {name: float(random.choice(values)) for name, values in RULES.items() if random.random() < 0.4}
        side, leverage = SIDES[turn % len(SIDES)], random.choice([1, 3, 20])
    targets = leverage * targets_for(side, shown, true, random)
    if random.random() < 0.4 and "vol_target" not in rules:
        rules["sizing"], targets = "units", 100 * targets / rules.get("multiplier", 1)
    # A bar's decision is made at its last tick, and stands until the next bar's.
    by_tick = np.c_[np.zeros((PATHS, width - 1)), targets.repeat(width, 1)[:, : 1 - width]]

    on_bars, on_ticks = gains(bars, targets, rules), gains(ticks, by_tick, rules)
    assert on_bars.any()
    assert standard_errors(on_bars) < LIMIT, rules
    assert standard_errors(on_bars - on_ticks) < LIMIT, rules
    assert standard_errors(on_ticks) < LIMIT, rules


@cache
def panel_of(kind, ticks):
    """The paths, laid end to end in a few symbols. "missing" has no bars where "halts" has them."""
    bars = market("halts" if kind == "missing" else kind)[ticks].frame
    symbols, slots = np.divmod(np.arange(len(bars)), len(bars) // LEGS)
    times = pd.to_datetime(slots, unit="m" if ticks else "D", origin="2020", utc=True)
    bars = bars.assign(timestamp=times, symbol=symbols.astype(str))
    return Panel(tradesim.load_bars(bars[(bars["volume"] > 0) | (kind != "missing") | (symbols == 0)]))


def portfolio_gains(panel, weights, rules):
    """`weights` is (accounts, slots, symbols)."""
    simulation, count, each = free(panel, rules | {"portfolio": True}), weights.shape[1], []
    for number, table in enumerate(weights):
        span = account_span(simulation, 0, range(number * count, (number + 1) * count))
        each.append(gain(follow(span, np.where(span.due()[:, None], table, np.nan))))
    return np.array(each)


@pytest.mark.slow
@pytest.mark.parametrize("draw", range(100))
def test_no_rule_earns_on_a_martingale_in_a_portfolio(draw):
    random, (turn, kind) = np.random.default_rng(1000 + draw), divmod(draw, len(MARKETS) + 1)
    kind, drawn = (*MARKETS, "missing")[kind], list((RULES | LIMITS).items())
    _, _, width, shown, true = market("halts" if kind == "missing" else kind)
    if turn < len(drawn):
        name, (value, *_) = drawn[turn]
        rules, side, leverage = {name: value}, "live price", 20 if name == "maintenance_margin" else 3
    else:
        rules = {name: values[random.integers(len(values))] for name, values in drawn if random.random() < 0.4}
        side, leverage = SIDES[draw % len(SIDES)], random.choice([1, 3, 20])
    rules["max_gross"], side = 0.9 * leverage, "random" if side == "short" and "long_only" in rules else side
    rules |= {"no_trade_band": rules["no_trade_band"] / 2 / LEGS} if "no_trade_band" in rules else {}
    weights = (leverage * targets_for(side, shown, true, random) / LEGS).reshape(LEGS, -1, BARS).transpose(1, 2, 0)
    by_tick = np.full((len(weights), BARS * width, LEGS), np.nan)
    by_tick[:, width - 1 :: width] = weights

    on_bars = portfolio_gains(panel_of(kind, False), weights, rules)
    assert on_bars.any()
    assert standard_errors(on_bars) < LIMIT, rules
    if "rebalance" not in rules:  # which counts bars
        on_ticks = portfolio_gains(panel_of(kind, True), by_tick, rules)
        assert standard_errors(on_bars - on_ticks) < LIMIT, rules
        assert standard_errors(on_ticks) < LIMIT, rules


@cache
def with_members(kind):
    """A symbol is in the universe while it is above its price of three bars ago, so membership follows the prices."""
    bars = panel_of(kind, False).frame
    return Panel(bars.assign(member=bars.groupby("symbol", observed=True)["close"].diff(3) > 0))


@pytest.mark.slow
@pytest.mark.parametrize("draw", range(32))
def test_no_limit_on_a_whole_portfolio_earns_on_a_martingale(draw):
    random, (turn, kind) = np.random.default_rng(3000 + draw), divmod(draw, 2)
    kind, drawn = ("halts", "missing")[kind], list(WHOLE_LIMITS.items())
    _, _, _, shown, true = market("halts")
    if turn < len(drawn):
        name, (value, *_) = drawn[turn]
        rules, side = {name: value}, "live price"
    else:
        rules = {name: values[random.integers(len(values))] for name, values in drawn if random.random() < 0.6}
        side = ("random", "trend", "contrary", "live price")[turn % 4]
    rules = {"max_beta": 0.1} | rules if "beta_to" in rules else rules
    rules |= {"max_gross": 3, "max_drawdown": 0.99, "tick_size": None}
    weights = (3 * targets_for(side, shown, true, random) / LEGS).reshape(LEGS, -1, BARS).transpose(1, 2, 0)
    earned = portfolio_gains(with_members(kind), weights, rules)
    assert earned.any()
    assert standard_errors(earned) < LIMIT, rules


@pytest.mark.slow
@pytest.mark.parametrize("side", ["random", "trend", "contrary", "live price"])
def test_sales_for_max_beta_that_max_turnover_slows_earn_nothing_on_a_martingale(side):
    random = np.random.default_rng(3100)
    _, _, _, shown, true = market("halts")
    rules = {"max_net": 0, "max_beta": 0, "max_turnover": 0.02, "max_gross": 3, "max_drawdown": 0.99, "tick_size": None}
    weights = (3 * targets_for(side, shown, true, random) / LEGS).reshape(LEGS, -1, BARS).transpose(1, 2, 0)
    earned = portfolio_gains(with_members("halts"), weights, rules)
    assert earned.any()
    assert standard_errors(earned) < LIMIT


@cache
def hourly(kind, portfolio):
    """With some days that stop early. "events" has plain bars through dividends, splits and rolls, always one way."""
    bars = market("plain" if kind == "events" else kind)[0].frame
    rows, places = np.arange(len(bars)) % BARS, np.arange(len(bars)) % (len(bars) // LEGS)
    bars = bars.assign(
        volume=1000 * bars["volume"],
        timestamp=pd.to_datetime(places if portfolio else rows, unit="h", origin="2020-01-06"),
    )
    if kind == "events":
        ratios, paid = np.where(rows >= 40, 0.5, 1), np.where(rows % 7 == 3, 1.0, 0)
        bars = repriced(repriced(bars, shift=3 * (rows // 12) - (rows + 4) // 7), ratios)
        bars = bars.assign(dividend=paid * ratios, split=1 + (rows == 40), contract=np.arange(len(bars)) // 12)
    if portfolio:
        bars["symbol"] = (np.arange(len(bars)) // (len(bars) // LEGS)).astype(str)
    kept = (
        (rows % 24 < 13)
        | (rows % 24 > 18)
        | (rows % 7 == 3)
        | (rows == 40)
        | (np.arange(len(bars)) < len(bars) // LEGS)
    )
    return Panel(read_bars(bars[kept], ReadSettings(dividends_in_prices=False))), kept


@pytest.mark.slow
@pytest.mark.parametrize("portfolio", [False, True])
@pytest.mark.parametrize("draw", range(90))
def test_no_term_of_a_brokers_earns_on_a_martingale(draw, portfolio):
    random, (turn, kind) = np.random.default_rng(2000 + draw), divmod(draw, len(MARKETS) + 1)
    kind = (*MARKETS, "events")[kind]
    (panel, kept), (*_, shown, true) = hourly(kind, portfolio), market("plain" if kind == "events" else kind)
    if turn < len(TERMS):
        rules = {(name := list(TERMS)[turn]): TERMS[name][0]}
    elif turn < len(TERMS) + 4:  # where free money hides
        rules = {"limit_bps": random.choice([0, 20, 50]), ("take_profit", "trailing_stop")[turn % 4 == 0]: 0.002}
    else:
        rules = {
            name: values[random.integers(len(values))]
            for name, values in (TERMS | RULES).items()
            if random.random() < 0.3
        }
    rules |= {"no_trade_band": rules["no_trade_band"] / 2 / LEGS} if "no_trade_band" in rules else {}
    rules |= {"vol_target": 2} if "vol_target" in rules else {}  # or no order would come to a lot
    rules = {"session": TERMS["session"][0]} | rules if "flat_overnight" in rules else rules
    side = (
        SIDES[draw % len(SIDES)]
        if turn >= len(TERMS)
        else ("long", "short")[turn % 2]
        if kind == "events"
        else "live price"
    )
    if "cash_account" in rules:
        rules, side = (
            {k: v for k, v in rules.items() if k not in ("futures", "max_leverage")},
            side.replace("short", "long"),
        )
    simulation, targets = (
        free(panel, rules | {"portfolio": portfolio}),
        targets_for(side, shown, true, random).ravel()[kept],
    )
    if portfolio:
        weights, spans = panel.calendar.table(panel, targets / LEGS), np.arange(PATHS * BARS // LEGS).reshape(-1, BARS)
        replays = [follow(account_span(simulation, 0, range(span[0], span[-1] + 1)), weights[span]) for span in spans]
    else:
        replays = [follow(each, targets[each.rows]) for each in account_spans(simulation, simulation.usable())]
    earned = np.array([replay.excess[-1] - replay.shortfall - 10_000 for replay in replays])
    assert earned.any()
    assert standard_errors(earned) < LIMIT, rules


@pytest.mark.parametrize("side", ["random", "trend", "contrary"])
@pytest.mark.parametrize("rule", ["locks", "moments", "moments in cash", "strict limits", "small orders"])
def test_no_rule_for_an_orders_fill_earns_on_a_martingale(rule, side):
    """Half the symbols have only closes, which is what locks a price and staggers the orders."""
    _, _, _, shown, true = market("plain")
    bars = panel_of("missing" if rule.startswith("moments") else "plain", False).frame
    shown = shown if len(bars) == shown.size else market("halts")[3]
    closes_only = bars["symbol"].isin(["1", "3"])
    bars = bars.assign(**{name: bars[name].mask(closes_only, bars["close"]) for name in ("open", "high", "low")})
    rules = {
        "locks": {"price_limit": 0.004, "stop_loss": 0.003},
        "moments": {"max_gross": 0.6},
        "moments in cash": {"cash_account": True},
        "strict limits": {"limit_bps": 10},
        "small orders": {"fee_fixed": 100},
    }[rule]
    simulation = free(Panel(bars.assign(volume=1e6)), rules | {"portfolio": True})
    if rule == "strict limits":
        simulation = simulation.with_strict_limit_fills(np.zeros(LEGS))
    targets = targets_for(side, shown, true, np.random.default_rng(0))
    earned = []
    for number, weights in enumerate((targets / LEGS).reshape(LEGS, -1, BARS).transpose(1, 2, 0)):
        replay = follow(account_span(simulation, 0, range(number * BARS, (number + 1) * BARS)), weights)
        earned.append(gain(replay) + replay.costs().sum() * (rule == "small orders"))
    assert np.any(earned)
    assert standard_errors(np.array(earned)) < LIMIT


@pytest.mark.parametrize("side", ["long", "short", "random"])
@pytest.mark.parametrize(
    ("rules", "leverage"),
    [
        ({"session": "05:00-17:00", "stop_loss": 0.01}, 40),
        ({"limit_bps": 20, "stop_loss": 0.003, "impact_bps": 300}, 1),
        ({"limit_bps": 20, "trailing_stop": 0.004}, 1),
    ],
    ids=["ruin outside the session", "a stop after a limit fill with impact", "a trailing stop after a limit adds"],
)
def test_no_exit_at_an_awkward_moment_earns_on_a_martingale(rules, leverage, side):
    panel, kept = hourly("gaps", False)
    _, _, _, shown, true = market("gaps")
    growing = np.linspace(0.5, 1, BARS)  # so that orders keep adding to an open position
    targets = (leverage * growing * targets_for(side, shown, true, np.random.default_rng(0))).ravel()[kept]
    simulation = free(panel, rules)
    replays = [follow(span, targets[span.rows]) for span in account_spans(simulation, simulation.usable())]
    earned_before_costs = np.array([gain(replay) + replay.costs().sum() for replay in replays])
    assert earned_before_costs.any()
    assert standard_errors(earned_before_costs) < LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("portfolio", [False, True])
@pytest.mark.parametrize("side", [1, -1], ids=["trend", "contrary"])
@pytest.mark.parametrize("kind", ["plain", "gaps", "halts"])
def test_a_policy_that_trades_gradually_earns_nothing_on_a_martingale(kind, side, portfolio):
    """The policy moves a third of the way toward a position that follows the last move, or that opposes it."""
    walk = market(kind)[0].frame.groupby("symbol", observed=True)
    moves = walk["close"].diff().fillna(0).to_numpy().reshape(PATHS, BARS)
    previous_closes = (100 * LEGS + moves.reshape(LEGS, -1).cumsum(1)).reshape(PATHS, BARS)[:, :1]
    bars = panel_of(kind, False).frame  # whose paths are shifted here, to join without a jump
    bars = repriced(bars, shift=(previous_closes - walk["close"].first().to_numpy()[:, None]).repeat(BARS))
    panel = Panel(bars)

    given = {"fee_bps": 0, "action_type": "continuous", "features": ["return_1"], "portfolio": portfolio}
    settings = MarketSettings.parse(given)
    layout = Layout.choose(panel, settings.features, 1, None, portfolio=portfolio)
    layout = layout.scaled(Scaling(np.zeros(1, np.float32), np.ones(1, np.float32)))
    weight = np.zeros((1, len(layout.observed) * (1 + portfolio)), np.float32)
    weight[0, -len(layout.observed)] = side
    model = BandedPerceptron([(weight, np.zeros(1, np.float32))], signal_gain=0.0, half_width=0.1, rate=1 / 3)

    policy = Policy(model, layout, settings, "direct")
    records = list(backtest_period(policy, Simulation.build(panel, settings, layout), Period(), episode_bars=BARS))
    assert np.mean([len(record.fills) for record in records]) > BARS / 3
    assert standard_errors(np.array([gain(record) for record in records])) < LIMIT


def test_every_trading_rule_is_drawn():
    drawn = {*RULES, *LIMITS, *WHOLE_LIMITS, *TERMS, *DRAWN_OTHERWISE}
    assert set(MarketSettings.model_fields) == drawn | COSTS | NOT_RULES
