"""PPO whose actor and critic also see what an encoder makes of the observation: a GRU, or the user's own network."""

import copy
import io
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from tradesim.errors import InputError
from tradesim.policies import encoders
from tradesim.policies.graph import Graph
from tradesim.policies.models import Model
from tradesim.usercode import Code
from tradesim_agents.forecast.sample import decision_rows, next_returns
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.losses import WEIGHT
from tradesim_agents.learners.networks import to_numpy
from tradesim_agents.learners.policy_gradient import Minibatch
from tradesim_agents.learners.ppo import Ppo
from tradesim_agents.learners.rollouts import Rollout

LONGEST_MEMORY = 100  # bars, of the GRU's slowest unit at first
CHECKED_ROWS = 32  # on which a user's network is compared with its ONNX graph


class Gru(nn.Module):
    """It also learns to predict the next return. Rewards alone are too noisy to teach it what to remember."""

    span = 32  # bars that a gradient goes back through

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.cell, self.prediction, self.width = nn.GRUCell(inputs, width), nn.Linear(width, 1, bias=False), width
        with torch.no_grad():  # each unit starts as an average over its own number of bars (Tallec and Ollivier, 2018)
            self.cell.bias_ih.zero_()
            self.cell.bias_hh.zero_()[width : 2 * width] = torch.linspace(1, np.log(LONGEST_MEMORY), width)

    def forward(self, observations: Tensor, memory: Tensor) -> Tensor:
        return self.cell(observations, memory)

    def export(self) -> encoders.Gru:
        return encoders.Gru(*(to_numpy(getattr(self.cell, name)) for name in encoders.Gru._fields))


class Trunk(nn.Module):
    """A copy of the user's module. It stays in eval mode, since PPO compares probabilities from two passes."""

    span = 1

    def __init__(self, inputs: int, module: nn.Module) -> None:
        super().__init__()
        self.module, self.inputs = copy.deepcopy(module).cpu().float().eval(), inputs
        for part in self.module.modules():
            if isinstance(part, nn.RNNBase):  # cuDNN has no backward pass in eval mode, which only turns dropout off
                part.dropout = 0.0
                part.train()
        try:
            values = self.module(torch.zeros(2, inputs))
        except RuntimeError as error:
            cure = "Start it with torch.nn.LazyLinear, which takes any number."
            raise InputError(f"network must take rows of {inputs} values here, and said: {error}. {cure}") from error
        if not isinstance(values, Tensor) or values.shape[:-1] != (2,):
            raise InputError("network must return one tensor, with a row of values for each row that it is given.")
        self.width, rows = values.shape[1], torch.linspace(-1, 1, 2 * inputs).view(2, inputs)
        if not torch.allclose(self.module(rows)[:1], self.module(rows[[0, 0]])[:1], atol=1e-5):
            raise InputError("network must treat each row alone, since it will decide on one at a time.")
        self.export()  # so that one that cannot be stored is refused before it trains

    def forward(self, observations: Tensor, memory: Tensor) -> Tensor:
        return self.module(observations)

    def export(self) -> encoders.CustomEncoder:
        """Return the network as ONNX. It is traced on one row, as it decides, since a trace fixes `len(x)`."""
        from tradesim.policies.export import OPSET

        module = nn.Sequential(copy.deepcopy(self.module).cpu(), _OneRow()).eval()
        rows = 2 * torch.randn(CHECKED_ROWS, self.inputs, generator=torch.Generator().manual_seed(0))
        file = io.BytesIO()
        try:
            # The newer exporter takes seconds, and there is a checkpoint to export at each validation. This one warns
            # of whatever a trace might get wrong, which the comparison below settles.
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(module, (rows[:1],), file, dynamo=False, opset_version=OPSET)  # type: ignore[arg-type]
            trunk = encoders.CustomEncoder(Graph(file.getvalue()))
            stored = np.concatenate([trunk.graph(row[None])[0] for row in rows.numpy()])
        except (RuntimeError, ValueError, IndexError) as error:
            raise InputError(f"network cannot be stored as ONNX: {str(error).splitlines()[0]}") from error

        expected = to_numpy(module[0](rows))
        tolerance = 1e-3 * np.abs(np.nan_to_num(expected)).max()
        if stored.shape != expected.shape or not np.allclose(stored, expected, atol=tolerance, equal_nan=True):
            raise InputError(
                "network gives other values once it is stored as ONNX. It must treat each row alone, however many "
                "there are, and must not take a tensor's values into Python: use torch.where in place of `if`."
            )
        return trunk


class _OneRow(nn.Module):
    """Restores the row that a network's `squeeze()` drops when it is given only one."""

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(1, -1)


class Encoded(Ppo):
    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        collector, problem = self.collector, context.problem
        self.tensors["memory"] = self.memory = torch.zeros(
            collector.num_envs, self.encoder.width, device=collector.device
        )
        moves, rows = np.zeros(len(problem.simulation.panel), np.float32), decision_rows(problem.train_ranges)
        moves[rows] = next_returns(problem.simulation, rows)
        self.moves = torch.from_numpy(moves / (moves[rows].std() or 1)).to(collector.device)
        self._met: list[tuple[Tensor, Tensor]] = []  # at each step: the memory before it, and the inputs

    def encoders(self, context: LearnerContext, inputs: int) -> list[nn.Module]:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(context.settings.seed)
            given = context.settings.network
            self.encoder = (
                Trunk(inputs, given.value) if isinstance(given, Code) else Gru(inputs, context.settings.ppo.memory)
            )
        return [self.encoder]

    def export(self) -> tuple[Model, Arrays]:
        return replace(self.policy.export(), encoder=self.encoder.export()), super().export()[1]

    def inputs(self, at: slice, observations: Tensor) -> Tensor:
        before, encoded = self.memory.clone(), self.encoder(observations, self.memory)
        self.memory.copy_(encoded * ~self.collector.buffers.ended.view(-1, 1)[at])
        self._met.append((before, torch.cat([encoded, observations], 1)))
        return self._met[-1][1]

    def _learn(self, rollout: Rollout, log_probabilities: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            last = torch.cat([self.encoder(rollout.observations[-1], self.memory), rollout.observations[-1]], 1)
        memories, inputs = zip(*self._met, strict=True)
        self._met, self._memories = [], torch.stack(memories)
        return super()._learn(rollout._replace(observations=torch.stack([*inputs, last])), log_probabilities)

    def minibatches(self, rollout: Rollout, samples: Tensor) -> Iterator[Minibatch]:
        """Of short runs of one env's steps, each encoded again from the memory that it began with."""
        (steps, envs), device, width = rollout.actions.shape, self.collector.device, self.encoder.width
        span, samples = min(self.encoder.span, steps), samples.unflatten(1, (steps, envs))
        order = torch.randperm(-(-steps // span) * envs, generator=self.generator, device=device)
        for runs in order.tensor_split(min(self.minibatch_count(steps), len(order))):
            at = (runs // envs * span).clamp_max(steps - span) + torch.arange(span, device=device)[:, None]
            env = runs % envs
            observations, memory, encoded = rollout.observations[at, env, width:], self._memories[at[0], env], []
            for seen, goes_on in zip(observations, ~rollout.ended[at, env, None], strict=True):
                encoded.append(self.encoder(seen, memory))
                memory = encoded[-1] * goes_on
            values, batch = torch.cat(encoded), samples[:, at, env].flatten(1)
            error = values.new_zeros(())
            if isinstance(self.encoder, Gru):
                errors = self.encoder.prediction(values)[:, 0] - self.moves[rollout.rows[at, env].flatten()]
                error = self.ppo.prediction_coef * (errors.square() * batch[WEIGHT]).mean()
            # Cut off here, so that the actor's and the critic's gradients go back through the encoder together.
            inputs = torch.cat([values.detach(), observations.flatten(0, 1)], 1).requires_grad_(values.requires_grad)
            yield Minibatch(inputs, batch, partial(_carry_back, inputs, values, error))


def _carry_back(inputs: Tensor, values: Tensor, error: Tensor) -> None:
    if inputs.grad is not None:
        (error + (values * inputs.grad[:, : values.shape[1]]).sum()).backward()
