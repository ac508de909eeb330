"""Long-only portfolios that are built from the risk model alone: minimum variance and risk parity.

Both are convex problems in one unknown for each symbol. Given the portfolio's exposure to the factors, each unknown has
a closed form, so only those few exposures are searched for, and the time is linear in the number of symbols.
"""

from collections.abc import Callable

import numpy as np

from tradesim.market.risk.model import RiskModel, Times

GRADIENT_TOLERANCE = 1e-9

# From each symbol's covariance with the portfolio through the factors, to three arrays by symbol: its best size, its
# term of the dual objective, and that term's second derivative. The first derivative is minus the size.
Response = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def minimum_variance_weights(model: RiskModel, tradable: np.ndarray, times: Times) -> np.ndarray:
    """Return the (times, symbols) long-only weights that add up to 1 and have the least predicted variance.

    The weights change only when the correlations are refreshed or the `tradable` symbols change, and use the
    volatilities of that refresh. Following each bar's volatilities would cost much turnover.
    """
    weights = np.zeros(tradable.shape)
    for rows, refresh in model.stretches(times, tradable):
        symbols = np.flatnonzero(tradable[rows.start])
        loadings, specific = model.factors(refresh)
        volatility = model.volatility[model.refresh.searchsorted(refresh), symbols].astype(float)
        weights[rows, symbols] = _minimum_variance(volatility, loadings[symbols], specific[symbols])
    return _fully_invested(weights)


def risk_parity_weights(model: RiskModel, tradable: np.ndarray, times: Times) -> np.ndarray:
    """Return the (times, symbols) weights that add up to 1 and give each tradable symbol an equal share of the risk."""
    risks = np.zeros(tradable.shape)
    for rows, refresh in model.stretches(times, tradable):
        symbols = np.flatnonzero(tradable[rows.start])
        loadings, specific = model.factors(refresh)
        risks[rows, symbols] = _equal_risks(loadings[symbols], specific[symbols])
    return _fully_invested(risks / model.volatility[times])


def _minimum_variance(volatility: np.ndarray, loadings: np.ndarray, specific: np.ndarray) -> np.ndarray:
    """Return weights in proportion to the long-only portfolio of least variance.

    In units of each symbol's volatility, they minimise `risks @ C @ risks / 2 - risks @ (1 / volatility)`.
    """
    rewards = volatility.min(initial=np.inf) / volatility

    def respond(covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        risks = np.maximum(rewards - covariances, 0) / specific
        return risks, specific * np.square(risks) / 2, (risks > 0) / specific

    return _solve(loadings, respond) / volatility


def _equal_risks(loadings: np.ndarray, specific: np.ndarray) -> np.ndarray:
    """Return each weight times its volatility, up to a common scale, at which all add equally to the variance.

    They minimise `risks @ C @ risks / 2 - sum(log(risks))` (Spinu, 2013).
    """

    def respond(covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        root = np.sqrt(np.square(covariances) + 4 * specific)
        risks = 2 / (root + covariances)
        terms = np.log(risks) - covariances * risks - specific * np.square(risks) / 2
        return risks, terms, risks / root

    return _solve(loadings, respond)


def _solve(loadings: np.ndarray, respond: Response) -> np.ndarray:
    """Return the symbols' sizes at the factor exposures that those same sizes give, by minimising the dual problem."""
    from scipy.optimize import minimize

    def objective(exposures: np.ndarray) -> tuple[float, np.ndarray]:
        sizes, terms, _ = respond(loadings @ exposures)
        return exposures @ exposures / 2 + terms.sum(), exposures - sizes @ loadings

    def hessian(exposures: np.ndarray) -> np.ndarray:
        _, _, curvatures = respond(loadings @ exposures)
        return np.eye(len(exposures)) + (loadings.T * curvatures) @ loadings

    start = np.zeros(loadings.shape[1])
    found = minimize(objective, start, jac=True, hess=hessian, method="trust-exact", tol=GRADIENT_TOLERANCE)
    sizes, _, _ = respond(loadings @ found.x)
    return sizes


def _fully_invested(weights: np.ndarray) -> np.ndarray:
    """Scale each time's weights to add up to 1, unless they are all 0."""
    totals = weights.sum(axis=1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)
