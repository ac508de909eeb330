"""The direct learner: no rewards and no critic, since a ledger says exactly what other weights would have earned."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tradesim.market.features import Layout
from tradesim.market.forecast import Forecast
from tradesim.policies.models import BandedPerceptron
from tradesim_agents.learners.control_variate import residual_share_kept
from tradesim_agents.learners.direct.ledger import keep_books, within_limits
from tradesim_agents.learners.direct.windows import Sampler, Windows
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.networks import Mlp, to_numpy, weight_shapes
from tradesim_agents.learners.optimiser import Optimiser, load_parent_weights, restore_generator

DEFAULT_SIZE = 0.6  # of one symbol's position, beside its largest; in a portfolio it is one equal share
FIRST_WIDTH = 0.1  # of the band, beside that size, without a forecast: inside it there is no gradient
BAND_PACE = 10.0  # the band's width moves this much faster than a weight
MIN_WINDOWS, BARS_A_YEAR = 8, 256


class Aims(nn.Module):
    """A `BandedPerceptron` model that is blind to the account, so that one pass serves a whole window."""

    gain: Tensor

    def __init__(
        self, layout: Layout, hidden: tuple[int, ...], forecast: Forecast | None, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.size = 1.0 if layout.portfolio else DEFAULT_SIZE
        self.sees = np.tile([name not in layout.account for name in layout.observed], 1 + layout.portfolio)
        self.net = Mlp((int(self.sees.sum()), *hidden, 1), 0.0 if forecast else 0.3, generator)
        self.lean, self.first_width = float(bool(forecast)), self.size * (forecast.band if forecast else FIRST_WIDTH)
        self.widening = nn.Parameter(torch.zeros(1))
        self.register_buffer("gain", torch.tensor(self.size))

    def width(self) -> Tensor:
        return self.first_width * (BAND_PACE * self.widening).exp()

    def forward(self, windows: Windows) -> Tensor:
        """Always of the usual size, which a Sharpe ratio would leave to chance. `gain` keeps what that took."""
        listed = windows.unit > 0
        aims = self.net.forward(windows.inputs.flatten(0, -2)).view_as(listed) + self.lean * windows.forecast
        gain = self.size * ((aims.square() * listed).sum() / listed.sum().clamp_min(1) + 1e-12).rsqrt()
        self.gain.copy_(gain.detach())
        return gain * aims

    def export(self) -> BandedPerceptron:
        layers, gain = self.net.export(), self.gain.item()
        first = np.zeros((len(layers[0][1]), len(self.sees)), np.float32)
        first[:, self.sees] = layers[0][0]
        layers[0], layers[-1] = (first, layers[0][1]), (gain * layers[-1][0], gain * layers[-1][1])
        return BandedPerceptron(layers, gain * self.lean, self.width().item())


class Direct:
    def __init__(self, context: LearnerContext) -> None:
        problem, self.settings, _, self.ranks, _ = context
        first_weights, self.generator = context.generators()
        simulation, self.config, device = problem.simulation, self.settings.direct, self.generator.device
        assert simulation.layout is not None
        self.aims = Aims(simulation.layout, self.settings.hidden, problem.forecast, first_weights).to(device)
        self.optimiser = Optimiser(self.aims, self.config.max_grad_norm, self.ranks, self.config.weight_decay)
        self.tensors = self.optimiser.tensors() | {"gain": self.aims.gain}
        if problem.parent and problem.parent.learner_state:
            load_parent_weights(self.optimiser.weights, problem.parent.learner_state["weights"])
        bars = min(max(32, 4 * self.settings.rebalance_bars(simulation.panel.bar_ns)), 256)
        self.sampler = Sampler(problem, self.config.bars or bars, self.generator)
        self.window_steps = self.sampler.steps * len(simulation.panel.symbols) * self.ranks.size
        self.windows = max(self.settings.steps // (self.config.updates * self.window_steps), MIN_WINDOWS)
        # As far as it learns from raw returns, it pays more: their noise is fast, and so is dear to follow.
        self.surcharge = (self.config.cost_multiple - 1) * residual_share_kept(problem)
        least, most = simulation.market.rules[["min_weight", "max_weight"]][0].tolist()
        self.limits = least, most, self.settings.max_gross if self.settings.portfolio else math.inf

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        self.optimiser.set_learning_rate(self.config.learning_rate * (1 - step / self.settings.steps))
        windows, settings = self.sampler.draw(self.windows), self.settings
        aims, width, listed = self.aims.forward(windows), self.aims.width(), windows.unit > 0
        low, high = (edge * settings.position_scale for edge in settings.target_range)
        floors, ceilings = ((aims + side * width).clamp(low, high).unbind() for side in (-1, 1))
        units, positions = windows.unit.unbind(), (listed / windows.unit.clamp_min(1e-12)).unbind()

        def limited(shares: Tensor, at: int) -> Tensor:
            return within_limits(shares * units[at], *self.limits)

        def decide(at: int, weights: Tensor) -> Tensor:
            return limited((weights * positions[at]).clamp(floors[at], ceilings[at]), at)

        first = limited(aims[0].clamp(low, high), 0)
        books = keep_books(windows.bars, windows.stays, windows.due, first, decide, max_gross=self.limits[-1])
        mean = (books.returns - (books.held * windows.luck).sum(-1) - self.surcharge * books.costs).mean()
        sharpe = mean / (books.returns.var() + 1e-14).sqrt() * math.sqrt(BARS_A_YEAR)
        (-sharpe).backward()
        self.optimiser.step()
        statistics = {"loss": 0 * self.optimiser.weights.sum() - sharpe, "reward": sharpe}  # NaN if any weight is
        statistics["return_bps"] = 1e4 * books.returns.log1p().mean()
        return self.windows * self.window_steps, {name: value.detach() for name, value in statistics.items()}

    def export(self) -> tuple[BandedPerceptron, Arrays]:
        return self.aims.export(), {"weights": to_numpy(self.optimiser.weights)}

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        arrays = {name: to_numpy(tensor) for name, tensor in self.tensors.items()}
        return arrays | {"generator": self.generator.get_state().numpy()}, {"weights": weight_shapes(self.aims)}

    def restore(self, arrays: Arrays) -> None:
        for name, tensor in self.tensors.items():
            tensor.copy_(torch.tensor(arrays[name]))
        restore_generator(self.generator, arrays["generator"], int(arrays["adam.count"]))
