"""The direct learner: no rewards and no critic, since a ledger says exactly what other weights would have earned."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tradesim.market.features import Layout
from tradesim.market.forecast import Forecast
from tradesim.policies.models import Banded
from tradesim_agents.learners.direct.ledger import keep_books, within_limits
from tradesim_agents.learners.direct.windows import Sampler, Windows
from tradesim_agents.learners.learner import Arrays, Setup
from tradesim_agents.learners.luck import share_left
from tradesim_agents.learners.networks import USUAL_WIDTH, Mlp, to_numpy, weight_shapes
from tradesim_agents.learners.optimiser import Optimiser, inherit, restore_generator

USUAL_SIZE = 0.6  # of one symbol's position, beside its largest; in a portfolio it is one equal share
SIZE_WEIGHT = 0.1  # of the penalty for leaving it, since a Sharpe ratio does not care about size
BAND_PACE = 10.0  # the band's two numbers move this much faster than a weight
FEWEST_WINDOWS, BARS_A_YEAR = 8, 256


class Aims(nn.Module):
    """A `Banded` model that is blind to the account, so that one pass serves a whole window."""

    def __init__(
        self, layout: Layout, hidden: tuple[int, ...], forecast: Forecast | None, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.size = 1.0 if layout.portfolio else USUAL_SIZE
        self.sees = np.tile([name not in layout.account for name in layout.observed], 1 + layout.portfolio)
        self.net = Mlp((int(self.sees.sum()), *hidden, 1), 0.0 if forecast else 0.1, generator)
        self.first_band = self.size * bool(forecast), self.size * (forecast.band if forecast else USUAL_WIDTH)
        self.band = nn.Parameter(torch.zeros(2))

    def lean_and_width(self) -> tuple[Tensor, Tensor]:
        lean, width = (BAND_PACE * self.band).exp()
        return self.first_band[0] * lean, self.first_band[1] * width

    def forward(self, windows: Windows) -> Tensor:
        scores = self.net.forward(windows.inputs.flatten(0, -2)).view_as(windows.forecast)
        return scores + self.lean_and_width()[0] * windows.forecast

    def export(self) -> Banded:
        (weight, bias), *later = self.net.export()
        first = np.zeros((len(bias), len(self.sees)), np.float32)
        first[:, self.sees] = weight
        return Banded([(first, bias), *later], *(value.item() for value in self.lean_and_width()))


class Direct:
    def __init__(self, setup: Setup) -> None:
        problem, self.settings, _, self.ranks, _ = setup
        first_weights, self.generator = setup.generators()
        simulation, self.config, device = problem.simulation, self.settings.direct, self.generator.device
        assert simulation.layout is not None
        self.aims = Aims(simulation.layout, self.settings.hidden, problem.forecast, first_weights).to(device)
        self.optimiser = Optimiser(self.aims, self.config.max_grad_norm, self.ranks, self.config.weight_decay)
        if problem.parent and problem.parent.learner_state:
            inherit(self.optimiser.weights, problem.parent.learner_state["weights"])
        bars = min(max(32, 4 * self.settings.rebalance_bars(simulation.pool.bar_ns)), 256)
        self.sampler = Sampler(problem, self.config.bars or bars, self.generator)
        self.window_steps = self.sampler.steps * len(simulation.pool.symbols) * self.ranks.size
        self.windows = max(self.settings.steps // (self.config.updates * self.window_steps), FEWEST_WINDOWS)
        self.luck = share_left(problem) if problem.forecast else 1.0
        least, most = simulation.market.rules[["least_weight", "most_weight"]][0].tolist()
        self.limits = least, most, self.settings.max_gross if self.settings.portfolio else math.inf

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        self.optimiser.rate.fill_(self.config.learning_rate * (1 - step / self.settings.steps))
        windows, settings = self.sampler.draw(self.windows), self.settings
        aims, width, listed = self.aims.forward(windows), self.aims.lean_and_width()[1], windows.unit > 0
        low, high = (edge * settings.position_scale for edge in settings.target_range)
        floors, ceilings = ((aims + side * width).clamp(low, high).unbind() for side in (-1, 1))
        units, positions = windows.unit.unbind(), (listed / windows.unit.clamp_min(1e-12)).unbind()

        def limited(shares: Tensor, at: int) -> Tensor:
            return within_limits(shares * units[at], *self.limits)

        def decide(at: int, weights: Tensor) -> Tensor:
            return limited((weights * positions[at]).clamp(floors[at], ceilings[at]), at)

        books = keep_books(windows.bars, windows.stays, windows.due, limited(aims[0].clamp(low, high), 0), decide)
        # As for the other learners, most of what the forecast did not expect is left out: it would be learned by heart.
        expected = (books.held * windows.expected).sum(-1) - books.costs
        earned = books.returns - (self.config.cost_multiple - 1) * books.costs  # noise is fast, and so is dear
        mean = self.luck * earned.mean() + (1 - self.luck) * expected.mean()
        sharpe = mean / (books.returns.var() + 1e-14).sqrt() * math.sqrt(BARS_A_YEAR)
        size = (aims.square() * listed).sum() / listed.sum().clamp_min(1) / self.aims.size**2
        loss = SIZE_WEIGHT * (size + 1e-6).log().square() - sharpe
        self.optimiser.step(loss)
        statistics = {"loss": loss + 0 * self.optimiser.weights.sum(), "reward": sharpe}
        statistics["return_bps"] = 1e4 * books.returns.log1p().mean()
        return self.windows * self.window_steps, {name: value.detach() for name, value in statistics.items()}

    def actor(self) -> tuple[Banded, Arrays]:
        return self.aims.export(), {"weights": to_numpy(self.optimiser.weights)}

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        arrays = {name: to_numpy(tensor) for name, tensor in self.optimiser.tensors().items()}
        return arrays | {"generator": self.generator.get_state().numpy()}, {"weights": weight_shapes(self.aims)}

    def restore(self, arrays: Arrays) -> None:
        for name, tensor in self.optimiser.tensors().items():
            tensor.copy_(torch.tensor(arrays[name]))
        restore_generator(self.generator, arrays["generator"], int(arrays["adam.count"]))
