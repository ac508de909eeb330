"""Gives the learners a portfolio's risk model as torch tensors."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from tradesim.market import RiskModel, portfolio_variance


def invert_with_torch(matrices: Tensor) -> Tensor:
    """Return the inverse of I + M for each matrix M."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    return torch.linalg.inv_ex(identity + matrices).inverse


def invert_on_gpu(matrices: Tensor) -> Tensor:
    """Return the inverse of I + M for each positive semidefinite matrix M, without making the host wait for a GPU.

    `inv_ex` would give a batch of matrices with over 16 rows to the library MAGMA, and wait for it. A Cholesky
    factorisation and a triangular solve stay on torch's stream.
    """
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    factors = torch.linalg.cholesky_ex(identity + matrices).L
    inverse_factors = torch.linalg.solve_triangular(factors, identity, upper=False)
    return inverse_factors.mT @ inverse_factors


INVERT_BY_DEVICE = {"cpu": invert_with_torch, "cuda": invert_on_gpu}


class RiskTensors(NamedTuple):
    """A portfolio's volatilities and correlations at some times, in the factor form of a `RiskModel`."""

    volatility: Tensor  # (..., symbols)
    loadings: Tensor  # (..., symbols, factors)
    specific: Tensor  # (..., symbols)

    def at_step(self, step: int) -> Self:
        """Return the risk model at one index of the first axis."""
        return type(self)(*(each[step] for each in self))

    def volatility_of(self, weights: Tensor) -> Tensor:
        """Return the yearly volatility that is predicted for (..., symbols) weights, as (..., 1). It is above 0."""
        variance = portfolio_variance(weights * self.volatility, self.loadings, self.specific)
        return (variance[..., None] + 1e-14).sqrt()


class RiskHistory:
    """Keeps a `RiskModel` on a torch device."""

    def __init__(self, model: RiskModel, device: torch.device) -> None:
        self._volatility = torch.tensor(model.volatility, device=device)
        self._refresh = torch.tensor(model.refresh, device=device, dtype=torch.int64)
        self._loadings = torch.tensor(model.loadings, device=device)
        self._specific = torch.tensor(model.specific, device=device)

    def at(self, time_indices: Tensor) -> RiskTensors:
        """Return the risk model as it was known at these times."""
        refreshes = self._refresh[time_indices]
        return RiskTensors(self._volatility[time_indices], self._loadings[refreshes], self._specific[refreshes])
