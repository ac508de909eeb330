"""The clipped policy gradient that PPO and GRPO share. They differ in what they measure a return against."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tradesim.policies.models import Model
from tradesim.policies.network import held_positions
from tradesim_agents.control.controllers import GROUP, noise_ratio
from tradesim_agents.learners.learner import Arrays, Setup
from tradesim_agents.learners.legs import Legs
from tradesim_agents.learners.networks import Aim, Categorical, Gaussian, Mlp, weight_shapes
from tradesim_agents.learners.optimiser import Optimiser, flatten
from tradesim_agents.learners.rollouts import Collector, Rollout
from tradesim_agents.learners.settings import PolicyGradientSettings

RULE_WEIGHT = 3.5  # what the band rule takes a change of one position to cost, in logits


class Samples(NamedTuple):
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    advantages: Tensor  # standardised
    returns: Tensor
    weights: Tensor  # 0 where the step only restarted an env; they average 1


class Minibatch(NamedTuple):
    inputs: Tensor
    samples: Samples
    loss: Tensor | float = 0.0  # of whatever made the inputs


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """−min(ratio × A, clipped ratio × A). Choosing by a mask has the same gradient, in fewer operations."""
    clipped = ratio.detach().clamp(1 - clip, 1 + clip)
    return -advantages * clipped.where((ratio.detach() - clipped) * advantages > 0, ratio)


class PolicyGradient(ABC):
    def __init__(self, setup: Setup, config: PolicyGradientSettings, has_critic: bool) -> None:
        problem, settings, _, self.ranks, self.bus = setup
        first_weights, self.generator = setup.generators()
        self.config, self.budget = config, settings.steps
        self.collector = collector = Collector(setup, self.generator, has_entropy=True)
        encoders = self.encoders(setup, collector.size)
        encoded = sum(encoder.width for encoder in encoders)
        sizes, rule = (encoded + collector.size, *settings.hidden), collector.band_rule(RULE_WEIGHT, encoded)
        net = Mlp((*sizes, len(held_positions(settings)) or 1), 0.01 * (not rule), first_weights)
        self.policy: Categorical | Gaussian
        if isinstance(legs := collector.envs, Legs):
            self.policy = Aim(net, settings, legs.lean, legs.width)
        elif settings.action_type == "discrete":
            self.policy = Categorical(net, settings, self.config.hold_bias, encoded + collector.position_at, rule)
        else:
            self.policy = Gaussian(net, settings, rule)
        critics = [Mlp((*sizes, 1), 0.1, first_weights)] if has_critic else []
        self.model = nn.ModuleList([self.policy, *critics, *encoders]).to(collector.device)
        self.optimiser = Optimiser(self.model, self.config.max_grad_norm, self.ranks)
        if problem.parent and problem.parent.learner_state:
            collector.inherit(problem.parent.learner_state, self.optimiser.weights)
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)
        self.tensors = self.optimiser.tensors() | {"reference": flatten(self.reference.parameters())}
        # Minibatches keep their size as the controller moves the rollout's length, and their number follows it.
        first_steps = min(collector.controllers.rollout_length(collector.num_envs), collector.most_steps)
        self.minibatch_steps = first_steps / self.config.minibatches

    @abstractmethod
    def estimate(self, rollout: Rollout, rewards: Tensor) -> tuple[Tensor, Tensor]:
        """The (steps, envs) baselines, and the advantages over them."""

    @abstractmethod
    def losses(self, observations: Tensor, batch: Samples, ratio: Tensor) -> Tensor:
        """Of each sample, before the entropy bonus and the KL penalty."""

    def encoders(self, setup: Setup, inputs: int) -> list[Any]:
        """Networks whose values come before the observation, in what `inputs` gives."""
        return []

    def inputs(self, step: int, observations: Tensor) -> Tensor:
        return observations

    def minibatch_count(self, steps: int) -> int:
        return max(round(steps / self.minibatch_steps), 1)

    def minibatches(self, rollout: Rollout, samples: Tensor) -> Iterator[Minibatch]:
        """One pass over the rollout."""
        # Envs are independent, so a block of them at one step mixes as well as single rows, and is faster to fetch.
        _, envs, size = rollout.observations.shape
        block = math.gcd(envs, GROUP) if self.minibatch_steps * envs >= 8 * GROUP else 1
        observations, samples = rollout.observations[:-1].view(-1, block, size), samples.unflatten(1, (-1, block))
        order = torch.randperm(len(observations), generator=self.generator, device=self.collector.device)
        for blocks in order.tensor_split(min(self.minibatch_count(len(rollout.actions)), len(order))):
            batch = Samples(*samples.index_select(1, blocks).flatten(1))
            yield Minibatch(observations.index_select(0, blocks).flatten(0, 1), batch)

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        self.optimiser.rate.fill_(self.config.learning_rate * (1 - step / self.budget))
        rollout, log_probabilities = self._gather(self.collector.length(step))
        return self.collector.finish(rollout, self._learn(rollout, log_probabilities), self.optimiser.weights)

    def actor(self) -> tuple[Model, Arrays]:
        return self.policy.export(), self.collector.bequeath(self.optimiser.weights)

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        return self.collector.state(self.tensors, weight_shapes(self.model))

    def restore(self, arrays: Arrays) -> None:
        self.collector.restore(arrays, self.tensors)

    @torch.no_grad()
    def _gather(self, steps: int) -> tuple[Rollout, Tensor]:
        policy, outputs = self.policy, []
        noise = policy.noise(steps, self.collector.num_envs, self.generator).unbind()

        def act(step: int, observations: Tensor) -> tuple[Tensor, Tensor]:
            outputs.append(policy.forward(self.inputs(step, observations)))
            actions = policy.sample(outputs[-1], noise[step])
            return actions, policy.for_env(actions)

        rollout = self.collector.collect(steps, act)
        return rollout, policy.judge(torch.cat(outputs, 1), rollout.actions.flatten())[0]

    def _learn(self, rollout: Rollout, log_probabilities: Tensor) -> dict[str, Tensor]:
        config = self.config
        with torch.no_grad():
            samples, noise = self._prepare(rollout, log_probabilities)
        # Sums over the steps taken: of 1, loss, entropy, KL from the reference, and KL from the rollout's policy.
        totals, stopped = samples.new_zeros(5), samples.new_zeros(())
        for _ in range(config.epochs):
            for inputs, batch, other_loss in self.minibatches(rollout, samples):
                loss, measures = self._loss(inputs, batch)
                totals += measures * (1 - stopped)
                stopped = torch.maximum(stopped, self.ranks.mean(measures)[-1] > 1.5 * config.target_kl)
                if self.collector.envs.device == "cpu" and stopped:  # on a GPU, asking would mean waiting
                    break
                self.optimiser.step(loss + other_loss, skip=stopped)
        _, loss, entropy, kl, moved = totals / totals[0]
        self.collector.controllers.after_update(noise, self.policy.relative_entropy(entropy), kl)
        return {"loss": loss, "update_kl": moved, "stopped_early": stopped}

    def _prepare(self, rollout: Rollout, log_probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """`Samples` as the rows of one table, and the advantages' noise ratio."""
        kinds, real = self.policy.kinds(rollout.actions), rollout.real
        rewards = (rollout.rewards + self.collector.diversity_bonus(rollout, kinds)[kinds]) / self.collector.unit
        values, advantages = self.estimate(rollout, rewards)
        advantages = advantages * real
        centred = advantages - rollout.mean(advantages)
        if isinstance(legs := self.collector.envs, Legs):
            centred = centred * legs.decides(rollout.observations[:-1])
        samples = Samples(
            rollout.actions,
            log_probabilities,
            values,
            centred / (rollout.mean(centred.square()).sqrt() + 1e-8),
            values + advantages,
            real / real.float().mean().clamp_min(1e-9),
        )
        noise = noise_ratio(advantages, rollout.rewards) * self.collector.unit
        return torch.stack([part.flatten() for part in samples]), noise

    def _loss(self, observations: Tensor, batch: Samples) -> tuple[Tensor, Tensor]:
        outputs = self.policy.forward(observations)
        log_probabilities, entropy = self.policy.judge(outputs, batch.actions)
        log_ratio = log_probabilities - batch.log_probabilities
        ratio = log_ratio.exp()
        losses = self.losses(observations, batch, ratio) - self.bus.slot("entropy_coef") * entropy
        kl = torch.zeros_like(entropy)
        if self.collector.anchored:
            kl = self.policy.kl(outputs, self.reference.forward(observations.detach()))
            losses = losses + self.bus.slot("kl_coef") * kl
        with torch.no_grad():
            measures = torch.stack([torch.ones_like(kl), losses, entropy, kl, ratio - 1 - log_ratio]) @ batch.weights
        return losses @ batch.weights / len(losses), measures / len(losses)
