"""Is it an edge? Only if the net return and the alpha over the market are too large to be luck, and no artefact."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tradesim.engine.settings import MarketSettings
from tradesim.evaluation import artefacts
from tradesim.evaluation.accounts import baseline, benchmark
from tradesim.evaluation.artefacts import Artefact
from tradesim.evaluation.episode import Episode
from tradesim.evaluation.metrics import gains, periods_per_year, returns_of
from tradesim.evaluation.statistics import Bootstrap, interquartile_mean, interval
from tradesim.evaluation.totals import Total
from tradesim.evaluation.track import Track
from tradesim.market.periods import Period

SeedReplays = Sequence[Sequence[Episode]]  # each with a replay for each account, all over one market

LEVEL = 0.01  # one-sided
POWER = 0.8
FEWEST_BARS = 100
ROUNDING_BPS = 1e-8
MATERIAL = 0.1  # the share of the profit that a suspect must explain: any would tip a result that barely passes
HOLDING = 0.9  # the share of bars spent long that makes a policy buy-and-hold in all but name


class Evidence(NamedTuple):
    """Each has `bps`, `interval_bps` and `p_value`."""

    net_return: dict[str, Any]
    alpha: dict[str, Any]

    @property
    def passes(self) -> bool:
        return all(test["bps"] > ROUNDING_BPS and test["p_value"] <= LEVEL for test in self)


def assess(seeds: SeedReplays, seen: Sequence[Period] = ()) -> dict[str, Any]:
    """`seen` has dates that the policy learned from, beyond those that its replays know of."""
    replays, total = [replay for seed in seeds for replay in seed], Total(seeds[0])
    bars, settings = len(total.times) - 1, replays[0].simulation.settings
    bootstrap, held, fixed = Bootstrap(bars), _buy_and_hold(seeds[0]), settings.sizing == "units"

    def weigh(curve: Callable[[Episode], np.ndarray]) -> Evidence:
        *curves, market = (total.level(map(curve, seed)) for seed in (*seeds, held))
        return _weigh(curves, market, fixed, bootstrap)

    evidence = weigh(lambda replay: replay.excess)
    idle = all(np.ptp(replay.excess) == 0 for replay in replays)
    in_sample = any(replay.in_sample or any(map(replay.period.overlaps, seen)) for replay in replays)
    verdict, summary = _decide(evidence, bars, idle, all(replay.is_constant for replay in replays), in_sample)

    blamed = artefacts.leaking_features(_legs(seeds[0])) if replays[0].simulation.layout else []
    if verdict == "edge":
        blamed = artefacts.remembering(seeds[0]) + _owed_to(replays, evidence, weigh) + blamed
        if all(artefact.kind == "bounce" for artefact in blamed):  # which buying just before a rise also looks like
            blamed = artefacts.leaking_targets(_legs(seeds[0]), bool(blamed)) + blamed
        if blamed:
            causes = ", and ".join(artefact.in_brief for artefact in blamed[:3])
            verdict, summary = "inconclusive", f"Inconclusive: it made money, but {causes}."

    reasons = [artefact.reason for artefact in blamed] + _reasons(evidence, idle, settings.portfolio, replays[0].earns)
    if verdict != "edge":
        reasons += holding(replays)
    elif settings.vouch:
        reasons.append(f"Taken on trust, and not checked: {', '.join(settings.vouch)}.")
    detectable = None
    if bars >= FEWEST_BARS:
        detectable = bootstrap.detectable_sharpe(LEVEL, POWER) * math.sqrt(periods_per_year(total.times))
    if verdict != "edge":
        reasons.append(_tell_power(detectable, bars))
    return {
        "verdict": verdict,
        "summary": summary,
        "reasons": reasons,
        **evidence._asdict(),
        "artefacts": [artefact._asdict() for artefact in blamed],
        "detectable_sharpe": detectable,
    }


def holding(replays: Sequence[Episode]) -> list[str]:
    """A sentence, if the policy mostly just holds. A portfolio that is always long may still pick its symbols."""
    if replays[0].simulation.settings.portfolio:
        return []
    long = sum(np.count_nonzero(leg.per_bar("held") > 0) for leg in _legs(replays))
    share = long / sum(len(replay.rows) - 1 for replay in replays)
    words = f"It is long in {share:.0%} of the bars, so it is little more than buy-and-hold."
    return [words] if share >= HOLDING and not all(replay.is_constant for replay in replays) else []


def _legs(replays: Sequence[Episode]) -> list[Track]:
    return [leg for replay in replays for leg in replay.legs]


def _buy_and_hold(replays: Sequence[Episode]) -> list[Episode]:
    """Without the user's costs, stops or leverage: beating a hobbled benchmark is no alpha. It keeps `vol_target`,
    and the hours, since what those add to holding is none either. A portfolio's has equal weights, on its schedule."""
    simulation, settings = replays[0].simulation, replays[0].simulation.settings
    kept: tuple[str, ...] = ("portfolio", "rebalance", "session", "calendar", "flat_overnight", "risk_free")
    kept += ("vol_target", "max_leverage", "max_gross") * settings.sized_by_risk
    plain = {"fee_bps": 0} | {name: getattr(settings, name) for name in kept}
    if replays[0].earns:
        funded = zip(simulation.pool.symbols, simulation.market.rules["funded"].tolist(), strict=True)
        plain["per_symbol"] = {name: {"futures": not each} for name, each in funded}
    if not (settings.vol_target or settings.portfolio) and simulation.pool.column("low").min() <= 0:
        plain |= {"sizing": "units", "cash": 4 * float(np.abs(simulation.pool.column("close")).max()) or 1}
    simulation = simulation.with_settings(MarketSettings.parse(plain))
    if settings.portfolio:
        return [replays[0].again(simulation).run(baseline(simulation, benchmark(simulation)))]
    return [replay.again(simulation).follow(np.ones(len(replay.rows))) for replay in replays]


def _weigh(curves: Sequence[np.ndarray], market: np.ndarray, fixed: bool, bootstrap: Bootstrap) -> Evidence:
    """`curves` has each seed's equity, and `market` that of buy-and-hold over the same bars.

    Seeds are folded into one statistic, their interquartile mean, and only time is resampled: a thousand seeds
    that all bought the same rally are one piece of evidence.
    """
    moves = returns_of(market, fixed)
    drift = bootstrap.means(moves)
    variance = bootstrap.means(np.square(moves)) - np.square(drift)
    growths, alphas, betas = [], [], []
    for curve in curves:
        returns = returns_of(curve, fixed)
        mean = bootstrap.means(returns)
        covariance = bootstrap.means(returns * moves) - mean * drift
        beta = np.divide(covariance, variance, out=np.zeros_like(mean), where=variance > 1e-24)
        growths.append(bootstrap.means(gains(curve, fixed)))
        alphas.append(mean - beta * drift)
        betas.append(beta[0])
    net, alpha = (_test(bootstrap, interquartile_mean(values)) for values in (growths, alphas))
    return Evidence(net, alpha | {"beta": float(interquartile_mean(betas))})


def _test(bootstrap: Bootstrap, estimates: np.ndarray) -> dict[str, Any]:
    return {
        "bps": float(1e4 * estimates[0]),
        "interval_bps": (1e4 * interval(estimates, bootstrap.blocks)).tolist(),
        "p_value": bootstrap.p_value(estimates),
    }


def _owed_to(replays: Sequence[Episode], evidence: Evidence, weigh: Callable[..., Evidence]) -> list[Artefact]:
    """The suspects without whose money, taken from buy-and-hold too, there would be no edge."""
    blamed = []
    for artefact, money in artefacts.suspects(_legs(replays)):
        rest = weigh(partial(_without, money))
        shrinks = any(left["bps"] < (1 - MATERIAL) * whole["bps"] for left, whole in zip(rest, evidence, strict=True))
        if shrinks and not rest.passes:
            blamed.append(artefact)
    return blamed


def _without(money: Callable[[Track], np.ndarray], replay: Episode) -> np.ndarray:
    equity, suspect = replay.tape.equity, replay.over_legs(money)
    if replay.rules.sized_in_units:
        return replay.discounted(np.maximum(equity - suspect.cumsum(), 0))
    ratios = np.divide(equity[1:] - suspect[1:], equity[:-1], out=np.ones(len(equity) - 1), where=equity[:-1] > 0)
    return replay.discounted(equity[0] * np.r_[1.0, np.maximum(ratios, 0).cumprod()])


def _decide(evidence: Evidence, bars: int, idle: bool, constant: bool, in_sample: bool) -> tuple[str, str]:
    net, alpha = evidence
    if idle:
        return "no-edge", "No edge: the policy stayed flat."
    if constant:
        return "no-edge", "No edge: the policy never changes its position."
    if bars < FEWEST_BARS:
        return "inconclusive", f"Inconclusive: {bars} bars are too few to tell. A verdict needs {FEWEST_BARS}."
    if net["bps"] <= ROUNDING_BPS:
        return "no-edge", "No edge: it made no money after costs."
    if alpha["bps"] <= ROUNDING_BPS:
        return "no-edge", "No edge: it made money, but no more than its exposure to the market explains."
    if in_sample:
        return "inconclusive", "Inconclusive: the policy has seen these bars, so its profit proves nothing."
    if net["p_value"] > LEVEL:
        return "inconclusive", "Inconclusive: it made money, but that could be luck."
    if alpha["p_value"] > LEVEL:
        return "inconclusive", "Inconclusive: it made money, but that could be its exposure to the market."
    return "edge", "Edge: it made money after costs, beyond what luck or holding the market explains."


def _reasons(evidence: Evidence, idle: bool, portfolio: bool, earns: bool) -> list[str]:
    if idle:
        return ["A flat policy earns nothing, and its Sharpe ratio is undefined."]
    market = "the equal-weight portfolio" if portfolio else "buy-and-hold"
    return [
        f"The net return{' over the risk-free rate' * earns} is {_tell(evidence.net_return)}",
        f"The alpha over {market}, at a beta of {evidence.alpha['beta']:z.2f}, is {_tell(evidence.alpha)}",
    ]


def _tell(evidence: dict[str, Any]) -> str:
    (low, high), p_value = evidence["interval_bps"], evidence["p_value"]
    digits = min(max(1 - math.floor(math.log10(max(high - low, 1e-6))), 2), 5)
    value, low, high = (f"{figure:+z.{digits}f}" for figure in (evidence["bps"], low, high))
    odds = "p<0.001" if p_value < 0.001 else f"p={p_value:.3f}"
    outcome = "passes" if p_value <= LEVEL else "fails"
    return f"{value} bp a bar (95% interval {low} to {high}). It {outcome} the one-sided {LEVEL:.0%} test: {odds}."


def _tell_power(sharpe: float | None, bars: int) -> str:
    if sharpe is None:
        return f"Under {FEWEST_BARS} bars cannot show an edge, whatever its Sharpe ratio."
    return (
        f"These {bars:,} bars would show an edge with a Sharpe ratio of {sharpe:,.1f} four times in five. "
        "A smaller one could well be missed."
    )
