"""The clipped policy gradient that PPO and GRPO share. They differ in what they measure a return against."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tradesim.policies.models import Model
from tradesim_agents.control.controllers import GROUP, noise_ratio, steps_per_env
from tradesim_agents.control.settings import DEFAULT_ROLLOUT_STEPS
from tradesim_agents.learners.distributions import Aim, Categorical, Draws, Gaussian
from tradesim_agents.learners.fused.passes import Turns
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.legs import Legs
from tradesim_agents.learners.losses import MEASURES, MOVED, OWN_SLOPE, Objective
from tradesim_agents.learners.networks import Mlp, weight_shapes
from tradesim_agents.learners.optimiser import Optimiser, flatten
from tradesim_agents.learners.rollouts import Collector, Rollout
from tradesim_agents.learners.settings import PolicyGradientSettings

RULE_WEIGHT = 3.5  # what the band rule takes a change of one position to cost, in logits
SMALL_BATCH = 512  # samples


class Minibatch(NamedTuple):
    inputs: Tensor
    samples: Tensor  # with the rows that `losses` names
    finish: Callable[[], None] = lambda: None  # carries the inputs' gradient on, to whatever made them


class PolicyGradient(ABC):
    def __init__(self, context: LearnerContext, config: PolicyGradientSettings, has_critic: bool) -> None:
        problem, settings, _, self.ranks, self.bus = context
        first_weights, self.generator = context.generators()
        self.config, self.budget = config, settings.steps
        self.collector = collector = Collector(context, self.generator, has_entropy=True)
        encoders = self.encoders(context, collector.size)
        encoded = sum(encoder.width for encoder in encoders)
        sizes, rule = (encoded + collector.size, *settings.hidden), collector.band_rule(RULE_WEIGHT, encoded)
        net = Mlp((*sizes, len(rule.positions) or 1), 0.01 * (not rule.weight), first_weights)
        self._at_once = bool(net.passes) and not encoders
        self.policy: Categorical | Gaussian
        if isinstance(legs := collector.envs, Legs):
            self.policy = Aim(net, rule, settings, *legs.band)
        elif settings.action_type == "discrete":
            self.policy = Categorical(net, rule, self.config.hold_bias)
        else:
            self.policy = Gaussian(net, rule, settings)
        critics = [Mlp((*sizes, 1), 0.1, first_weights)] if has_critic else []
        self.model = nn.ModuleList([self.policy, *critics, *encoders]).to(collector.device)
        self.optimiser = Optimiser(self.model, self.config.max_grad_norm, self.ranks)
        if problem.parent and problem.parent.learner_state:
            collector.inherit(problem.parent.learner_state, self.optimiser.weights)
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)
        self.tensors = self.optimiser.tensors() | {"reference": flatten(self.reference.parameters())}
        usual = steps_per_env(settings.rollout.fixed_steps or DEFAULT_ROLLOUT_STEPS, collector.num_envs)
        self.usual_steps = min(usual, collector.most_steps)

    @abstractmethod
    def estimate(self, rollout: Rollout, rewards: Tensor) -> tuple[Tensor, Tensor]:
        """The (steps, envs) baselines, and the advantages over them."""

    @abstractmethod
    def teach_baseline(self, inputs: Tensor, goal: Objective) -> None:
        """Gather the gradient of whatever gave the baselines."""

    def encoders(self, context: LearnerContext, inputs: int) -> list[Any]:
        """Networks whose values come before the observation, in what `inputs` gives."""
        return []

    def inputs(self, at: slice, observations: Tensor) -> Tensor:
        return observations

    def minibatch_count(self, steps: int) -> int:
        """They keep the size that they have at the usual length, but shrink in a short rollout that can afford it."""
        usual, affordable = self.config.minibatches, steps * self.collector.num_envs // SMALL_BATCH
        return max(round(usual * steps / self.usual_steps), min(usual, affordable), 1)

    def minibatches(self, rollout: Rollout, samples: Tensor) -> Iterator[Minibatch]:
        """One pass over the rollout."""
        # Envs are independent, so a block of them at one step mixes as well as single rows, and is faster to fetch.
        _, envs, size = rollout.observations.shape
        count = self.minibatch_count(len(rollout.actions))
        block = math.gcd(envs, GROUP) if rollout.actions.numel() >= 8 * GROUP * count else 1
        observations, samples = rollout.observations[:-1].view(-1, block, size), samples.unflatten(1, (-1, block))
        order = torch.randperm(len(observations), generator=self.generator, device=self.collector.device)
        for blocks in order.tensor_split(min(count, len(order))):
            yield Minibatch(
                observations.index_select(0, blocks).flatten(0, 1), samples.index_select(1, blocks).flatten(1)
            )

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        self.optimiser.set_learning_rate(self.config.learning_rate * (1 - step / self.budget))
        rollout, log_probabilities = self._gather(self.collector.length(step))
        return self.collector.finish(step, rollout, self._learn(rollout, log_probabilities), self.optimiser.weights)

    def export(self) -> tuple[Model, Arrays]:
        return self.policy.export(), self.collector.bequeath(self.optimiser.weights)

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        return self.collector.state(self.tensors, weight_shapes(self.model))

    def restore(self, arrays: Arrays) -> None:
        self.collector.restore(arrays, self.tensors)

    @torch.no_grad()
    def _gather(self, steps: int) -> tuple[Rollout, Tensor]:
        policy, envs = self.policy, self.collector.num_envs
        noise, log_probabilities = policy.noise(steps, envs, self.generator), self.bus.tensor.new_empty(steps * envs)

        def choose(at: slice, observations: Tensor, actions: Tensor, turns: Turns) -> None:
            policy.sample(self.inputs(at, observations), Draws(noise[:, at], actions, log_probabilities[at]), turns)

        return self.collector.collect(steps, choose, self._at_once, policy.for_env), log_probabilities

    def _learn(self, rollout: Rollout, log_probabilities: Tensor) -> dict[str, Tensor]:
        config, reference = self.config, self.reference if self.collector.anchored else None
        samples, noise = self._prepare(rollout, log_probabilities)
        totals, stopped, own_slope = samples.new_zeros(len(MEASURES)), samples.new_zeros(()), self.policy.own.grad
        assert own_slope is not None
        passes = (self.minibatches(rollout, samples) for _ in range(config.epochs))
        for inputs, batch, finish in chain.from_iterable(passes):
            goal = Objective(batch, self.bus.tensor, config.clip, batch.new_empty(len(MEASURES), len(inputs)))
            self.policy.learn(inputs, reference, goal)
            self.teach_baseline(inputs, goal)
            finish()
            measures = goal.measures.sum(1)
            own_slope.copy_(measures[OWN_SLOPE])
            totals.addcmul_(measures, 1 - stopped)
            stopped = torch.maximum(stopped, self.ranks.mean(measures)[MOVED] > 1.5 * config.target_kl)
            self.optimiser.step(skip=stopped)
            if self.collector.envs.device == "cpu" and stopped:  # on a GPU, asking would mean waiting
                break
        _, loss, entropy, kl, moved, _ = totals / totals[0]
        self.collector.controllers.after_update(noise, self.policy.relative_entropy(entropy), kl)
        return {"loss": loss, "update_kl": moved, "stopped_early": stopped}

    @torch.no_grad()
    def _prepare(self, rollout: Rollout, log_probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """The table of samples, and the advantages' noise ratio."""
        kinds, real = self.policy.kinds(rollout.actions), rollout.real
        rewards = (rollout.rewards + self.collector.diversity_bonus(rollout, kinds)[kinds]) / self.collector.unit
        values, advantages = self.estimate(rollout, rewards)
        advantages = advantages * real
        centred = advantages - rollout.mean(advantages)
        if isinstance(legs := self.collector.envs, Legs):
            centred = centred * legs.decides(rollout.observations[:-1])
        samples = (
            rollout.actions,
            log_probabilities,
            values,
            centred / (rollout.mean(centred.square()).sqrt() + 1e-8),
            values + advantages,
            real / real.float().mean().clamp_min(1e-9),
        )
        noise = noise_ratio(advantages, rollout.rewards) * self.collector.unit
        return torch.stack([part.flatten() for part in samples]), noise
