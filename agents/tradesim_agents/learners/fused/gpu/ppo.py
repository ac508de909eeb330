"""PPO and GRPO with their rollouts and their losses' gradients run by CUDA kernels.

Each kernel is bound to buffers that never move, so that its arguments are marshalled once and not at every launch.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from tradesim_agents.learners.band_rule import BandRule
from tradesim_agents.learners.fused import probe
from tradesim_agents.learners.fused.checked_ppo import CheckedPpo
from tradesim_agents.learners.fused.gpu import kernels
from tradesim_agents.learners.fused.gpu.kernels import ActorArguments, Choices, Head, LossBuffers, LossSettings
from tradesim_agents.learners.fused.gpu.portfolio import PortfolioRollouts
from tradesim_agents.learners.fused.ppo_epilogues import Term
from tradesim_agents.learners.grpo import Grpo
from tradesim_agents.learners.learner import LearnerContext
from tradesim_agents.learners.ppo import Batch, LossTerms
from tradesim_agents.learners.rollouts import Rollout

Launch = Callable[[], None]
SAMPLE_FIELDS = ("actions", "log_probs", "values", "advantages", "returns", "weights")
KEPT_SIZES = 2  # for which a kernel's buffers are kept. One update's minibatches have at most two sizes


class CudaPpo(CheckedPpo):
    """PPO that computes the same actions and gradients as the torch version, with far fewer launches on a GPU."""

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        self._gpu: Any = self.collector.envs.batch.device
        self._head = Head(self._is_discrete, self.actor.net.sizes[-1])
        self._sampler_for = lru_cache(KEPT_SIZES)(self._bind_sampler)
        self._gradient_for = lru_cache(KEPT_SIZES)(self._bind_gradient)

    def collect(self, steps: int) -> tuple[Rollout, Tensor]:
        """Run the actor in every env for `steps` steps. Return the rollout, and its actions' log probabilities."""
        if self.settings.portfolio:
            if self._portfolio_rollouts is None:
                return super().collect(steps)
            noise = self.actor.draw_noise(steps, self.collector.num_envs, self.generator)
            return self._portfolio_rollouts.collect(noise)

        launch, length, noise, log_probs = self._rollout_launch
        length.fill_(steps)
        noise[:steps] = self.actor.draw_noise(steps, self.collector.num_envs, self.generator)
        launch()
        self.collector.envs.batch.check_without_waiting()

        rollout = self.collector.buffers.first(steps)
        self.collector.adjust_rewards(rollout, self.actor.to_env_actions)
        return rollout, log_probs[:steps]

    def sample(self, inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return an action for each row of inputs, sampled from the actor with this noise, and its log probability."""
        choices = self._choose(inputs, noise)
        return choices.actions.clone(), choices.log_probs.clone()

    def backward(self, batch: Batch) -> LossTerms:
        """Add the gradient of the minibatch's whole loss to the parameters' `grad`, and return the loss's terms."""
        launch, samples, buffers = self._gradient_for(len(batch.inputs), self.actor.band_rule)
        trained = [(self.actor.net(batch.inputs), buffers.actor_outputs.T)]
        if self.critic:
            trained.append((self.critic(batch.inputs), buffers.critic_outputs.T))

        buffers.inputs.copy_(batch.inputs)
        torch.stack([getattr(batch, name) for name in SAMPLE_FIELDS], out=samples)
        for outputs, buffer in trained:
            buffer.copy_(outputs.detach())
        if self.reference:
            buffers.reference_outputs.T.copy_(self.reference.net(batch.inputs))
        launch()
        all_outputs, gradients = zip(*trained, strict=True)
        torch.autograd.backward(all_outputs, gradients)

        *loss_terms, scalar_gradient = buffers.terms.sum(1).unbind()
        assert self._scalar.grad is not None
        self._scalar.grad.add_(scalar_gradient)
        return LossTerms(*loss_terms)

    def compare(self, generator: torch.Generator) -> probe.Comparisons:
        """Return the results of the kernels and of torch `Ppo` on one random batch, with what the envs are given."""
        comparisons = super().compare(generator)
        if not self.settings.portfolio:
            inputs = probe.random_inputs(self.collector.observation_size, self.actor.band_rule, generator)
            [noise] = self.actor.draw_noise(1, len(inputs), generator)
            choices = self._choose(inputs, noise)
            comparisons["the envs' actions"] = ([choices.env_actions], [self.actor.to_env_actions(choices.actions)])
        return comparisons

    def _choose(self, inputs: Tensor, noise: Tensor) -> Choices:
        """Sample an action for each row of inputs, into buffers that the next call overwrites."""
        launch, own_inputs, choices = self._sampler_for(len(inputs), self.actor.band_rule)
        own_inputs.copy_(inputs)
        choices.noise.copy_(noise)
        launch()
        return choices

    # Binding the kernels to their buffers

    @cached_property
    def _rollout_launch(self) -> tuple[Launch, Tensor, Tensor, Tensor]:
        """The launch that collects a rollout, with its buffers for the length, the noise and the log probabilities.

        They have room for the longest rollout, so the same launch collects one of any length.
        """
        collector = self.collector
        batch = collector.envs.batch
        length = self._zeros(1, dtype=torch.int64)
        noise = self._zeros(collector.max_steps, collector.num_envs, self._head.outputs)
        log_probs = self._zeros(collector.max_steps, collector.num_envs)
        actor = self._actor_arguments(collector.num_envs, self.actor.band_rule)
        arguments = (length, actor, noise, log_probs, batch.step_arguments, collector.buffers)
        launch = self._gpu.launcher(kernels.rollout_kernel(self._head, batch.variant), collector.num_envs, *arguments)
        return launch, length, noise, log_probs

    @cached_property
    def _portfolio_rollouts(self) -> PortfolioRollouts | None:
        """The compiled collector of a portfolio's rollouts, or None if this portfolio must be collected in torch."""
        if not PortfolioRollouts.covers(self.collector.problem.simulation):
            return None
        actor = self._actor_arguments(self.collector.num_envs, self.actor.band_rule)
        return PortfolioRollouts(self.collector, self._head, actor)

    def _bind_sampler(self, rows: int, band_rule: BandRule) -> tuple[Launch, Tensor, Choices]:
        """Return a launch that samples actions for this many rows, with the buffers of its inputs and its choices."""
        inputs = self._zeros(rows, self.collector.observation_size)
        choices = Choices(
            noise=self._zeros(rows, self._head.outputs),
            actions=self._zeros(rows),
            log_probs=self._zeros(rows),
            env_actions=self._zeros(rows, dtype=torch.float64),
        )
        actor = self._actor_arguments(rows, band_rule)
        return self._gpu.launcher(kernels.sample_kernel(self._head), rows, actor, inputs, choices), inputs, choices

    def _bind_gradient(self, rows: int, band_rule: BandRule) -> tuple[Launch, Tensor, LossBuffers]:
        """Return a launch that finds the gradients of this many rows, with its buffers, and their `samples` as one."""
        samples = self._zeros(len(SAMPLE_FIELDS), rows)
        buffers = LossBuffers(
            inputs=self._zeros(rows, self.collector.observation_size),
            samples=samples.unbind(),
            actor_outputs=self._zeros(self._head.outputs, rows),
            reference_outputs=self._zeros(self._head.outputs, rows),
            critic_outputs=self._zeros(1, rows),
            terms=self._zeros(len(Term), rows),
        )
        settings = LossSettings(
            band_rule=band_rule,
            scalar=self._scalar[None],
            reference_scalar=self._reference_scalar[None],
            entropy_coef=self.bus.slot("entropy_coef")[None],
            kl_coef=self.bus.slot("kl_coef")[None],
            has_reference=self.reference is not None,
            has_critic=self.critic is not None,
            clip=self.config.clip,
            value_clip=self.settings.ppo.value_clip,
            value_coef=self.settings.ppo.value_coef,
        )
        return self._gpu.launcher(kernels.gradient_kernel(self._head), rows, buffers, settings), samples, buffers

    def _actor_arguments(self, rows: int, band_rule: BandRule) -> ActorArguments:
        """Return the actor as a kernel takes it, with scratch space for this many rows."""
        net = self.actor.net
        positions = self.settings.positions
        return ActorArguments(
            sizes=torch.tensor(net.sizes, device=self.collector.device),
            weights=net.weights,
            scalar=self._scalar[None],
            band_rule=band_rule,
            target_range=(float(min(positions)), float(max(positions))),
            activations=self._zeros(2, max(net.sizes), rows),
        )

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.collector.device)


class CudaGrpo(CudaPpo, Grpo):
    """A `Grpo` with far fewer launches on a GPU, which runs on PPO's kernels."""
