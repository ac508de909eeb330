"""skfolio's long-only minimum-variance and risk-parity weights, from a given covariance matrix or from its own."""

import numpy as np
import workloads as w


def weights(inputs):
    """Return the weights by portfolio and covariance, at each date of a file of past returns and covariances."""
    from skfolio.moments import BaseCovariance, LedoitWolf
    from skfolio.optimization import MeanRisk, RiskBudgeting
    from skfolio.prior import EmpiricalPrior

    class Given(BaseCovariance):
        def __init__(self, matrix=None):
            super().__init__()
            self.matrix = matrix

        def fit(self, returns, y=None):
            self.covariance_ = self.matrix
            return self

    arrays = np.load(inputs)
    found = {}
    for date, returns in enumerate(arrays["returns"]):
        estimators = {name: Given(arrays[name][date]) for name in ("same", "mixed")} | {"own": LedoitWolf()}
        for portfolio, optimiser in {"minimum-variance": MeanRisk, "risk-parity": RiskBudgeting}.items():
            for name, estimator in estimators.items():
                fitted = optimiser(prior_estimator=EmpiricalPrior(covariance_estimator=estimator)).fit(returns)
                found.setdefault(portfolio, {}).setdefault(name, []).append(fitted.weights_.tolist())
    return found


w.serve(weights)
