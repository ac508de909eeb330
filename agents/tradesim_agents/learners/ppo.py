"""Proximal policy optimisation, with a separate actor and critic."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tradesim_agents.control.controllers import GROUP, noise_ratio, steps_per_env
from tradesim_agents.learners.learner import Learner, Rollout
from tradesim_agents.learners.networks import CategoricalActor, GaussianActor, Mlp
from tradesim_agents.learners.optimiser import Optimiser, flatten

CPU_CHUNK = 16_384  # rows in a forward pass, which bounds a wide network's activations


class Samples(NamedTuple):
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    advantages: Tensor  # standardised
    returns: Tensor
    weights: Tensor  # 0 where the step only restarted an env; they average 1


def gae(rewards: Tensor, values: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages of (steps, envs) rewards; `values` has a row more. Running out of bars still bootstraps."""
    advantages = rewards + gamma * values[1:] * ~terminated - values[:-1]
    rows, carried = advantages.unbind(), (gamma * lam * ~ended).unbind()
    for step in range(len(rows) - 2, -1, -1):
        rows[step].addcmul_(carried[step], rows[step + 1])
    return advantages


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """−min(ratio × A, clipped ratio × A). Choosing by a mask has the same gradient, in fewer operations."""
    clipped = ratio.detach().clamp(1 - clip, 1 + clip)
    return -advantages * clipped.where((ratio.detach() - clipped) * advantages > 0, ratio)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Half the greater of the two squared errors, chosen likewise."""
    errors, clipped = values - returns, values.detach().clamp(old_values - clip, old_values + clip) - returns
    errors = clipped.where(clipped.abs() > errors.detach().abs(), errors)
    return 0.5 * errors * errors


class Ppo(Learner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings, generator = self.settings, self.weights_generator
        self.config, sizes = settings.ppo, (self.size, *settings.hidden)
        self.actor: CategoricalActor | GaussianActor
        if settings.action_type == "discrete":
            net = Mlp((*sizes, len(settings.positions)), 0.01, generator)
            self.actor = CategoricalActor(net, settings, self.config.hold_bias)
        else:
            self.actor = GaussianActor(Mlp((*sizes, 1), 0.01, generator), settings)
        self.critic = Mlp((*sizes, 1), 0.1, generator)
        self.model = nn.ModuleList([self.actor, self.critic]).to(self.device)
        self.reference = copy.deepcopy(self.actor).requires_grad_(False)
        self.reference_weights = flatten(self.reference)
        self.optimiser = Optimiser(self.model, self.config.max_grad_norm, self.team)
        # Minibatches keep their size as the controller moves the rollout's length, and their number follows it.
        first_steps = min(steps_per_env(self.bus["rollout_steps"], self.num_envs), self.most_steps)
        self.minibatch_steps = first_steps / self.config.minibatches

    def gather(self, steps: int, progress: float) -> Rollout:
        actor, outputs = self.actor, []
        noise = actor.noise(steps, self.num_envs, self.generator).unbind()

        def act(step: int, observations: Tensor) -> tuple[Tensor, Tensor]:
            outputs.append(actor.forward(observations))
            actions = actor.sample(outputs[-1], noise[step])
            return actions, actor.for_env(actions)

        rollout = self.collect(steps, act)
        self.log_probabilities = actor.judge(torch.cat(outputs, 1), rollout.actions.flatten())[0]
        return rollout

    def learn(self, rollout: Rollout, progress: float) -> dict[str, Tensor]:
        config = self.config
        self.optimiser.rate.fill_(config.learning_rate * (1 - progress))
        with torch.no_grad():
            samples, noise = self._prepare(rollout)
        # Envs are independent, so a block of them at one step mixes as well as single rows, and is faster to fetch.
        block = math.gcd(self.num_envs, GROUP) if self.minibatch_steps * self.num_envs >= 8 * GROUP else 1
        observations, samples = rollout.observations[:-1].view(-1, block, self.size), samples.unflatten(1, (-1, block))
        minibatches = min(max(round(len(rollout.actions) / self.minibatch_steps), 1), len(observations))
        # Sums over the steps taken: of 1, loss, entropy, KL from the reference, and KL from the rollout's policy.
        totals, stopped = observations.new_zeros(5), observations.new_zeros(())
        for _ in range(config.epochs):
            order = torch.randperm(len(observations), generator=self.generator, device=self.device)
            for blocks in order.tensor_split(minibatches):
                batch = Samples(*samples.index_select(1, blocks).flatten(1))
                loss, measures = self._loss(observations.index_select(0, blocks).flatten(0, 1), batch)
                totals += measures * (1 - stopped)
                stopped = torch.maximum(stopped, self.team.mean(measures)[-1] > 1.5 * config.target_kl)
                if self.envs.device == "cpu" and stopped:  # on a GPU, asking would mean waiting
                    break
                self.optimiser.step(loss, skip=stopped)
        _, loss, entropy, kl, moved = totals / totals[0]
        self.controllers.after_update(noise, self.actor.relative_entropy(entropy), kl)
        return {"loss": loss, "update_kl": moved, "stopped_early": stopped}

    def _prepare(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """`Samples` as the rows of one table, and the advantages' noise ratio."""
        config, kinds, real = self.config, self.actor.kinds(rollout.actions), rollout.real
        rewards = (rollout.rewards + self.diversity_bonus(rollout, kinds)[kinds]) / self.unit
        rows = rollout.observations.flatten(0, 1)
        chunks = rows.split(CPU_CHUNK if self.device.type == "cpu" else 2**20)
        values = torch.cat([self.critic.forward(chunk)[0] for chunk in chunks]).view(rollout.ended.shape)
        advantages = gae(rewards, values, rollout.terminated, rollout.ended[1:], config.gamma, config.gae_lambda) * real
        centred = advantages - rollout.mean(advantages)
        samples = Samples(
            rollout.actions,
            self.log_probabilities,
            values[:-1],
            centred / (rollout.mean(centred.square()).sqrt() + 1e-8),
            values[:-1] + advantages,
            real / real.float().mean().clamp_min(1e-9),
        )
        return torch.stack([part.flatten() for part in samples]), noise_ratio(advantages, rollout.rewards) * self.unit

    def _loss(self, observations: Tensor, batch: Samples) -> tuple[Tensor, Tensor]:
        config, outputs = self.config, self.actor.forward(observations)
        log_probabilities, entropy = self.actor.judge(outputs, batch.actions)
        log_ratio = log_probabilities - batch.log_probabilities
        ratio, values = log_ratio.exp(), self.critic.forward(observations).squeeze(0)
        losses = (
            clipped_policy_loss(ratio, batch.advantages, config.clip)
            + config.value_coef * clipped_value_loss(values, batch.values, batch.returns, config.value_clip)
            - self.bus.slot("entropy_coef") * entropy
        )
        kl = torch.zeros_like(entropy)
        if self.anchored:
            kl = self.actor.kl(outputs, self.reference.forward(observations))
            losses = losses + self.bus.slot("kl_coef") * kl
        with torch.no_grad():
            measures = torch.stack([torch.ones_like(kl), losses, entropy, kl, ratio - 1 - log_ratio]) @ batch.weights
        return losses @ batch.weights / len(losses), measures / len(losses)

    def greedy(self) -> tuple[list[tuple[np.ndarray, np.ndarray]], float]:
        hold_bias = self.actor.hold_bias.item() if isinstance(self.actor, CategoricalActor) else 0.0
        return self.actor.net.export(), hold_bias

    def own_tensors(self) -> dict[str, Tensor]:
        return {"reference": self.reference_weights}

    def weights_changed(self) -> None:
        self.reference_weights.copy_(self.optimiser.weights[: len(self.reference_weights)])
