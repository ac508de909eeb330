"""The `direct` learner, which trains a policy by backpropagating the Sharpe ratio through a differentiable backtest.

It needs no rewards and no critic, since the backtest computes what any portfolio weights would earn after costs.

Under market impact it also learns a trading rate. The Sharpe ratio is then highest for the smallest positions, which
earn nothing. So single symbols, whose size `positions` bounds, maximise the growth of their equity instead.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tradesim.engine import MAX_SCALE
from tradesim.policies import BandedPerceptron, NoTradeBand, band_centre, nearest_in_band, trade_toward
from tradesim_agents.learners.control_variate import residual_share_kept
from tradesim_agents.learners.direct.ledger import LedgerResult, Needs, run_ledger, within_limits
from tradesim_agents.learners.direct.windows import Windows, WindowSampler
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.networks import Mlp, to_numpy, weight_shapes
from tradesim_agents.learners.optimiser import Optimiser, load_parent_weights, restore_generator
from tradesim_agents.learners.problem import Problem

# The root mean square of the band's centre, in observed positions.
SINGLE_POSITION_SIZE = 0.6  # as a share of the largest position
PORTFOLIO_POSITION_SIZE = 1.0  # one equal share
# The first half-width without a forecast, as a share of that size. It is narrow, since inside the band the network
# gets no gradient.
DEFAULT_HALF_WIDTH = 0.1
DEFAULT_RATE = 0.5  # the first trading rate under market impact, without a forecast
BAND_LEARNING_SPEED = 10.0  # the band's width, rate and size learn this many times as fast as a weight, in logs
OUTPUT_GAIN = 0.3  # of the last layer's first weights without a forecast; with one they are 0

# Unless it is set, a window holds this many rebalances, or gradual moves, within these bounds on its bars.
REBALANCES_PER_WINDOW = 4
MIN_WINDOW_BARS = 32
MAX_WINDOW_BARS = 256
MIN_WINDOWS = 8  # in an update
BARS_PER_YEAR = 256  # only scales the loss


class BandNetwork(nn.Module):
    """A trainable MLP policy that outputs the centre of a no-trade band, and also learns its width and trading rate.

    It sees only market features, and not the position or other account state, so one forward pass covers every step of
    a training window. It is exported as a `BandedPerceptron`.
    """

    gain: Tensor  # the factor by which the latest forward pass scaled the band's centres

    def __init__(self, problem: Problem, hidden: tuple[int, ...], generator: torch.Generator) -> None:
        super().__init__()
        layout = problem.simulation.layout
        assert layout is not None
        is_market_value = [name not in layout.account for name in layout.network_inputs]
        if layout.portfolio:
            is_market_value *= 2  # the means over the symbols come first
        self.is_input = np.array(is_market_value)  # which of the exported model's inputs this network sees

        self.first_band = _first_band(problem)
        self.is_gradual = self.first_band.rate < 1
        self.learns_size = problem.maximises_growth
        self.signal_gain = 1.0 if problem.forecast else 0.0  # before the centres are scaled
        self.net = Mlp((int(self.is_input.sum()), *hidden, 1), 0.0 if problem.forecast else OUTPUT_GAIN, generator)
        self.widening = nn.Parameter(torch.zeros(1))
        self.log_slowness = nn.Parameter(torch.zeros(1))
        self.log_size = nn.Parameter(torch.zeros(1))
        self.register_buffer("gain", torch.tensor(self.first_band.signal_gain))

    def band(self) -> NoTradeBand:
        """Return the no-trade band. Its half-width, and any trading rate below 1, are tensors with a gradient."""
        _, half_width, rate = self.first_band
        half_width = half_width * (BAND_LEARNING_SPEED * self.widening).exp()
        if self.is_gradual:
            rate = rate / (rate + (1 - rate) * (BAND_LEARNING_SPEED * self.log_slowness).exp())
        return NoTradeBand(self.signal_gain, half_width, rate)

    def forward(self, windows: Windows, band: NoTradeBand) -> Tensor:
        """Return the (steps, windows, symbols) signals, from which an `Allocation` makes the no-trade band's centres.

        They are scaled to a set root mean square, which is learned only if the objective is growth. A Sharpe ratio does
        not reward the positions' scale, so without this the scale would drift by chance.
        """
        listed = windows.unit_weight > 0
        scores = self.net.forward(windows.inputs.flatten(0, -2)).view_as(listed)
        centres = band_centre(band, scores, windows.forecast)
        mean_square = (centres.square() * listed).sum() / listed.sum().clamp_min(1)
        gain = self.first_band.signal_gain * (mean_square + 1e-12).rsqrt()
        if self.learns_size:
            gain = gain * (BAND_LEARNING_SPEED * self.log_size[0]).exp()
        self.gain.copy_(gain.detach())
        return gain * centres

    @torch.no_grad()
    def export(self) -> BandedPerceptron:
        """Return this network as a torch-free model that can trade on full observations.

        The output scaling of the latest forward pass is folded into the last layer. The inputs that describe the
        account, which this network never sees, get weights of 0.
        """
        layers = self.net.export()
        weight, bias = layers[0]
        full_weight = np.zeros((len(bias), len(self.is_input)), np.float32)
        full_weight[:, self.is_input] = weight
        layers[0] = (full_weight, bias)

        gain = self.gain.item()
        weight, bias = layers[-1]
        layers[-1] = (gain * weight, gain * bias)
        band = self.band()
        return BandedPerceptron(layers, gain * self.signal_gain, float(band.half_width), float(band.rate))


def _first_band(problem: Problem) -> NoTradeBand:
    """Return the no-trade band that training starts from. Its gain is the root mean square of its centres."""
    rule = problem.forecast.rule if problem.forecast else None
    if rule and problem.maximises_growth:
        return NoTradeBand.from_rule(rule)
    size = PORTFOLIO_POSITION_SIZE if problem.simulation.settings.portfolio else SINGLE_POSITION_SIZE
    if rule:
        return NoTradeBand(size, size * rule.threshold, rule.rate)
    return NoTradeBand(size, size * DEFAULT_HALF_WIDTH, DEFAULT_RATE if problem.trades_gradually else 1.0)


class Direct:
    """A `Learner` that climbs the gradient of the Sharpe ratio after costs, over random windows of training bars."""

    def __init__(self, context: LearnerContext) -> None:
        problem = context.problem
        simulation = problem.simulation
        self.settings = settings = context.settings
        self.config = config = settings.direct
        weight_generator, self.generator = context.generators()

        self.network = BandNetwork(problem, settings.hidden, weight_generator)
        self.network.to(self.generator.device)
        self.optimiser = Optimiser(self.network, config.max_grad_norm, context.ranks, config.weight_decay)
        if problem.parent and problem.parent.learner_state:
            load_parent_weights(self.optimiser.weights, problem.parent.learner_state["weights"])
        self.tensors = self.optimiser.tensors() | {"gain": self.network.gain}  # that a checkpoint holds

        move_bars = settings.rebalance_bars(simulation.panel.bar_ns) * round(self.network.first_band.bars_to_trade)
        window_bars = config.bars or min(max(REBALANCES_PER_WINDOW * move_bars, MIN_WINDOW_BARS), MAX_WINDOW_BARS)
        # A gradual policy's position comes from many earlier decisions. So each window follows as many bars again,
        # which are traded and not scored. Otherwise its first position would be had at once, and for nothing.
        traded_bars = window_bars * (2 if self.network.is_gradual else 1)
        self.sampler = WindowSampler(problem, traded_bars, self.generator, context.device)
        self.warm_up_bars = self.sampler.steps // 2 if self.network.is_gradual else 0
        self.maximises_growth = problem.maximises_growth
        self.steps_per_window = self.sampler.steps * len(simulation.panel.symbols) * context.ranks.size
        self.windows_per_update = max(settings.steps // (config.updates * self.steps_per_window), MIN_WINDOWS)

        # To the extent that it learns from raw returns, it is charged extra costs. Their noise changes fast, so it is
        # expensive to follow, and the extra costs keep the network from doing so. For growth they are left out, since
        # they would make every position too small.
        extra_cost_multiple = 0.0 if self.maximises_growth else config.cost_multiple - 1
        self.extra_cost_share = extra_cost_multiple * residual_share_kept(problem)
        rules = simulation.market.rules
        self.min_weight = self.network.gain.new_tensor(rules["min_weight"].tolist())
        self.max_weight = self.network.gain.new_tensor(rules["max_weight"].tolist())
        self.max_gross = settings.max_gross if self.sampler.is_portfolio else math.inf
        self.needs = None  # on a CPU, each batch of windows is asked what it needs
        if context.device != "cpu":
            self.needs = Needs.of_any_window(self.sampler.rates, self.sampler.latest_rows, self.sampler.steps)

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        """Take one gradient step on newly sampled windows of bars, and return how many bars were used, and statistics.

        The statistics are the loss, the objective (as `reward`) and the mean return per bar. `step` is the number of
        bars trained on so far, with which the learning rate decays.
        """
        self.optimiser.set_learning_rate(self.config.learning_rate * (1 - step / self.settings.steps))
        windows = self.sampler.draw(self.windows_per_update)
        result = self._trade(windows)
        objective = self._objective(windows, result)
        (-objective).backward()
        self.optimiser.step()

        nan_if_diverged = 0 * self.optimiser.weights.sum()
        statistics = {
            "loss": nan_if_diverged - objective,
            "reward": objective,
            "return_bps": 1e4 * result.returns.log1p().mean(),
        }
        steps = self.windows_per_update * self.steps_per_window
        return steps, {name: value.detach() for name, value in statistics.items()}

    def _trade(self, windows: Windows) -> LedgerResult:
        """Backtest the current policy differentiably over these windows of bars, and return its returns and costs.

        Each window starts out holding the policy's ideal position, which is the centre of its no-trade band.
        """
        allocation = windows.allocation
        band = self.network.band()
        centres = allocation.centres(self.network.forward(windows, band))
        # Whatever does not depend on the position is computed for all steps at once, outside the ledger's loop.
        lower_edges, upper_edges = (edges.unbind() for edges in allocation.edges(centres, band.half_width))
        zeros = torch.zeros_like(windows.unit_weight)
        lowest, highest = ((zeros + bound).unbind() for bound in (allocation.lowest, allocation.highest))
        unit_weights = windows.unit_weight.unbind()
        positions_per_weight = ((windows.unit_weight > 0) / windows.unit_weight.clamp_min(1e-12)).unbind()
        scale: Tensor | None = None  # the factor that `portfolio_vol` last applied, which the policy does not see

        def as_weights(positions: Tensor, step: int) -> Tensor:
            nonlocal scale
            weights = positions.clamp(lowest[step], highest[step]) * unit_weights[step]
            if self.settings.portfolio_vol:
                new_scale = self._volatility_scale(weights, windows, step)
                weights = weights * new_scale
                scale = new_scale if scale is None else torch.where(windows.due[step], new_scale, scale)
            return within_limits(weights, self.min_weight, self.max_weight, self.max_gross)

        def decide(step: int, weights: Tensor) -> Tensor:
            positions = (weights if scale is None else weights / scale) * positions_per_weight[step]
            targets = nearest_in_band(positions, lower_edges[step], upper_edges[step])
            if self.network.is_gradual:  # at a rate of 1 this would only cost time
                targets = trade_toward(positions, targets, band.rate)
            return as_weights(targets, step)

        first_weights = as_weights(centres[0], 0)
        listed = windows.stays_listed
        return run_ledger(windows.rates, listed, windows.due, first_weights, decide, self.max_gross, self.needs)

    def _volatility_scale(self, weights: Tensor, windows: Windows, step: int) -> Tensor:
        """Return the (windows, 1) factors that bring these weights to `portfolio_vol`, as far as `max_gross` allows."""
        assert windows.risk is not None
        assert self.settings.portfolio_vol is not None
        for_volatility = self.settings.portfolio_vol / windows.risk.at_step(step).volatility_of(weights)
        for_gross = self.max_gross / weights.abs().sum(-1, keepdim=True).clamp_min(1e-6)
        return torch.minimum(for_volatility, for_gross).clamp_max(MAX_SCALE)

    def _objective(self, windows: Windows, result: LedgerResult) -> Tensor:
        """Return the training objective: the annualised Sharpe ratio of the backtest `result`, with an adjusted mean.

        Two things are subtracted from the mean return. One is a control variate: the positions' profit on the part of
        each return that is treated as noise. The other is the extra trading cost that the `cost_multiple` setting
        charges in training.

        If the learner maximises growth, the mean also loses what variance takes from growth, and the volatility that
        divides it only sets the loss's scale.
        """
        control_variate = (result.held * windows.residual).sum(-1)
        adjusted_returns = result.returns - control_variate - self.extra_cost_share * result.costs
        mean_return = adjusted_returns[self.warm_up_bars :].mean()
        variance = result.returns[self.warm_up_bars :].var() + 1e-14
        if self.maximises_growth:
            mean_return = mean_return - variance / 2
            variance = variance.detach()
        return mean_return / variance.sqrt() * math.sqrt(BARS_PER_YEAR)

    def export(self) -> tuple[BandedPerceptron, Arrays]:
        """Return the model that would trade now, and the raw weights that a later run can start from."""
        return self.network.export(), {"weights": to_numpy(self.optimiser.weights)}

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays that a checkpoint must hold, and the weights' shapes, which a resumed run must match."""
        arrays = {name: to_numpy(tensor) for name, tensor in self.tensors.items()}
        arrays["generator"] = self.generator.get_state().numpy()
        return arrays, {"weights": weight_shapes(self.network)}

    def restore(self, arrays: Arrays) -> None:
        """Load the network's weights, the optimiser's state and the random generator from a checkpoint's arrays."""
        for name, tensor in self.tensors.items():
            tensor.copy_(torch.tensor(arrays[name]))
        restore_generator(self.generator, arrays["generator"], int(arrays["adam.count"]))
