"""Measures a portfolio backtest's risk: its volatility and beta, predicted and realised, and each symbol's share."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from tradesim.backtesting.metrics import periods_per_year, simple_returns
from tradesim.backtesting.record import Record
from tradesim.market.periods import DAY_NS, YEAR_NS, stamps
from tradesim.market.risk.estimate import has_risk_model, risk_model

# Realised figures cover the last 60 bars or the last 28 days, whichever is longer.
REALISED_BARS = 60
REALISED_NS = 28 * DAY_NS
MIN_REALISED_BARS = 20
MAX_UNASKED_BARS = 1_000_000  # of all symbols together. The risk model of more takes seconds to estimate.


def is_quick_to_measure(record: Record) -> bool:
    """Return whether a portfolio's risk is shown unasked: if its bars are few, or already have a risk model."""
    panel = record.simulation.panel
    return len(panel) <= MAX_UNASKED_BARS or has_risk_model(panel)


class PortfolioRisk(NamedTuple):
    """What the risk model predicted for the weights that a portfolio held, beside what then happened."""

    by_time: pd.DataFrame  # the predicted and the realised volatility and beta at each close
    shares: pd.DataFrame  # each symbol's share of the predicted variance at each close
    summary: dict[str, Any]  # the same for the whole backtest, in a form that JSON can hold

    @classmethod
    def of(cls, record: Record) -> Self:
        """Measure the risk of a portfolio's record."""
        panel = record.simulation.panel
        model = risk_model(panel)
        weights = record.weights()
        market = _market_weights(record)
        predicted_volatility = model.volatility_of(weights, record.rows)
        predicted_beta = np.einsum("ts,ts->t", weights, model.betas(market, record.rows))
        shares = model.shares(weights, record.rows)

        index = stamps(record.times)
        returns = pd.Series(simple_returns(record.equity), index[1:])
        market_returns = pd.Series(_returns_of(market, record.span.closes()), index[1:])
        bars_per_year = periods_per_year(record.times)
        window = max(REALISED_BARS, round(bars_per_year * REALISED_NS / YEAR_NS))
        recent = returns.rolling(window, MIN_REALISED_BARS)
        market_variance = market_returns.rolling(window, MIN_REALISED_BARS).var()
        by_time = pd.DataFrame(
            {
                "predicted_volatility": pd.Series(predicted_volatility, index),
                "realised_volatility": recent.std() * math.sqrt(bars_per_year),
                "predicted_beta": pd.Series(predicted_beta, index),
                "realised_beta": recent.cov(market_returns) / market_variance.where(market_variance > 0),
            },
            index,
        )

        # The weights at the last close earn no return, so they are left out of the comparison.
        variances = np.square(predicted_volatility[:-1])
        overall_shares = variances @ shares[:-1] / (variances.sum() or 1)
        has_moved = len(returns) > 1 and market_returns.var() > 0
        summary = {
            "predicted_volatility": math.sqrt(variances.mean()),
            "realised_volatility": float(returns.std() * math.sqrt(bars_per_year)) if len(returns) > 1 else None,
            "predicted_beta": float(predicted_beta[:-1].mean()),
            "realised_beta": float(returns.cov(market_returns) / market_returns.var()) if has_moved else None,
            "shares": dict(zip(panel.symbols, overall_shares.tolist(), strict=True)),
        }
        return cls(by_time, pd.DataFrame(shares, index, pd.Index(panel.symbols, name="symbol"), copy=False), summary)

    def shares_table(self) -> pd.DataFrame:
        """Return a row for each symbol, with its share of the risk over the whole backtest and at the last close."""
        shares = self.summary["shares"]
        last_shares = self.shares.iloc[-1].to_numpy()
        return pd.DataFrame({"symbol": list(shares), "share": list(shares.values()), "last_share": last_shares})


def _market_weights(record: Record) -> np.ndarray:
    """Return the (times, symbols) weights of the market against which beta is measured."""
    is_listed = record.simulation.market.rows[record.rows.start : record.rows.stop] >= 0
    return is_listed / is_listed.sum(axis=1, keepdims=True).clip(min=1)


def _returns_of(weights: np.ndarray, closes: np.ndarray) -> np.ndarray:
    """Return the return, before costs, of holding each close's (times, symbols) weights until the next close."""
    is_held = (weights[:-1] != 0) & (closes[:-1] != 0)
    changes = np.divide(np.diff(closes, axis=0), closes[:-1], out=np.zeros(is_held.shape), where=is_held)
    return np.einsum("ts,ts->t", weights[:-1], changes)
