"""PPO whose actor and critic also see what an encoder makes of the observation: a GRU, or a custom network."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from tradesim.policies import Model
from tradesim.usercode import Code
from tradesim_agents.forecast.sample import decision_rows, next_returns
from tradesim_agents.learners.encoders import GruEncoder, ModuleEncoder
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.ppo import Batch, Ppo
from tradesim_agents.learners.problem import Problem
from tradesim_agents.learners.rollouts import Rollout


class EncodedPpo(Ppo):
    """PPO with one encoder that the actor and the critic share, and that both their losses train."""

    encoder: GruEncoder | ModuleEncoder

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        device = self.collector.device
        self.memory = torch.zeros(self.collector.num_envs, self.encoder.width, device=device)
        self.checkpointed["memory"] = self.memory
        self._prediction_targets = torch.from_numpy(_standardised_next_returns(context.problem)).to(device)
        # For each step of the latest rollout: the networks' inputs, and the memory that the encoder started it with.
        self._inputs_by_step: list[Tensor] = []
        self._memory_by_step: list[Tensor] = []

    def make_encoders(self) -> list[nn.Module]:
        """Build the encoder that the `network` setting names, from the run's seed, and return it in a list."""
        network = self.settings.network
        inputs = self.collector.observation_size
        with torch.random.fork_rng([]):  # torch's layers draw from the global generator, which is the user's
            torch.default_generator.manual_seed(self.settings.seed)
            if isinstance(network, Code):
                self.encoder = ModuleEncoder(inputs, network.value)
            else:
                self.encoder = GruEncoder(inputs, self.settings.ppo.memory)
        return [self.encoder]

    def collect(self, steps: int) -> tuple[Rollout, Tensor]:
        """Collect a rollout, and return it with its actions' log probabilities.

        Each observation in the rollout has the encoder's output concatenated in front of it.
        """
        self._inputs_by_step.clear()
        self._memory_by_step.clear()
        rollout, log_probs = super().collect(steps)

        last_observations = rollout.observations[-1]
        last_inputs = torch.cat([self.encoder(last_observations, self.memory), last_observations], 1)
        return rollout._replace(observations=torch.stack([*self._inputs_by_step, last_inputs])), log_probs

    def network_inputs(self, step: int, observations: Tensor) -> Tensor:
        """Return the encoder's output concatenated with the observations, and advance each env's recurrent state."""
        encoded = self.encoder(observations, self.memory)
        inputs = torch.cat([encoded, observations], 1)
        self._inputs_by_step.append(inputs)
        self._memory_by_step.append(self.memory.clone())
        episode_goes_on = ~self.collector.buffers.ended[step, :, None]
        self.memory.copy_(encoded * episode_goes_on)
        return inputs

    def minibatches(self, rollout: Rollout, samples: Tensor) -> Iterator[Batch]:
        """Yield shuffled minibatches of sequences of consecutive steps, re-running the encoder for its gradient."""
        steps, envs = rollout.actions.shape
        device = self.collector.device
        length = min(self.encoder.sequence_length, steps)
        memories = torch.stack(self._memory_by_step)

        order = torch.randperm(math.ceil(steps / length) * envs, generator=self.generator, device=device)
        for sequences in order.tensor_split(min(self.minibatch_count(steps), len(order))):
            env_indices = sequences % envs
            first_steps = (sequences // envs * length).clamp_max(steps - length)  # an env's last one may overlap
            step_indices = first_steps + torch.arange(length, device=device)[:, None]  # (length, sequences)

            observations = rollout.observations[step_indices, env_indices, self.encoder.width :]
            ended = rollout.ended[step_indices, env_indices]
            encoded = self._encode_sequences(observations, ended, memories[first_steps, env_indices])
            inputs = torch.cat([encoded, observations.flatten(0, 1)], 1)
            batch = Batch(inputs, *samples[:, step_indices, env_indices].flatten(1))

            if isinstance(self.encoder, GruEncoder):
                targets = self._prediction_targets[rollout.rows[step_indices, env_indices].flatten()]
                errors = self.encoder.prediction(encoded).squeeze(-1) - targets
                batch = batch._replace(encoder_loss=self.settings.ppo.prediction_coef * batch.mean(errors.square()))
            yield batch

    def _encode_sequences(self, observations: Tensor, ended: Tensor, memory: Tensor) -> Tensor:
        """Return the (length × sequences, width) encodings of (length, sequences, size) observations.

        Each sequence starts from its row of `memory`, which is cleared wherever an episode has `ended`.
        """
        encoded_by_step = []
        for step_observations, episode_goes_on in zip(observations, ~ended[..., None], strict=True):
            encoded = self.encoder(step_observations, memory)
            encoded_by_step.append(encoded)
            memory = encoded * episode_goes_on
        return torch.cat(encoded_by_step)

    def export(self) -> tuple[Model, Arrays]:
        """Return the encoder and actor as a model that trades, and the arrays needed to warm-start a later run."""
        model = replace(self.actor.export(), encoder=self.encoder.export())
        return model, self.collector.parent_state(self.optimiser.weights)


def _standardised_next_returns(problem: Problem) -> np.ndarray:
    """Return each bar's next-bar return, scaled to unit variance over the training period, and 0 outside it."""
    rows = decision_rows(problem.train_ranges)
    returns = np.zeros(len(problem.simulation.panel), np.float32)
    returns[rows] = next_returns(problem.simulation, rows)
    return returns / (returns[rows].std() or 1)
