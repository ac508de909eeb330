"""`audit`: checks training settings on synthetic markets whose answer is known, and the user's bars for look-ahead."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tradesim.backtesting import describe_return, score_policy
from tradesim.engine import PORTFOLIO_SETTINGS, Simulation
from tradesim.envs import run_scripts, safe_pnl_weight
from tradesim.errors import notify
from tradesim.market import AVAILABLE_FEATURES, SESSION_FEATURES, Panel, Period, ReadSettings, Source, planted_signal
from tradesim.validation import best_band_bps, leak_advice, measure_features
from tradesim_agents.experiments.independence import independent_bars
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.preparing import prepare_simulation, split_periods
from tradesim_agents.training.settings import TrainSettings
from tradesim_agents.training.trainer import fit
from tradesim_agents.training.unused import check_unused

# The size of a control market, which is a synthetic one to train on.
MIN_BARS = 200  # fewer cannot be split into periods
MAX_BARS = 400_000
MIN_BARS_FOR_ONE_MARKET = 20_000  # with fewer, luck is large, so the median of `MARKETS` counts
MARKETS = 3
TEST_BARS = 200_000  # of the separate market that the trained policies are scored on
BARS_PER_YEAR = 24 * 365.25  # A control market has hourly bars, round the clock.

SIGNAL_STRENGTH = 0.15  # the planted signal's correlation with the next return
BAND_THRESHOLDS = np.arange(0, 2.51, 0.1)  # in standard deviations of the signal
MIN_SHARE_OF_BAND = 0.5  # of the best band rule's return
MAX_NOISE_COST_BPS = 0.25  # a bar: under 5 bp fees, a reversal every 40 bars

# These belong to the user's own bars, and mean nothing on a control market.
DATA_SETTINGS = {*ReadSettings.model_fields, "start", "end", "split", "per_symbol", "init_from", "vouch"}
# These suit the prices and hours of the user's instrument, and not a control market's.
INSTRUMENT_SETTINGS = (
    "sizing",
    "multiplier",
    "lot_size",
    "tick_size",
    "fee_per_unit",
    "slippage_ticks",
    "session",
    "calendar",
    "flat_overnight",
    "risk_free",
    "max_volume_share",
)


@dataclass(frozen=True)
class Check:
    """The outcome of one `tradesim audit` check of training settings: whether it passed, its finding and advice."""

    name: str
    passed: bool
    finding: str
    advice: str  # empty when it passed
    figures: dict[str, Any]


def audit(bars: Source, given: dict[str, Any], on_check: Callable[[str], None] = lambda name: None) -> dict[str, Any]:
    """Check that the `given` training settings resist reward hacking, learn a known signal and do not trade noise.

    The checks run on synthetic markets. If `bars` are given, their features are checked for look-ahead, and the
    synthetic markets get as many independent bars. `on_check` is called with each check's name before it runs. Return
    the result that `--json` prints.
    """
    settings = TrainSettings.parse(given)
    check_unused(settings)
    panel = None if bars is None else Panel.read(bars, settings)
    control_settings = _for_control_markets(settings)

    on_check("reward")
    reward = check_reward(control_settings)
    checks = [reward]
    control_bars = MAX_BARS
    if panel is not None:
        on_check("leaks")
        checks.append(check_leaks(panel, settings))
        equivalent_bars = independent_bars(panel, Period.from_settings(settings))
        control_bars = min(max(equivalent_bars, MIN_BARS), MAX_BARS)
    on_check("signal")
    checks.append(check_signal(control_settings, control_bars))
    on_check("noise")
    checks.append(check_noise(control_settings, control_bars))
    return {
        "passed": all(check.passed for check in checks),
        "gameable": not reward.passed,
        "checks": [asdict(check) for check in checks],
    }


def _for_control_markets(settings: TrainSettings) -> TrainSettings:
    """Return the user's settings, adapted to hourly synthetic bars that are priced near 100."""
    kept = {name: value for name, value in settings.plain().items() if name not in DATA_SETTINGS}
    if settings.features is not None:
        built_in = [name for name in settings.features if name in AVAILABLE_FEATURES and name not in SESSION_FEATURES]
        kept["features"] = [*built_in, "feature_signal"]
    if settings.slow_timeframe is not None:
        kept["slow_timeframe"] = "4h"
    if settings.sizing == "units":
        kept["positions"] = [position * settings.position_scale for position in settings.positions]
        kept["no_trade_band"] = settings.no_trade_band * settings.position_scale

    if settings.portfolio:
        notify("Each control market has one symbol, so they run without the portfolio and its limits.")
        kept = {
            name: value for name, value in kept.items() if name not in ("portfolio", "positions", *PORTFOLIO_SETTINGS)
        }

    defaults = TrainSettings()
    dropped = [name for name in INSTRUMENT_SETTINGS if kept.get(name) != defaults.lookup(name)]
    if dropped:
        notify(f"The control markets are hourly and priced near 100, so they run without your {', '.join(dropped)}.")
    return TrainSettings.parse({name: value for name, value in kept.items() if name not in INSTRUMENT_SETTINGS})


def check_reward(settings: TrainSettings) -> Check:
    """Check that no hard-coded trading strategy earns reward on pure noise, where no money can be made."""
    earned = run_scripts(settings.market())
    pnl_weight = settings.reward.pnl
    rewards = {name: earnings.mean_reward(pnl_weight) for name, earnings in earned.items()}
    figures = {name: {"reward": rewards[name], "return_bps": earned[name].return_bps} for name in earned}
    exploiting = [name for name, earnings in earned.items() if earnings.games_reward(pnl_weight)]
    if not exploiting:
        return Check("reward", True, "No scripted policy earns reward on noise.", "", figures)

    worst = max(exploiting, key=lambda name: rewards[name])
    finding = (
        f"The reward is gameable: on noise, the script '{worst}' earns {rewards[worst]:+.3g} "
        f"reward a bar while its money returns {describe_return(earned[worst].return_bps, BARS_PER_YEAR)}."
    )
    custom_reward = earned[worst].custom_term
    if custom_reward >= rewards[worst] / 2:
        advice = f"Your reward_fn pays it {custom_reward:+.3g} a bar. Change it so that only profit is paid."
    else:
        weight = safe_pnl_weight(earned, above=pnl_weight)
        flags = f"--set reward.pnl={weight:g}" if weight else "--set reward.v6=0 --set reward.pnl=1"
        advice = f"Pay for each bar's profit and loss: {flags}."
    return Check("reward", False, finding, advice, figures)


def check_leaks(panel: Panel, settings: TrainSettings) -> Check:
    """Check that none of the user's feature columns predicts later returns so well that it must look ahead."""
    columns = panel.frame.columns.difference(settings.vouch or (), sort=False)
    predictions = measure_features(panel, columns, (), settings.portfolio)
    figures = {name: asdict(prediction) for name, prediction in predictions.items()}
    leaking = [name for name, prediction in predictions.items() if prediction.too_good]
    if leaking:
        finding = " ".join(predictions[name].finding(name) for name in leaking)
        return Check("leaks", False, finding, leak_advice(",".join(leaking)), figures)
    if not predictions:
        return Check("leaks", True, "The bars have no feature_* columns to check.", "", figures)
    finding = f"None of the {len(predictions)} feature columns predicts returns implausibly well."
    return Check("leaks", True, finding, "", figures)


def check_signal(settings: TrainSettings, bars: int) -> Check:
    """Check that an agent trained on `bars` synthetic bars learns the predictive signal that is built into them.

    To pass, it must earn at least half as much as the best threshold rule that trades the signal directly.
    """
    test_market = _test_market(settings, SIGNAL_STRENGTH)
    scores = _median_scores(settings, bars, SIGNAL_STRENGTH, test_market, ranked_by="return_bps")
    band_bps = best_band_bps(test_market, settings.market(), BAND_THRESHOLDS)
    figures = {**scores, "band_bps": band_bps}
    if band_bps <= 0:
        finding = "Under these costs even the best band rule loses on the planted signal, so there is nothing to learn."
        advice = "Check the cost settings; the control market's bars move 0.5% from a price of 100."
        return Check("signal", False, finding, advice, figures)

    share = scores["return_bps"] / band_bps
    passed = share >= MIN_SHARE_OF_BAND
    earned = describe_return(scores["return_bps"], BARS_PER_YEAR)
    finding = (
        f"From {bars:,} bars of a planted signal it earns {earned}, {share:.0%} of the best "
        f"band rule. So an edge whose correlation with the next return is {SIGNAL_STRENGTH} "
        f"{'could be found' if passed else 'would be missed'} in as many."
    )
    advice = "Use more bars, train for more steps, or go back to the default reward and learner settings."
    return Check("signal", passed, finding, "" if passed else advice, figures | {"share": share})


def check_noise(settings: TrainSettings, bars: int) -> Check:
    """Check that training on this many bars of pure noise gives a policy that pays almost nothing in costs."""
    scores = _median_scores(settings, bars, 0, _test_market(settings, 0), ranked_by="cost_bps")
    passed = scores["cost_bps"] <= MAX_NOISE_COST_BPS
    finding = (
        f"On pure noise it pays {scores['cost_bps'] * BARS_PER_YEAR / 1e4:.1%} a year in costs, "
        f"or {scores['cost_bps']:.3f} bp a bar (the limit is {MAX_NOISE_COST_BPS})."
    )
    advice = "It trades where there is no edge. Raise reward.pnl, or train for more steps."
    return Check("noise", passed, finding, "" if passed else advice, scores)


def _test_market(settings: TrainSettings, strength: float) -> Panel:
    """Return long synthetic bars for scoring, with a predictive signal of this strength and a seed of their own."""
    return Panel(planted_signal(TEST_BARS, strength, settings.seed + MARKETS))


def _median_scores(
    settings: TrainSettings, bars: int, strength: float, test_market: Panel, ranked_by: str
) -> dict[str, float]:
    """Train on a synthetic market with a signal of this strength, and return the policy's scores on `test_market`.

    With few `bars`, a policy is trained on each of several markets, and the median by the score `ranked_by` is used.
    """
    market_count = MARKETS if bars < MIN_BARS_FOR_ONE_MARKET else 1
    all_scores = []
    for seed in range(settings.seed, settings.seed + market_count):
        simulation = prepare_simulation(Panel(planted_signal(bars, strength, seed)), settings)
        splits = split_periods(simulation, settings)
        best, _ = fit(Problem.of(simulation, splits.train, splits.validation), settings)
        test_simulation = Simulation.build(test_market, best.policy.settings, best.policy.layout)
        all_scores.append(score_policy(best.policy, test_simulation, Period()))
    all_scores.sort(key=lambda scores: scores[ranked_by])
    return all_scores[market_count // 2] | {"bars": bars}
