"""The recorded cases. A case's name fixes its bars, settings and policy.

A name such as `backtest-portfolio-broker-07` gives what is run, the kind of account, the family of rules and a number.
Rarer rules need kernels of their own, so `-k plain` or `-k "backtest-single"` compiles less than the whole set.
Only tradesim's public interface is used, so the same cases run on any version.
"""

import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd

import tradesim
from tests.support import random_markets as markets
from tests.support.random_markets import Dice

RELEASES = Path(__file__).parents[1] / "releases"
STORED_POLICIES = {
    "single": (
        "0.1.0/stored/ppo",
        "0.1.0/stored/dqn",
        "0.1.0/stored/continuous",
        "0.2.0/stored/ppo",
        "0.2.0/stored/forecast",
        "0.2.0/stored/gru",
    ),
    "portfolio": ("0.2.0/stored/portfolio", "0.2.0/stored/stopped-portfolio-ppo"),
}
CASE_COUNTS = {
    "backtest": {"plain": 16, "exits": 30, "margin": 24, "broker": 64},
    "network": {"plain": 6, "exits": 6, "broker": 6},
    "env": {"plain": 4, "exits": 6, "margin": 6, "broker": 10},
}
NAMES = [
    f"{kind}-{account}-{family}-{number:02}"
    for kind, counts in CASE_COUNTS.items()
    for account in ("single", "portfolio")
    for family, count in counts.items()
    for number in range(count)
]

DAYS = pd.bdate_range("2021-01-04", periods=300, tz="UTC")
HOURS = pd.date_range("2021-03-10", periods=200, freq="h", tz="UTC")  # New York's clocks change on the 14th
SESSIONS = ("09:00-16:00", "18:00-05:00", "02:00-07:00,10:00-20:00", "09:00-16:00 America/New_York")
ENVS = 5
ENV_STEPS = 60

BASIC_COSTS = {
    "fee_bps": (0, 2, 25, -1),
    "fee_per_unit": (0.01, 0.05),
    "spread_bps": (3, 20),
    "slippage_bps": (1, 8),
    "multiplier": (0.5, 5),
    "lot_size": (1, 5, 0.25),
    "tick_size": (0.01, 0.25),
    "cash": (3_000, 50_000),
    "no_trade_band": (0.05, 0.3),
    "loss_aversion": (1, 3),
}
EXITS_AND_CARRY = {
    "fee_fixed": (1, 20),
    "impact_bps": (10, 80),
    "borrow_bps_per_day": (1, 10),
    "interest_bps_per_day": (2, 6),
    "stop_loss": (0.01, 0.04),
    "take_profit": (0.015, 0.06),
    "trailing_stop": (0.02, 0.05),
    "maintenance_margin": (0.1, 0.2),
    "max_drawdown": (0.15, 0.4),
    "max_leverage": (0.4, 0.9),
}
BROKER_TERMS = {
    "limit_bps": (0, 12, 60),
    "max_volume_share": (0.01, 0.08),
    "fee_min": (2, 15),
    "stop_atr": (0.7, 2),
    "take_profit_atr": (1, 3),
    "risk_free": (0.05, -0.01),
}
PORTFOLIO_LIMITS = {"max_gross": (0.6, 2, 4.5), "max_weight": (0.3, 1.5), "long_only": (True,)}
COMMON_REWARDS = {"v6": (0, 0.5), "pnl": (1, 8), "drawdown": (2,)}
RARE_REWARDS = {"ruin": (5,), "sharpe": (1,)}


def run(name):
    """Run the named case, and return its results as a dict of columns."""
    kind, account, family, number = name.split("-")
    dice = Dice(name)
    bars, settings = draw_market(dice, family, portfolio=account == "portfolio")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", tradesim.Notice)
        if kind == "env":
            return _run_env(dice, bars, settings)
        if kind == "network":
            policies = STORED_POLICIES[account]
            return _run_stored_policy(policies[int(number) % len(policies)], bars, settings)
        draw_policy = _draw_weights if account == "portfolio" else _draw_targets
        policy = draw_policy(dice, bars, settings)
        return _columns_of(tradesim.backtest(bars, policy, seed=int(number), **settings))


def draw_market(dice, family, portfolio):
    """Return random bars, and settings that suit them and each other."""
    hourly = dice.chance(0.35)
    times = HOURS if hourly else DAYS[: dice.pick(150, 150, 150, 300)]
    symbols = markets.SYMBOLS[: dice.pick(3, 4) if portfolio else dice.pick(1, 1, 2)]
    settings = {"trust": "jumps,dividends", "vouch": "splits", "portfolio": portfolio}
    settings["reward"] = dice.some(COMMON_REWARDS, 0.5)
    settings |= dice.some(BASIC_COSTS, 0.3)
    settings |= _draw_portfolio_limits(dice, hourly) if portfolio else _draw_sizing(dice)
    if dice.chance(0.2):
        settings["per_symbol"] = {symbols[-1]: {"fee_bps": 12, "multiplier": 2, "lot_size": 2}}
    if dice.chance(0.15):
        settings |= {"start": times[20].isoformat(), "end": times[-8].isoformat()}
    flaws = _some_flaws(dice, 0.35, markets.shock, markets.drop_bars, markets.list_late)
    if family != "plain":
        flaws += _add_exits_and_carry(dice, settings, 0.3 if family == "exits" else 0.15)
    if family == "broker" or (family == "margin" and dice.chance(0.4)):
        flaws += _add_broker_terms(dice, settings, hourly)
    if family == "margin":
        _add_leverage(dice, settings)
        flaws.insert(0, markets.shock)
    if dice.chance(0.4):
        flaws.append(markets.end_early if family == "plain" else dice.pick(markets.end_early, markets.delist))
    if family != "plain" and dice.chance(0.15):
        flaws.append(markets.lose_opens)
    return markets.draw_bars(dice, times, symbols, flaws, 0.008 if hourly else 0.018), settings


def _some_flaws(dice, probability, *flaws):
    return [flaw for flaw in flaws if dice.chance(probability)]


def _draw_sizing(dice):
    if dice.chance(0.25):
        return {"sizing": "units", "positions": dice.pick((-40, 0, 40), (-300, -20, 0, 75, 400))}
    positions = dice.pick((-1, 0, 1), (0, 0.5, 1), (-1, -0.4, 0, 0.3, 1), (-4, -2, 0, 2, 4))
    return {"positions": positions, "action_type": dice.pick("discrete", "discrete", "continuous")}


def _draw_portfolio_limits(dice, hourly):
    periods = ("1d", "2d") if hourly else ("1w", "2w", "1mo", "month-end", "quarter-end")
    return dice.some(PORTFOLIO_LIMITS, 0.4) | {"rebalance": dice.pick(1, 1, 4, dice.pick(*periods))}


def _add_exits_and_carry(dice, settings, probability):
    """Add stops, margin, carry and sizing by risk to the settings, and return flaws for the bars that go with them."""
    settings |= dice.some(EXITS_AND_CARRY, probability)
    settings["reward"] |= dice.some(RARE_REWARDS, 0.4)
    flaws = _some_flaws(dice, probability, markets.add_funding, markets.add_spreads)
    if settings.get("sizing") != "units" and dice.chance(0.2):
        settings |= {"vol_target": dice.pick(0.1, 0.5), "max_leverage": dice.pick(1, 3)}
    if dice.chance(0.4):
        settings["halts"] = dice.chance(0.85)
        flaws.append(markets.halt)
    return flaws


def _add_broker_terms(dice, settings, hourly):
    """Add a broker's terms to the settings, and return flaws for the bars that go with them."""
    settings |= dice.some(BROKER_TERMS, 0.3)
    flaws = []
    if "limit_bps" in settings and dice.chance(0.5):
        settings["maker_fee_bps"] = dice.pick(-1, 1)
    if "tick_size" in settings and dice.chance(0.5):
        settings["slippage_ticks"] = dice.pick(1, 2)
    if "risk_free" not in settings and dice.chance(0.15):
        flaws.append(markets.add_interest_rates)
    if hourly and dice.chance(0.8):
        settings |= {"session": dice.pick(*SESSIONS), "flat_overnight": dice.chance(0.6)}
    if not hourly and dice.chance(0.3):
        settings["price_limit"] = markets.PRICE_LIMIT
        flaws.append(markets.lock_prices)
    if dice.chance(0.2):
        flaws.append(markets.roll_contracts)
    elif not hourly and dice.chance(0.5):
        settings["dividends_in_prices"] = False
        flaws += _some_flaws(dice, 0.7, markets.pay_dividends, markets.split_shares)
    if dice.chance(0.25):
        for name in ("positions", "sizing", "max_gross", "max_leverage", "maintenance_margin"):
            settings.pop(name, None)
        settings["cash_account"] = True
    return flaws


def _add_leverage(dice, settings):
    """Let the account borrow enough to be called for margin or ruined."""
    for name in ("max_leverage", "max_weight", "vol_target", "cash_account", "max_drawdown", "trailing_stop"):
        settings.pop(name, None)
    settings |= {"max_gross": 7} if settings["portfolio"] else {"sizing": "equity", "positions": (-4, -2, 0, 7)}
    settings |= {"no_trade_band": 0, "maintenance_margin": dice.pick(0, 0.12)}


def _hold_for_a_while(dice, draws):
    """Return the draws with about two in three replaced by the one before, so that positions last several bars."""
    changes = dice.state.random_sample(len(draws)) < 0.3
    return draws[np.maximum.accumulate(np.where(changes, np.arange(len(draws)), 0))]


def _trend_if_it_trades(bars):
    """Return the trend baseline if the bars outlast its warm-up, and otherwise the momentum baseline."""
    return "trend" if bars["timestamp"].nunique() == len(DAYS) else "momentum"


def _draw_targets(dice, bars, settings):
    """Return a policy for single symbols: a baseline, an array, a column or a function."""
    positions = settings.get("positions", (0, 1))
    kind = dice.pick("baseline", "array", "array", "array", "column", "function")
    if kind == "baseline":
        return dice.pick("buy-and-hold", "momentum", "random", "random", _trend_if_it_trades(bars))
    continuous = settings.get("action_type") == "continuous"
    if kind == "function":
        actions = (np.array([min(positions)]), np.array([max(positions)])) if continuous else (0, len(positions) - 1)
        return lambda observation: actions[int(observation[2] > 0.0123)]
    if continuous:
        draws = dice.state.uniform(min(positions), max(positions), len(bars)).round(2)
    else:
        draws = dice.state.choice(positions, len(bars)).astype(float)
    if kind == "array":
        return _hold_for_a_while(dice, draws)
    bars["target"] = _hold_for_a_while(dice, draws)
    return "column:target"


def _draw_weights(dice, bars, settings):
    """Return a policy for a portfolio: a baseline, a table, a dict, a column or a function."""
    symbols = bars["symbol"].unique()
    kind = dice.pick("baseline", "baseline", "table", "table", "table", "dict", "column", "function")
    if settings.get("max_gross", 1) > max(PORTFOLIO_LIMITS["max_gross"]):
        kind = dice.pick("table", "column")  # the others would not use the leverage
    if kind == "baseline":
        return dice.pick("equal-weight", "inverse-volatility", "buy-and-hold", "random", _trend_if_it_trades(bars))
    if kind == "function":
        return lambda observation: np.where(observation[:, 2] > 0.0123, 0.9, -0.4)
    size = dice.pick(0.4, 1.0) * settings.get("max_gross", 1)
    if kind == "dict":
        return dict(zip(symbols, dice.state.uniform(-size, size, len(symbols)).round(2), strict=True))
    if kind == "column":
        bars["target"] = _hold_for_a_while(dice, dice.state.uniform(-size, size, len(bars)).round(2))
        return "column:target"
    times = pd.DatetimeIndex(bars["timestamp"].unique()).sort_values()
    weights = _hold_for_a_while(dice, dice.state.uniform(-size, size, (len(times), len(symbols))).round(2))
    weights[dice.state.random_sample(weights.shape) < 0.1] = 0.0
    weights[dice.state.random_sample(weights.shape) < 0.1] = np.nan
    return pd.DataFrame(weights, times, symbols)


def _run_stored_policy(folder, bars, settings):
    """Backtest a network that a release stored, without the settings that would change its actions or inputs."""
    fixed = ("positions", "sizing", "action_type", "cash_account", "session", "flat_overnight", "vol_target")
    fixed += ("max_gross", "long_only", "no_trade_band")
    allowed = {name: value for name, value in settings.items() if name not in fixed}
    return _columns_of(tradesim.backtest(bars, RELEASES / folder, **allowed))


def _columns_of(result):
    """Return a backtest's tables by column, its metrics (overall, then by symbol) and its counts of fills."""
    columns = {"equity": result.equity, "rewards": result.rewards}
    for table in ("fills", "trades", "history"):
        columns |= {f"{table}.{name}": values for name, values in getattr(result, table).items()}
    if hasattr(result, "weights"):
        columns["weights"] = result.weights.to_numpy()
    for reason, count in result.fills["reason"].value_counts().items():
        columns[f"count.{reason}"] = [count]
    metrics = dict(result.metrics)
    for row in (metrics, *metrics.pop("symbols", {}).values()):
        for name, value in row.items():
            columns.setdefault(f"metrics.{name}", []).append(value)
    return columns


def _run_env(dice, bars, settings):
    """Step a few envs through several short episodes with random actions, and return all that they gave."""
    env_id = "tradesim:tradesim/Portfolio-v0" if settings.pop("portfolio") else "tradesim:tradesim/Trading-v0"
    mode = dice.pick("NextStep", "SameStep", "Disabled")
    settings |= {"episode_bars": dice.pick(9, 25), "window": dice.pick(1, 1, 3), "random_start": dice.chance(0.8)}
    envs = gymnasium.make_vec(env_id, ENVS, bars=bars, device="cpu", autoreset_mode=mode, **settings)
    columns = {}

    def keep(**arrays):
        for name, values in arrays.items():
            columns.setdefault(name, []).append(np.ravel(values))

    observations, info = envs.reset(seed=dice.pick(0, 1, 2), options={"stagger": dice.chance(0.3)})
    keep(observations=observations)
    actions = _draw_actions(dice, envs.action_space)
    for _ in range(ENV_STEPS):
        if dice.chance(0.4):
            actions = _draw_actions(dice, envs.action_space)
        observations, rewards, terminated, truncated, info = envs.step(actions)
        keep(observations=observations, rewards=rewards, terminated=terminated, truncated=truncated)
        keep(**{name: info[name] for name in ("equity", "position", "shortfall", "leg_reward") if name in info})
        ended = terminated | truncated
        if mode == "SameStep" and ended.any():
            keep(final_observations=info["final_obs"][ended], final_equity=info["final_info"]["equity"][ended])
        if mode == "Disabled" and ended.any():
            observations, info = envs.reset(options={"reset_mask": ended})
            keep(observations=observations)
    envs.close()
    return {name: np.concatenate(parts) for name, parts in columns.items()}


def _draw_actions(dice, space):
    if isinstance(space, gymnasium.spaces.MultiDiscrete):
        return dice.state.randint(space.nvec[0], size=space.shape)
    return dice.state.uniform(space.low, space.high).astype(np.float32)
