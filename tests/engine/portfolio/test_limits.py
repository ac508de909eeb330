"""The limits on a whole portfolio, against numbers worked by hand and properties that must always hold."""

import gymnasium
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linprog

import tradesim
from tests.support.bars import bars_of, several
from tests.support.panels import ENV_ID, EVERY_LIMIT, portfolio, ragged, random_weights, wide, with_members
from tradesim import InputError, Notice
from tradesim.engine.settings import MarketSettings
from tradesim.evaluation.signal import signal
from tradesim.market.risk.estimate import risk_model

pytestmark = [pytest.mark.filterwarnings("ignore::tradesim.Notice"), pytest.mark.slow]
FREE = {"fee_bps": 0, "max_drawdown": 0.999}  # The drawdown limit never acts. It lets all these tests share a kernel.
NAN = np.nan


def traded(rows, member=None, **settings):
    """Backtest rows of weights on symbols A, B, C... whose prices never move."""
    names = list("ABCDE"[: len(rows[0])])
    bars = several(**{name: bars_of(*[10] * (len(rows) + 1)) for name in names})
    if member is not None:
        bars["member"] = np.array([*member, member[-1]]).T.ravel()
    return portfolio(bars, pd.DataFrame(rows, wide(bars).index[:-1], names), **FREE | settings)


def weights_after(rows, **settings):
    return traded(rows, **settings).weights.to_numpy()[1:]


def factor_bars(symbols=8, count=260, seed=0):
    """Return daily bars with one common factor. Each opens at the last close, so orders fill as they were decided."""
    random = np.random.default_rng(seed)
    returns = np.outer(random.normal(0, 0.01, count), np.linspace(0.3, 1.8, symbols))
    close = 100 * (1 + returns + random.normal(0, 0.008, (count, symbols))).cumprod(axis=0)
    open_ = np.r_[close[:1], close[:-1]]
    columns = {"open": open_, "high": np.maximum(open_, close), "low": np.minimum(open_, close), "close": close}
    columns["volume"] = 1e4 * np.exp(random.normal(0, 0.1, close.shape).cumsum(axis=0))
    bars = pd.DataFrame({name: values.T.ravel() for name, values in columns.items()})
    bars.insert(0, "symbol", np.repeat([f"S{symbol}" for symbol in range(symbols)], count))
    bars.insert(0, "timestamp", np.tile(pd.date_range("2020-01-01", periods=count), symbols))
    return with_members(tradesim.load_bars(bars), seed)


BARS = factor_bars()


def ordered_weights(result, bars=BARS):
    """Return the weights just after each decision's orders have filled, and just before."""
    values = result.records[0].holdings[1:] * wide(bars).to_numpy()[:-1]
    return values / result.equity.to_numpy()[:-1, None], result.weights.to_numpy()[:-1]


@pytest.mark.parametrize(
    ("targets", "limits", "expected"),
    [
        ([0.4, 0.2, -0.3], {"max_net": 0}, [0.2, 0.1, -0.3]),
        ([0.1, -0.2, -0.6], {"max_net": 0.3}, [0.1, -0.1, -0.3]),
        ([0.6, 0.4, 0.0], {"max_net": 0.5}, [0.3, 0.2, 0.0]),
        ([1.4, 0.0, -0.6], {"max_net": 0}, [0.5, 0.0, -0.5]),
        ([0.9, 0.1, -0.6], {"max_net": 0, "max_weight": 0.3}, [0.225, 0.075, -0.3]),
        ([0.5, 0.5, -0.5], {"max_weight": 0.2, "per_symbol.B.max_weight": 0.4, "max_net": 9}, [0.2, 0.4, -0.2]),
        ([0.5, -0.5, -0.5], {"min_weight": -0.1, "per_symbol.A.max_weight": 0}, [0.0, -0.1, -0.1]),
        ([0.0, 0.5, 0.5], {"per_symbol.A.min_weight": 0.2}, [0.2, 0.4, 0.4]),
    ],
)
def test_weights_are_cut_as_worked_by_hand(targets, limits, expected):
    assert_allclose(weights_after([targets], **limits), [expected], atol=1e-12)


def test_new_weights_balance_a_position_that_is_left_alone():
    weights = weights_after([[0.3, -0.3, 0.0], [NAN, -0.5, 0.4]], max_net=0, max_gross=2)
    assert_allclose(weights[1], [0.3, -0.5, 0.2])


def test_max_turnover_goes_part_of_the_way_and_the_band_does_not_block_its_steps():
    result = traded([[0.6, -0.2, 0.01]] * 5, max_turnover=0.2, no_trade_band=0.1)
    steps = [[0.15, -0.05, 0], [0.3, -0.1, 0], [0.5, -0.1, 0], [0.5, -0.1, 0], [0.5, -0.1, 0]]
    assert_allclose(result.weights[1:], steps, atol=1e-9)
    assert result.metrics["limits"]["max_turnover"] == 3


def test_a_sale_from_the_universe_comes_first_and_may_exceed_max_turnover():
    member = [[1, 1, 1]] * 4 + [[0, 1, 1]]
    with pytest.warns(Notice, match="In 1 decision more than max_turnover = 0.2"):
        weights = weights_after(
            [[0.6, 0.2, 0]] * 4 + [[0.6, 0, 0.2]], member=member, universe="member", max_turnover=0.2
        )
    assert_allclose(weights[-2:], [[0.6, 0.2, 0], [0, 0.2, 0]], atol=1e-12)


@pytest.mark.parametrize(("rebalance", "sold_at"), [(1, 1), (3, 3)])
def test_a_symbol_that_leaves_the_universe_is_sold_at_the_next_rebalance_without_a_target(rebalance, sold_at):
    rows = [[0.5, 0.5]] + [[NAN, NAN]] * 4
    weights = weights_after(rows, member=[[1, 1]] + [[0, 1]] * 4, universe="member", rebalance=rebalance)
    assert_allclose(weights, [[0.5, 0.5]] * sold_at + [[0, 0.5]] * (5 - sold_at))


def test_a_neutral_limit_on_longs_alone_holds_nothing_and_says_why():
    with pytest.warns(Notice, match="max_net could be met only by holding nothing"):
        assert not weights_after([[0.6, 0.4]], max_net=0).any()


def test_max_turnover_counts_what_is_traded_at_the_open_after_a_gap():
    bars = ragged(120, ends=False).query("symbol in ['A', 'B']")
    result = portfolio(bars, random_weights(bars, size=0.2), max_turnover=0.03, **FREE)
    opens = wide(bars, "open").fillna(0).to_numpy()[1:]
    holdings = result.records[0].holdings
    gaps = (holdings[:-1] * (opens - wide(bars).fillna(0).to_numpy()[:-1])).sum(axis=1)
    turnover = np.abs(np.diff(holdings, axis=0) * opens).sum(axis=1) / (result.equity.to_numpy()[:-1] + gaps)
    assert turnover.max() == pytest.approx(0.03)


DRAWN = {
    "portfolio_vol": (0.05, 0.3),
    "max_net": (0, 0.2),
    "max_beta": (0, 0.1),
    "max_turnover": (0.1, 0.6),
    "max_weight": (0.15, 0.4),
    "min_weight": (-0.1,),
    "max_gross": (0.6, 3),
    "universe": ("member",),
    "universe_top": (5,),
    "beta_to": ("S3", "S0=0.5,S7=0.5"),
    "per_symbol.S2.max_weight": (0.05,),
}


def drawn_limits(draw):
    random = np.random.default_rng(draw)
    return {"max_net": 9} | {
        name: values[random.integers(len(values))] for name, values in DRAWN.items() if random.random() < 0.5
    }


@pytest.mark.parametrize("draw", range(40))
def test_every_limit_holds_after_every_rebalance(draw):
    limits = drawn_limits(draw)
    targets = random_weights(BARS, draw, size=0.3, keeping=0)
    result = portfolio(BARS, targets, **FREE | limits)
    simulation = result.records[0].simulation
    after, before = ordered_weights(result)
    risk = risk_model(simulation.panel)
    covariances = np.array([risk.covariance(time) for time in range(len(after))])
    members = simulation.members[:-1]
    slack = 1e-9
    assert np.abs(after).sum(axis=1).mean() > 0.05

    assert not after[~members].any()
    assert members.sum(axis=1).max() <= limits.get("universe_top", 8)
    assert np.abs(after).sum(axis=1).max() <= limits.get("max_gross", 1) + slack
    assert np.abs(after).max() <= limits.get("max_weight", 9) + slack
    assert np.abs(after[:, 2]).max() <= limits.get("per_symbol.S2.max_weight", 9) + slack
    assert after.min() >= limits.get("min_weight", -9) - slack
    assert np.abs(after.sum(axis=1)).max() <= limits["max_net"] + slack

    mixes = {"S3": np.eye(8)[3], "S0=0.5,S7=0.5": np.eye(8)[[0, 7]].mean(axis=0)}
    benchmark = members * 0 + mixes.get(limits.get("beta_to"), members / members.sum(axis=1, keepdims=True))
    with_benchmark = np.einsum("tij,tj->ti", covariances, benchmark)
    betas = (after * with_benchmark).sum(axis=1) / (benchmark * with_benchmark).sum(axis=1)
    assert np.abs(betas).max() <= limits.get("max_beta", 99) + 1e-5

    if "max_turnover" in limits:
        excesses = np.abs(after - before).sum(axis=1) > limits["max_turnover"] + slack
        assert excesses.sum() == result.metrics["limits"]["above_max_turnover"]
        assert "universe" in limits or "universe_top" in limits or excesses.mean() < 0.05
    else:
        assert (after * targets.to_numpy()[:-1] >= 0).all()
        volatility = np.sqrt(np.einsum("ti,tij,tj->t", after, covariances, after))
        assert volatility.max() <= 1.06 * limits.get("portfolio_vol", 99)


def test_a_book_that_is_neutral_twice_over_is_flat_only_if_no_cuts_could_leave_it_anything():
    """A linear program keeps the most by closing whole positions. Cutting in proportion keeps less, but not little."""
    targets = random_weights(BARS, size=0.05, keeping=0)
    result = portfolio(BARS, targets, max_net=0, max_beta=0, **FREE)
    after, _ = ordered_weights(result)
    betas = result.records[0].simulation.market.limits.betas
    largest = []
    for wanted, beta in zip(targets.to_numpy()[100:160], betas[100:160], strict=True):
        best = linprog(-np.abs(wanted), A_eq=[wanted, wanted * beta], b_eq=[0, 0], bounds=(0, 1))
        largest.append(-best.fun)
    sizes = np.abs(after[100:160]).sum(axis=1)
    assert_array_equal(sizes > 1e-9, np.array(largest) > 1e-9)
    assert sizes.sum() > sum(largest) / 2


def test_a_small_book_that_stops_being_neutral_is_sold_no_faster_than_max_turnover():
    targets = {"S3": 0.25, "S4": -0.5, "S5": 0.25}  # The betas are close, so their order changes now and then.
    with pytest.warns(Notice, match="the beta stayed above max_beta = 0"):
        result = portfolio(BARS, targets, max_net=0, max_beta=0, max_turnover=0.1, **FREE)
    after, before = ordered_weights(result)
    limits = result.metrics["limits"]
    assert np.abs(after).sum(axis=1).max() > 0.5
    assert np.abs(after - before).sum(axis=1).max() < 0.11  # The cut for max_net comes on top of the last sale.
    assert np.abs(after.sum(axis=1)).max() < 1e-9
    betas = (after * result.records[0].simulation.market.limits.betas[:-1]).sum(axis=1)
    assert np.count_nonzero(np.abs(betas) > 1e-5) == limits["above_max_beta"]


@pytest.mark.parametrize("size", [0.01, 30])
def test_portfolio_vol_scales_up_and_down_to_its_target(size):
    targets = dict.fromkeys(wide(BARS), size)
    result = portfolio(BARS, targets, portfolio_vol=0.3, max_gross=5, **FREE)
    after, _ = ordered_weights(result)
    predicted = risk_model(result.records[0].simulation.panel).volatility_of(after, range(len(after)))
    assert_allclose(predicted, 0.3, rtol=0.0501)
    assert result.equity[60:].pct_change().std() * 365**0.5 == pytest.approx(0.3, rel=0.15)
    assert np.count_nonzero(np.abs(np.diff(after[60:, 0])) > 1e-9) < 30  # The scale seldom changes.


@pytest.mark.parametrize("floor", [{}, {"per_symbol.S1.min_weight": 0.05}])
def test_the_steps_variance_is_the_risk_models(floor):
    targets = random_weights(BARS, size=0.3, keeping=0)[200:]
    result = portfolio(BARS, targets, start=targets.index[0], portfolio_vol=0.1, max_gross=9, **FREE | floor)
    first = result.records[0].holdings[1] * wide(BARS).to_numpy()[200] / result.equity.iloc[0]
    predicted = risk_model(result.records[0].simulation.panel).volatility_of(first[None], range(200, 201))
    assert predicted == pytest.approx([0.1], rel=1e-3 if floor else 1e-6)


def test_portfolio_vol_corrects_for_risk_that_the_model_cannot_see():
    """Two symbols are uncorrelated on the whole, but the policy knows the days on which they move together."""
    random = np.random.default_rng(0)
    together = random.choice([-1.0, 1.0], 1500)
    moves = random.normal(0, 0.01, 1500)
    closes = 100 * np.exp(np.cumsum([moves, together * moves], axis=1))
    times = pd.date_range("2015", periods=1500, tz="UTC")
    bars = pd.concat(
        pd.DataFrame({"timestamp": times, "symbol": name, "open": np.r_[100, close[:-1]], "close": close})
        for name, close in zip("AB", closes, strict=True)
    )
    bars = bars.assign(high=bars[["open", "close"]].max(axis=1), low=bars[["open", "close"]].min(axis=1))
    weights = pd.DataFrame({"A": 1.0, "B": np.roll(together, -1)}, times)
    result = portfolio(bars, weights, portfolio_vol=0.1, max_gross=5, **FREE)
    # Without the correction it would be 14%.
    assert result.equity[500:].pct_change().std() * 365**0.5 == pytest.approx(0.105, abs=0.01)


def remembered(closes, targets, days=None, **settings):
    """Return what portfolio_vol remembers after a daily backtest of one symbol, and the backtest's returns."""
    bars = several(A=bars_of(*closes))
    days = range(len(closes)) if days is None else days
    bars["timestamp"] = pd.Timestamp("2020", tz="UTC") + pd.to_timedelta(list(days), "D")
    weights = pd.DataFrame({"A": targets}, bars["timestamp"])
    result = portfolio(bars, weights, portfolio_vol=0.1, max_gross=5, **FREE | settings)
    return result.records[0].vol_state, result.equity.pct_change().to_numpy()[1:]


def faded_sum(values):
    """Return the sum of daily values, with a half-life of a year."""
    return sum(value / (1 + np.log(2) / 365.25) ** age for age, value in enumerate(reversed(values)))


def test_the_overshoot_counts_the_bars_that_are_held_even_if_unchanged_and_not_those_that_only_earn_interest():
    state, _ = remembered([100, 100, 101, 101, 101, 100] + [100] * 6, [1] * 6 + [0] * 6, risk_free=0.05)
    assert state.years == pytest.approx(faded_sum([1 / 365.25] * 6))


def test_the_overshoot_is_measured_against_the_aim_that_sized_the_positions():
    closes = [100] * 2 + [110, 100] * 10
    state, returns = remembered(closes, [1] + [NAN] * 21)
    assert state.aim == 0.1
    assert state.surprises > 2 * state.years
    assert state.surprises == pytest.approx(faded_sum(np.minimum((returns / 0.1) ** 2, 0.1 + 4 / 365.25)))


def test_one_return_across_a_long_gap_counts_for_a_tenth_of_a_year():
    state, returns = remembered([100, 101, 100, 101, 110], [0, 0, 0, 1, 1], days=[0, 1, 2, 3, 3 + 1461])
    assert state.years == 0.1
    assert state.surprises == pytest.approx((returns[-1] / 0.1) ** 2 * 0.1 / 4)


def test_portfolio_vol_gives_way_to_max_gross_and_leaves_dust_small():
    with pytest.warns(Notice, match="could not reach portfolio_vol = 0.9. Raise max_gross"):
        after, _ = ordered_weights(portfolio(BARS, "equal-weight", portfolio_vol=0.9, **FREE))
    assert_allclose(after[60:], 1 / 8)
    assert portfolio(BARS, {"S0": 1e-9}, portfolio_vol=0.1, **FREE).weights.abs().max(axis=None) < 1e-6


def test_a_policy_that_trades_gradually_from_what_it_sees_is_not_scaled_twice():
    aim = np.linspace(-0.02, 0.05, 8)
    envs = gymnasium.make_vec(ENV_ID, 1, bars=BARS, portfolio_vol=0.2, max_gross=8, random_start=False, **FREE)
    position = envs.unwrapped.batch.simulation.layout.observed.index("position")
    observation, _ = envs.reset(seed=0)
    sizes = []
    for step in range(150):
        held = observation[0, :, position]  # An equal share is a weight of 1.
        observation, *_, info = envs.step([held + 0.2 * (aim * (step < 60) - held)])
        sizes.append(np.abs(info["position"]).sum())
        if step == 59:
            assert_allclose(observation[0, :, position], aim, rtol=0.1)
    assert sizes[59] > 3 * np.abs(aim).sum()
    assert sizes[-1] < 1e-4


def test_later_bars_change_no_earlier_weight():
    bars = with_members(ragged(200, ends=False))
    weights = random_weights(bars)
    cut = wide(bars).dropna().index[100]
    whole = portfolio(bars, weights, **EVERY_LIMIT).weights
    part = portfolio(bars[bars["timestamp"] <= cut], weights[:cut], **EVERY_LIMIT).weights
    assert part.to_numpy().any()
    assert_allclose(part, whole[: len(part)], atol=1e-12)


def test_the_order_of_the_symbols_changes_nothing():
    names = {f"S{symbol}": f"T{(3 * symbol + 2) % 8}" for symbol in range(8)}
    weights = random_weights(BARS)
    renamed = BARS.assign(symbol=BARS["symbol"].astype(str).map(names))
    first = portfolio(BARS, weights, **FREE | EVERY_LIMIT).weights.rename(columns=names)
    second = portfolio(renamed, weights.rename(columns=names), **FREE | EVERY_LIMIT).weights
    assert_allclose(first[second.columns], second, atol=1e-5)


def test_a_signal_has_the_weights_that_a_backtest_then_trades():
    weights = random_weights(BARS, keeping=0)
    after, _ = ordered_weights(portfolio(BARS, weights, **FREE | EVERY_LIMIT))
    bars = BARS[BARS["timestamp"] < weights.index[-1]]
    latest = signal(bars, weights[:-1], {"portfolio": True} | FREE | EVERY_LIMIT)
    assert_allclose(list(latest["targets"].values()), after[-1], atol=1e-9)


def test_orders_keep_to_the_limits_from_the_true_holdings():
    close = wide(BARS).iloc[-1]
    holdings = {"S0": 3000 / close["S0"], "S1": -3000 / close["S1"]}
    limits = FREE | {"max_net": 0, "max_turnover": 0.2}
    orders = tradesim.orders(BARS, {"S2": 0.5, "S3": -0.3}, holdings=holdings, cash=10_000, portfolio=True, **limits)
    values = dict(zip(orders["symbol"], orders["value"], strict=True))
    assert values == pytest.approx({"S0": -500, "S1": 500, "S2": 500, "S3": -500})


def test_orders_do_not_sell_everything_or_break_a_limit_without_a_word():
    def orders(bars, **limits):
        return tradesim.orders(bars, "equal-weight", holdings={"S0": 10}, cash=0, portfolio=True, **FREE | limits)

    with pytest.raises(InputError, match="no volume"):
        orders(BARS.assign(volume=0), universe_top=3)
    with pytest.raises(InputError, match="above max_gross"):
        orders(BARS, min_weight=0.2)
    member = BARS["member"].astype(float).mask(BARS["timestamp"] == BARS["timestamp"].max())
    with pytest.warns(Notice, match="The universe is empty at the latest bar.*'member'"):
        assert orders(BARS.assign(member=member), universe="member")["units"].tolist() == [-10]


def test_an_env_trades_as_a_backtest_does():
    envs = gymnasium.make_vec(ENV_ID, 1, bars=BARS, random_start=False, **FREE | EVERY_LIMIT)
    envs.reset(seed=0)
    weights = random_weights(BARS)[64:]
    held = [envs.step([row])[-1]["position"][0].copy() for row in weights.to_numpy()[:100]]
    expected = portfolio(BARS, weights, start=weights.index[0], **FREE | EVERY_LIMIT).weights
    assert_allclose(held, expected[1:101], atol=1e-9)


def test_the_beta_is_to_the_benchmark_and_is_never_silently_to_another():
    weights = random_weights(BARS)
    limits = FREE | {"max_beta": 0}
    measured = portfolio(BARS, weights, benchmark="S3", **limits).weights
    assert_array_equal(measured, portfolio(BARS, weights, beta_to="S3", **limits).weights)
    assert not measured.equals(portfolio(BARS, weights, **limits).weights)
    with pytest.raises(InputError, match=r"benchmark is a file or a table\. Give beta_to"):
        portfolio(BARS, weights, benchmark=wide(BARS)["S3"], **limits)
    with pytest.raises(InputError, match="'SPY', which is no symbol of these bars"):
        portfolio(BARS, weights, beta_to="SPY", **limits)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_net": 0, "long_only": True}, "max_net = 0 needs shorts .* long_only"),
        ({"max_net": 0, "cash_account": True}, "max_net = 0 needs shorts .* cash_account"),
        ({"max_net": 0, "min_weight": 0}, "max_net = 0 needs shorts .* min_weight"),
        ({"per_symbol.S1.long_only": True}, "give per_symbol.S1.min_weight = 0"),
        ({"max_weight": 0}, "max_weight = 0 leaves nothing"),
        ({"max_weight": 0.1, "per_symbol.S1.min_weight": 0.2}, "min_weight = 0.2 for S1 is above max_weight = 0.1"),
        ({"long_only": True, "min_weight": -0.1}, "min_weight = -0.1 allows a short, and long_only"),
        ({"min_weight": 0.2}, "min_weight adds up to 1.6, which is above max_gross = 1"),
        ({"min_weight": 0.1, "max_net": 0.5}, "min_weight adds up to 0.8, which is above max_net = 0.5"),
        ({"per_symbol.S1.min_weight": 0.6, "max_net": 0}, "max_net = 0 then needs, that is above max_gross"),
    ],
)
def test_limits_that_cannot_be_met_together_are_refused_by_name(limits, message):
    with pytest.raises(InputError, match=message):
        portfolio(BARS, "equal-weight", **limits)


@pytest.mark.parametrize("name", DRAWN)
def test_a_portfolios_limit_is_refused_without_a_portfolio(name):
    with pytest.raises(InputError, match=f"{name} is for portfolios"):
        MarketSettings.parse({name: DRAWN[name][0]})
