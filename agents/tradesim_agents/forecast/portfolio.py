"""Fits a portfolio's forecast, as the mix of several simpler forecasts whose portfolios together do best.

The parts are a forecast of each symbol's return, one of its return less the mean over the symbols, one from recent
means of the user's features, and the drift that all the symbols share. One regression would give the last two too
little weight: its penalty shrinks a lone term far more than it shrinks a group of similar ones, such as the trends.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tradesim.engine import MarketSettings, Simulation
from tradesim.market import SMOOTHED_PREFIXES, Forecast, Terms
from tradesim_agents.forecast.band import RuleSearch
from tradesim_agents.forecast.choice import fit, input_features
from tradesim_agents.forecast.fitted import FittedForecast
from tradesim_agents.forecast.sample import Progress
from tradesim_agents.forecast.symbol_sample import SymbolSample
from tradesim_agents.forecast.terms import concatenate_terms

ABSOLUTE_WORK = 0.7  # the share of the time that the first fit takes, for reporting progress

# Decades of bars say little about the drift. So its Sharpe ratio is averaged with that of a typical risk premium, which
# counts as much as this many years of bars.
PRIOR_SHARPE = 0.4
PRIOR_YEARS = 10.0
# A fitted forecast was picked for its past results, and others may find it too. It is credited with this share of them.
FORECAST_CREDIT = 0.5
# The relative forecast reads the same bars as the outright one, and the risk model already hedges that. So what it adds
# counts only beyond this t statistic.
MIN_RELATIVE_T = 2.6
MIN_NEW_VARIANCE = 0.02  # A part is left out unless hedging it with the others leaves this share of its variance.


class _Part(NamedTuple):
    """One of the forecasts that are mixed, and the t statistic that its gain over the parts before it must exceed."""

    fitted: FittedForecast
    min_t: float = 0.0


def fit_portfolio(simulation: Simulation, ranges: list[range], exposure: float, progress: Progress) -> FittedForecast:
    """Fit the parts of a portfolio's forecast to these bars, and return their best mix, with its no-trade band.

    The forecast is empty unless the outright or the relative part is significant and pays for its costs.
    """
    layout = simulation.layout
    assert layout is not None
    names = input_features(layout, relative=False)
    # The recent means that training added get a forecast of their own. Any that the user chose are ordinary features.
    smoothed = [name for name in names if name.startswith(SMOOTHED_PREFIXES) and simulation.settings.features is None]
    others = [name for name in names if name not in smoothed]
    absolute = fit(simulation, ranges, exposure, lambda share: progress(ABSOLUTE_WORK * share), names=others)
    relative = fit(
        simulation, ranges, exposure, lambda share: progress(1 - (1 - ABSOLUTE_WORK) * (1 - share)), relative=True
    )
    if absolute.forecast.is_nothing and relative.forecast.is_nothing:
        return _most_significant([absolute, relative])

    parts = [_Part(absolute)]
    if smoothed:
        parts.append(_Part(fit(simulation, ranges, exposure, lambda _: None, names=smoothed)))
    parts.append(_Part(relative, min_t=0.0 if absolute.forecast.is_nothing else MIN_RELATIVE_T))
    return _mix(SymbolSample.of(simulation, ranges), [part for part in parts if not part.fitted.forecast.is_nothing])


def _mix(sample: SymbolSample, parts: list[_Part]) -> FittedForecast:
    """Return the mix of these forecasts and the drift that is expected to have the highest Sharpe ratio after costs."""
    best = _most_significant([part.fitted for part in parts])
    drift = replace(
        best,
        forecast=Forecast(Terms.constants(1), np.ones(1, np.float32), None),
        fold_weights=np.ones((len(best.fold_weights), 1), np.float32),
    )
    forecasts = [drift, *(part.fitted for part in parts)]
    values = np.array([each.out_of_fold(sample.simulation, sample.rows) for each in forecasts], np.float64)
    search = sample.search(values[1])
    shares = _best_shares(sample, search, sample.risks(values), parts)
    if not shares.any():
        shares = np.array([each is best for each in forecasts], float)
    shares /= np.sqrt(np.square(shares @ values).mean())

    mixed = shares @ values
    sample = sample.with_best_correlations(mixed, search)
    rule = sample.best_rule(mixed, search)
    used = [(share, each) for share, each in zip(shares, forecasts, strict=True) if share]
    terms = concatenate_terms(*(each.forecast.terms for _, each in used))
    weights = np.concatenate([share * each.forecast.weights for share, each in used])
    return replace(
        _most_significant([each for _, each in used if each is not drift] or [best]),
        forecast=Forecast(terms, weights.astype(np.float32), rule, sample.correlation_kept),
        fold_weights=np.hstack([share * each.fold_weights for share, each in used]).astype(np.float32),
        slope=float(mixed @ sample.returns / (mixed @ mixed)),
    )


def _best_shares(sample: SymbolSample, search: RuleSearch, risks: np.ndarray, parts: list[_Part]) -> np.ndarray:
    """Return how much to hold of the drift's portfolio and of each part's, given their (1 + parts, rows) risks.

    Each part in turn is hedged with those that were taken before it. The hedged portfolios are uncorrelated, so the
    best mix holds each in proportion to its expected profit over its variance.
    """
    profits = np.array([sample.profits(each) for each in risks])
    shares = np.zeros(len(profits))
    taken = []
    if _earns_drift(sample.simulation.settings) and profits[0].any():
        taken.append(0)
        shares[0] = _expected_drift(profits[0], sample.years) / profits[0].var()

    covariances = np.cov(profits)
    means = profits.mean(axis=1)
    for index, part in enumerate(parts, start=1):
        means[index] *= sample.share_after_costs(risks[index], search)
        hedged = np.eye(len(profits))[index]
        hedged[taken] = -np.linalg.solve(covariances[np.ix_(taken, taken)], covariances[taken, index])
        mean = hedged @ means
        variance = hedged @ covariances @ hedged
        if variance <= MIN_NEW_VARIANCE * covariances[index, index]:
            continue
        t = mean * np.sqrt(profits.shape[1] / variance)
        if t > part.min_t:
            taken.append(index)
            shares += hedged * FORECAST_CREDIT * (1 - (part.min_t / t) ** 2) * mean / variance
    return shares


def _earns_drift(settings: MarketSettings) -> bool:
    """Return whether the portfolio may hold the market, which a neutral one may not."""
    return not (settings.is_neutral("max_net") or settings.is_neutral("max_beta"))


def _expected_drift(profits: np.ndarray, years: float) -> float:
    """Return the mean profit to expect of holding every symbol, given its past profits over this many years."""
    prior = PRIOR_SHARPE * profits.std() * np.sqrt(years / len(profits))
    return (years * profits.mean() + PRIOR_YEARS * prior) / (years + PRIOR_YEARS)


def _most_significant(forecasts: list[FittedForecast]) -> FittedForecast:
    """Return the forecast with the highest t statistic."""
    return max(forecasts, key=lambda each: each.t)
