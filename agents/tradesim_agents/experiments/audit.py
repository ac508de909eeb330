"""Checks a configuration on markets where the answer is known, and the user's bars for look-ahead."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tradesim.backtesting.scoring import score_policy
from tradesim.engine.simulation import Simulation
from tradesim.errors import notify
from tradesim.market.feature_names import AVAILABLE_FEATURES, SESSION_FEATURES
from tradesim.market.panel import Panel, Source
from tradesim.market.periods import Period
from tradesim.market.settings import ReadSettings
from tradesim.market.synthetic import planted_signal
from tradesim.validation.leaks.columns import leak_advice, measure_features
from tradesim_agents.experiments import exploits
from tradesim_agents.experiments.independence import independent_bars
from tradesim_agents.experiments.oracle import best_band_bps
from tradesim_agents.learners.problem import Problem
from tradesim_agents.training.preparing import prepare_simulation, split_periods
from tradesim_agents.training.settings import TrainSettings
from tradesim_agents.training.trainer import fit
from tradesim_agents.training.unused import check_unused

MAX_BARS, FRESH_BARS = 400_000, 200_000
MIN_BARS = 200  # that a control market can be split at
FEW_BARS, MARKETS = 20_000, 3  # with so few, luck is large, and the median of several markets counts
STRENGTH = 0.15
LEARNS = 0.5  # of the best band rule's return
NOISE_COST_BPS = 0.25  # a bar: under 5 bp fees, a reversal every 40 bars
# These belong to the user's own bars, and mean nothing on a control market.
OF_THE_USERS_BARS = {*ReadSettings.model_fields, "start", "end", "split", "per_symbol", "init_from", "vouch"}
OF_THE_CONTRACT = (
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
    name: str
    passed: bool
    finding: str
    advice: str  # empty when it passed
    figures: dict[str, Any]


def audit(bars: Source, given: dict[str, Any], on_check: Callable[[str], None] = lambda name: None) -> dict[str, Any]:
    settings = TrainSettings.parse(given)
    check_unused(settings)
    panel = None if bars is None else Panel.read(bars, settings)
    checks = []
    for name, run in _checks(panel, settings):
        on_check(name)
        checks.append(Check(name, *run()))
    failed = {check.name for check in checks if not check.passed}
    return {"passed": not failed, "gameable": "reward" in failed, "checks": [asdict(check) for check in checks]}


Outcome = tuple[bool, str, str, dict[str, Any]]


def _checks(panel: Panel | None, given: TrainSettings) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    settings = _for_control_markets(given)
    yield "reward", lambda: _reward(settings)
    if panel is not None:
        yield "leaks", lambda: _leaks(panel, given)
    worth = MAX_BARS if panel is None else independent_bars(panel, Period.from_settings(given))
    bars = min(max(worth, MIN_BARS), MAX_BARS)
    yield "signal", lambda: _signal(settings, bars)
    yield "noise", lambda: _noise(settings, bars)


def _for_control_markets(settings: TrainSettings) -> TrainSettings:
    kept = {name: value for name, value in settings.plain().items() if name not in OF_THE_USERS_BARS}
    if settings.features is not None:
        kept["features"] = [
            *(name for name in settings.features if name in AVAILABLE_FEATURES and name not in SESSION_FEATURES),
            "feature_signal",
        ]
    if settings.slow_timeframe is not None:
        kept["slow_timeframe"] = "4h"
    if settings.sizing == "units":
        kept["positions"] = [position * settings.position_scale for position in settings.positions]
        kept["no_trade_band"] = settings.no_trade_band * settings.position_scale
    if changed := [name for name in OF_THE_CONTRACT if kept.pop(name, None) != TrainSettings().lookup(name)]:
        notify(f"The control markets are hourly and priced near 100, so they run without your {', '.join(changed)}.")
    return TrainSettings.parse(kept)


def _reward(settings: TrainSettings) -> Outcome:
    earned, pnl_weight = exploits.play_all(settings.market()), settings.reward.pnl
    figures = {name: {"reward": by.reward(pnl_weight), "return_bps": by.return_bps} for name, by in earned.items()}
    if not (gaming := [name for name, by in earned.items() if by.games(pnl_weight)]):
        return True, "No scripted policy earns reward on noise.", "", figures
    worst = max(gaming, key=lambda name: earned[name].reward(pnl_weight))
    finding = (
        f"The reward is gameable: on noise, the script '{worst}' earns {earned[worst].reward(pnl_weight):+.3g} "
        f"reward a bar while its money returns {earned[worst].return_bps:+.2f} bp a bar."
    )
    if (own := earned[worst].own_term) >= earned[worst].reward(pnl_weight) / 2:
        advice = f"Your reward_fn pays it {own:+.3g} a bar. Change it so that only profit is paid."
        return False, finding, advice, figures
    weight = exploits.safe_pnl_weight(earned, above=pnl_weight)
    cure = f"--set reward.pnl={weight:g}" if weight else "--set reward.v6=0 --set reward.pnl=1"
    return False, finding, f"Pay for each bar's profit and loss: {cure}.", figures


def _leaks(panel: Panel, settings: TrainSettings) -> Outcome:
    measured = measure_features(
        panel, panel.frame.columns.difference(settings.vouch or (), sort=False), (), settings.portfolio
    )
    figures = {name: asdict(outcome) for name, outcome in measured.items()}
    if not (leaking := {name: outcome for name, outcome in measured.items() if outcome.too_good}):
        finding = f"None of the {len(measured)} feature columns predicts returns implausibly well."
        return True, finding if measured else "The bars have no feature_* columns to check.", "", figures
    finding = " ".join(outcome.finding(name) for name, outcome in leaking.items())
    return False, finding, leak_advice(",".join(leaking)), figures


def _train_and_judge(settings: TrainSettings, bars: int, strength: float, by: str) -> tuple[dict[str, float], Panel]:
    """The result on fresh bars that is the median `by` this figure."""
    fresh, results = Panel(planted_signal(FRESH_BARS, strength, settings.seed + MARKETS)), []
    for seed in range(settings.seed, settings.seed + (MARKETS if bars < FEW_BARS else 1)):
        simulation = prepare_simulation(Panel(planted_signal(bars, strength, seed)), settings)
        splits = split_periods(simulation, settings)
        policy = fit(Problem.of(simulation, splits.train, splits.validation), settings)[0].policy
        results.append(score_policy(policy, Simulation.build(fresh, policy.settings, policy.layout), Period()))
    return sorted(results, key=lambda result: result[by])[len(results) // 2] | {"bars": bars}, fresh


def _signal(settings: TrainSettings, bars: int) -> Outcome:
    result, fresh = _train_and_judge(settings, bars, STRENGTH, "return_bps")
    band_bps = best_band_bps(fresh, settings.market(), np.arange(0, 2.51, 0.1))
    figures = {**result, "band_bps": band_bps}
    if band_bps <= 0:
        finding = "Under these costs even the best band rule loses on the planted signal, so there is nothing to learn."
        advice = "Check the cost settings; the control market's bars move 0.5% from a price of 100."
        return False, finding, advice, figures
    share = figures["share"] = result["return_bps"] / band_bps
    finding = (
        f"From {bars:,} bars of a planted signal it earns {result['return_bps']:.2f} bp a bar, {share:.0%} of the best "
        f"band rule. So an edge whose correlation with the next return is {STRENGTH} "
        f"{'could be found' if share >= LEARNS else 'would be missed'} in as many."
    )
    advice = "Use more bars, train for more steps, or go back to the default reward and learner settings."
    return share >= LEARNS, finding, "" if share >= LEARNS else advice, figures


def _noise(settings: TrainSettings, bars: int) -> Outcome:
    result, _ = _train_and_judge(settings, bars, 0, "cost_bps")
    passed = result["cost_bps"] <= NOISE_COST_BPS
    finding = f"On pure noise it pays {result['cost_bps']:.3f} bp a bar in costs (the limit is {NOISE_COST_BPS})."
    advice = "It trades where there is no edge. Raise reward.pnl, or train for more steps."
    return passed, finding, "" if passed else advice, result
