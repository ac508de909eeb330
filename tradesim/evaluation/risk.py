"""Measures a portfolio backtest's risk: its volatility and beta, predicted and realised, and each symbol's share."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from tradesim.backtesting.metrics import periods_per_year, simple_returns
from tradesim.backtesting.record import Record
from tradesim.engine.limit_settings import EQUAL_WEIGHT
from tradesim.engine.portfolio.limits.packing import benchmark_weights
from tradesim.market.periods import DAY_NS, YEAR_NS, stamps
from tradesim.market.risk.estimate import FIRST_VOLATILITY, has_risk_model, risk_model

# Realised figures cover the last 60 bars or the last 28 days, whichever is longer.
REALISED_BARS = 60
REALISED_NS = 28 * DAY_NS
MIN_REALISED_BARS = 20
MAX_UNASKED_BARS = 3_000_000  # of all symbols together. The risk model of more takes seconds to estimate.


def is_quick_to_measure(record: Record) -> bool:
    """Return whether a portfolio's risk is shown unasked: if its bars are few, or already have a risk model."""
    panel = record.simulation.panel
    return len(panel) <= MAX_UNASKED_BARS or has_risk_model(panel)


class Moments(NamedTuple):
    """The yearly variances and covariance of a portfolio and the market. Each is a number, or one for each close."""

    variance: Any
    covariance: Any
    market_variance: Any

    def figures(self, kind: str) -> dict[str, Any]:
        """Return the portfolio's volatility and beta, under names that start with `kind`. An unknown one is NaN."""
        beta = self.covariance / np.where(self.market_variance > 0, self.market_variance, np.nan)
        return {f"{kind}_volatility": np.sqrt(self.variance), f"{kind}_beta": beta}


class PortfolioRisk(NamedTuple):
    """What the risk model predicted for the weights that a portfolio held, beside what then happened."""

    by_time: pd.DataFrame  # the predicted and the realised volatility and beta at each close
    shares: pd.DataFrame  # each symbol's share of the predicted variance at each close
    summary: dict[str, Any]  # the same for the whole backtest, in a form that JSON can hold

    @classmethod
    def of(cls, record: Record) -> Self:
        """Measure the risk of a portfolio's record."""
        panel = record.simulation.panel
        market = _market_weights(record)
        predicted, contributions = _predicted(record, market)
        recent, realised = _realised(record, market)
        index = stamps(record.times)
        by_time = pd.DataFrame(predicted.figures("predicted") | recent.figures("realised"), index)
        variances = contributions.sum(axis=1, keepdims=True)
        shares = contributions / np.where(variances > 0, variances, 1)

        # The weights at the last close earn no return, so the whole backtest's figures leave them out.
        mean_predicted = Moments(*(pd.Series(values[:-1]).mean() for values in predicted))
        figures = mean_predicted.figures("predicted") | realised.figures("realised")
        summary: dict[str, Any] = {name: None if np.isnan(value) else float(value) for name, value in figures.items()}
        summary["beta_to"] = record.simulation.settings.beta_to or EQUAL_WEIGHT
        totals = np.isfinite(predicted.variance[:-1]) @ contributions[:-1]
        summary["shares"] = dict(zip(panel.symbols, (totals / (totals.sum() or 1)).tolist(), strict=True))
        return cls(by_time, pd.DataFrame(shares, index, pd.Index(panel.symbols, name="symbol"), copy=False), summary)

    def shares_table(self) -> pd.DataFrame:
        """Return a row for each symbol, with its share of the risk over the whole backtest and at the last close."""
        shares = self.summary["shares"]
        last_shares = self.shares.iloc[-1].to_numpy()
        return pd.DataFrame({"symbol": list(shares), "share": list(shares.values()), "last_share": last_shares})


def _market_weights(record: Record) -> np.ndarray:
    """Return the (times, symbols) weights of the market against which beta is measured, as `max_beta` measures it."""
    simulation = record.simulation
    times = slice(record.rows.start, record.rows.stop)
    weights = benchmark_weights(simulation.panel, simulation.settings, simulation.members[times])
    return weights * (simulation.market.rows[times] >= 0)


def _predicted(record: Record, market: np.ndarray) -> tuple[Moments, np.ndarray]:
    """Return the predicted moments at each close, and what each symbol adds to the variance, as (times, symbols).

    The moments are NaN in the first bars, when the model has only its cautious guess.
    """
    model = risk_model(record.simulation.panel)
    weights = record.weights()
    contributions = weights * model.times_covariance(weights, record.rows)
    market_covariances = model.times_covariance(market, record.rows)
    moments = Moments(
        variance=contributions.sum(axis=1),
        covariance=np.einsum("ts,ts->t", weights, market_covariances),
        market_variance=np.einsum("ts,ts->t", market, market_covariances),
    )
    is_guess = (model.volatility[record.rows.start : record.rows.stop] == FIRST_VOLATILITY).all(axis=1)
    return Moments(*(np.where(is_guess, np.nan, values) for values in moments)), contributions


def _realised(record: Record, market: np.ndarray) -> tuple[Moments, Moments]:
    """Return the realised moments over the bars before each close, and those over the whole backtest."""
    bars_per_year = periods_per_year(record.times)
    scale = math.sqrt(bars_per_year)
    returns = pd.Series(np.r_[np.nan, scale * simple_returns(record.equity)])
    market_returns = pd.Series(np.r_[np.nan, scale * _returns_of(market, record.span.closes())])

    window = max(REALISED_BARS, round(bars_per_year * REALISED_NS / YEAR_NS))
    rolling = returns.rolling(window, MIN_REALISED_BARS)
    recent = (rolling.var(), rolling.cov(market_returns), market_returns.rolling(window, MIN_REALISED_BARS).var())
    whole = Moments(returns.var(), returns.cov(market_returns, min_periods=2), market_returns.var())
    return Moments(*(values.to_numpy() for values in recent)), whole


def _returns_of(weights: np.ndarray, closes: np.ndarray) -> np.ndarray:
    """Return the return, before costs, of holding each close's (times, symbols) weights until the next close."""
    is_held = (weights[:-1] != 0) & (closes[:-1] != 0)
    changes = np.divide(np.diff(closes, axis=0), closes[:-1], out=np.zeros(is_held.shape), where=is_held)
    return np.einsum("ts,ts->t", weights[:-1], changes)
