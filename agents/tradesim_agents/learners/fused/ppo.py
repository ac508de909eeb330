"""PPO and GRPO with their networks' passes and their losses' gradients run by compiled CPU kernels."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tradesim_agents.learners.fused import ppo_epilogues as epilogues
from tradesim_agents.learners.fused import probe
from tradesim_agents.learners.fused.advantages import AdvantageArguments, fill_samples, noise_ratio
from tradesim_agents.learners.fused.band import for_kernels
from tradesim_agents.learners.fused.checked_ppo import CheckedPpo, as_of_another_policy
from tradesim_agents.learners.fused.mlp import NO_OUTPUTS, FusedMlp
from tradesim_agents.learners.fused.optimiser import FusedOptimiser
from tradesim_agents.learners.fused.rollout import collect_in_one_call
from tradesim_agents.learners.grpo import Grpo
from tradesim_agents.learners.learner import LearnerContext
from tradesim_agents.learners.ppo import EARLY_STOP_FACTOR, Batch, LossTerms
from tradesim_agents.learners.rollouts import Rollout

PROBE_STEPS = 16  # in each env of the made-up rollout, on which the two loops over minibatches are compared
PROBE_ENDED_SHARE = 0.2  # of its steps, at which an episode ends
PROBE_LOOP_LEARNING_RATE = 1e-4  # so low that the loop does not stop early on a fresh batch


class FusedPpo(CheckedPpo):
    """PPO that computes the same actions and gradients as the torch version, but with compiled CPU kernels.

    It is faster for small networks.
    """

    optimiser_class = FusedOptimiser

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        self._actor_net = FusedMlp(self.actor.net)
        self._critic_net = FusedMlp(self.critic) if self.critic else None
        self._reference_net = FusedMlp(self.reference.net) if self.reference else None
        self._estimates_advantages = self.has_critic and not self.settings.portfolio  # by GAE alone, in a kernel
        # NumPy's views of these scalars follow every change to them, and are quicker to read than the tensors.
        assert self._scalar.grad is not None
        self._scalar_gradient_view = self._scalar.grad.numpy()
        self._scalar_view: Any = self._scalar.detach().numpy()
        self._reference_scalar_view: Any = self._reference_scalar.detach().numpy()
        self._entropy_coef_view: Any = self.bus.slot("entropy_coef").numpy()
        self._kl_coef_view: Any = self.bus.slot("kl_coef").numpy()

    def collect(self, steps: int) -> tuple[Rollout, Tensor]:
        """Run the actor in every env for `steps` steps. Return the rollout, and its actions' log probabilities."""
        if not self._is_discrete:  # only discrete actions go to the envs' step just as they were sampled
            return super().collect(steps)
        envs = self.collector.num_envs
        noise = self.actor.draw_noise(steps, envs, self.generator).flatten(0, 1).numpy()
        log_probs = np.empty(steps * envs, np.float32)

        def make_arguments(observations: np.ndarray, actions: np.ndarray) -> epilogues.SamplingArguments:
            return self._sampling_arguments(observations, noise, actions, log_probs)

        sample = epilogues.sample_categorical
        rollout = collect_in_one_call(self.collector, steps, self._actor_net, sample, make_arguments)
        return rollout, torch.from_numpy(log_probs).view(steps, envs)

    def sample(self, inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return an action for each row of inputs, sampled from the actor with this noise, and its log probability."""
        actions, log_probs = np.empty((2, len(inputs)), np.float32)
        arguments = self._sampling_arguments(inputs.numpy(), noise.numpy(), actions, log_probs)
        epilogue = epilogues.sample_categorical if self._is_discrete else epilogues.sample_normal
        self._actor_net.forward(arguments.inputs, epilogue, arguments)
        return torch.from_numpy(actions), torch.from_numpy(log_probs)

    def _sampling_arguments(
        self, inputs: np.ndarray, noise: np.ndarray, actions: np.ndarray, log_probs: np.ndarray
    ) -> epilogues.SamplingArguments:
        """Return the arguments for the compiled per-row action sampler, which writes to `actions` and `log_probs`."""
        band_rule = for_kernels(self.actor.band_rule)
        return epilogues.SamplingArguments(inputs, band_rule, self._scalar_view[()], noise, actions, log_probs)

    def predict_values(self, inputs: Tensor) -> Tensor:
        """Return the critic's value for each row of inputs."""
        assert self._critic_net is not None
        [values] = self._critic_net.forward(inputs.numpy())
        return torch.from_numpy(values)

    def prepare_samples(self, rollout: Rollout, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rollout's training samples and its advantages' noise level, as `Ppo.prepare_samples` does."""
        if not self._estimates_advantages:
            return super().prepare_samples(rollout, log_probs)
        config = self.settings.ppo
        assert config.gamma is not None
        reward_unit = self.collector.reward_unit.item()
        bins = self.actor.action_bins(rollout.actions)
        bonuses = self.collector.diversity_bonus(rollout, bins)
        values = self.predict_values(rollout.observations.flatten(0, 1)).numpy().reshape(rollout.ended.shape)
        given = AdvantageArguments(
            rewards=rollout.rewards.numpy(),
            action_bins=bins.numpy(),
            terminated=rollout.terminated.numpy(),
            ended=rollout.ended.numpy(),
            values=values,
            bonuses=bonuses.numpy(),
            reward_unit=reward_unit,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
        )

        samples = np.empty((6, *bins.shape), np.float32)
        actions, old_log_probs, old_values, standardised, returns, weights = samples
        actions[:] = rollout.actions.numpy()
        old_log_probs[:] = log_probs.numpy()
        old_values[:] = values[:-1]
        advantages = returns  # They share a row, until the values are added.
        fill_samples(given, advantages, standardised, weights)
        noise = noise_ratio(advantages, given.rewards) * reward_unit
        returns += old_values
        return torch.from_numpy(samples), torch.from_numpy(np.array(noise, np.float32))

    def optimise(self, rollout: Rollout, samples: Tensor) -> tuple[LossTerms, Tensor]:
        """Take the gradient steps that `Ppo.optimise` takes, without calling torch between them.

        A pass through a network empties the CPU's caches, and after that a call to torch takes tens of microseconds.
        """
        max_kl = EARLY_STOP_FACTOR * self.config.target_kl
        totals = np.zeros(len(LossTerms._fields), np.float32)
        stopped = False
        batches = (batch for _ in range(self.config.epochs) for batch in self._array_batches(rollout, samples))
        for batch in batches:
            terms = self._add_gradient(batch)
            totals += terms
            update_kl = terms[epilogues.Term.UPDATE_KL]
            if self.ranks.size > 1:
                update_kl = self.ranks.mean(torch.tensor(update_kl)).item()
            if update_kl > max_kl:
                stopped = True
                self.optimiser.gradient.zero_()
                break
            self.optimiser.step()
        means = torch.from_numpy(totals / totals[epilogues.Term.WEIGHT])
        return LossTerms(*means.unbind()), samples.new_full((), stopped)

    def _array_batches(self, rollout: Rollout, samples: Tensor) -> Iterator[Batch]:
        """Yield the minibatches that `minibatches` would, with the fields of each `Batch` as NumPy arrays."""
        block, order, count = self.shuffle(rollout)
        size = rollout.observations.shape[-1]
        input_blocks = rollout.observations.numpy().reshape(-1, block * size)
        sample_blocks = samples.numpy().reshape(len(samples), -1, block)
        blocks = order.numpy()
        shuffled = sample_blocks.take(blocks, axis=1).reshape(len(samples), -1)
        least, longer = divmod(len(blocks), count)  # The first `longer` minibatches have one more block.
        for first, stop in pairwise(number * least + min(number, longer) for number in range(count + 1)):
            inputs: Any = input_blocks.take(blocks[first:stop], axis=0).reshape(-1, size)
            yield Batch(inputs, *shuffled[:, first * block : stop * block])

    def backward(self, batch: Batch) -> LossTerms:
        """Add the gradient of the minibatch's whole loss to the parameters' `grad`, and return the loss's terms."""
        terms = self._add_gradient(Batch._make(field.numpy() if torch.is_tensor(field) else field for field in batch))
        return LossTerms(*torch.from_numpy(terms).unbind())

    def _add_gradient(self, batch: Any) -> np.ndarray:
        """Do as `backward` does, with NumPy arrays for the fields of the `Batch` and for the `LossTerms`."""
        inputs = batch.inputs
        terms = np.empty((len(epilogues.Term), len(inputs)), np.float32)
        policy_loss = epilogues.PolicyLossArguments(
            inputs=inputs,
            band_rule=for_kernels(self.actor.band_rule),
            scalar=self._scalar_view[()],
            has_reference=self._reference_net is not None,
            reference_outputs=self._reference_net.forward(inputs) if self._reference_net else NO_OUTPUTS,
            reference_scalar=self._reference_scalar_view[()],
            actions=batch.actions,
            log_probs=batch.log_probs,
            advantages=batch.advantages,
            weights=batch.weights,
            clip=self.config.clip,
            entropy_coef=self._entropy_coef_view[()],
            kl_coef=self._kl_coef_view[()],
            terms=terms,
        )
        epilogue = epilogues.categorical_gradient if self._is_discrete else epilogues.normal_gradient
        self._actor_net.backward(inputs, epilogue, policy_loss)

        if self._critic_net:
            config = self.settings.ppo
            value_loss = epilogues.ValueLossArguments(
                batch.values, batch.returns, batch.weights, config.value_clip, config.value_coef, terms
            )
            self._critic_net.backward(inputs, epilogues.value_gradient, value_loss)

        sums = terms.sum(axis=1)
        self._scalar_gradient_view[()] += sums[epilogues.Term.SCALAR_GRADIENT]
        return sums[: len(LossTerms._fields)]

    def compare(self, generator: torch.Generator) -> probe.Comparisons:
        """Return the results of the kernels and of torch `Ppo` on random data, including those of their `optimise`.

        Both loops take their gradients from the kernels, so only an edit to a loop can make their results differ.
        """
        comparisons = super().compare(generator)
        fresh_batch, _ = self.random_batch(generator)
        batches = {
            "the loop over minibatches": fresh_batch,
            "the early stopping": as_of_another_policy(fresh_batch, generator),
        }
        for name, batch in batches.items():
            comparisons[name] = (self._try_loop(self.optimise, batch), self._try_loop(super().optimise, batch))
        if self._estimates_advantages:
            comparisons["the advantages"] = self._compare_samples(fresh_batch, generator)
        return comparisons

    def _compare_samples(self, batch: Batch, generator: torch.Generator) -> tuple[list[Tensor], list[Tensor]]:
        """Return the results of both versions of `prepare_samples`, on a rollout with random rewards and endings."""
        rollout = self._as_rollout(batch)
        rollout.rewards.view(-1).copy_(probe.heavy_tailed(generator))
        draws = torch.rand(rollout.ended.shape, generator=generator)
        rollout.ended.copy_(draws < PROBE_ENDED_SHARE)
        rollout.terminated.copy_(draws[1:] < PROBE_ENDED_SHARE / 2)

        def results(prepare: Callable[[Rollout, Tensor], tuple[Tensor, Tensor]]) -> list[Tensor]:
            with probe.restoring(self.optimiser, self.bus.tensor):
                samples, noise = prepare(rollout, batch.log_probs.view_as(rollout.actions))
                return [*samples, noise, self.bus.tensor.clone()]

        return results(self.prepare_samples), results(super().prepare_samples)

    def _as_rollout(self, batch: Batch) -> Rollout:
        """Return a rollout of `PROBE_STEPS` steps with the batch's inputs and actions, and zeros for the rest."""
        envs = len(batch.inputs) // PROBE_STEPS
        one_step = self.collector.buffers.first(1)
        rollout = Rollout(*(each.new_zeros(len(each) - 1 + PROBE_STEPS, envs, *each.shape[2:]) for each in one_step))
        rollout.observations[:-1] = batch.inputs.unflatten(0, (PROBE_STEPS, envs))
        rollout.actions.view(-1).copy_(batch.actions)
        return rollout

    def _try_loop(self, optimise: Callable[[Rollout, Tensor], tuple[LossTerms, Tensor]], batch: Batch) -> list[Tensor]:
        """Run a version of `optimise` on the batch as if it were a rollout. Return its results, and undo its steps."""
        _, *fields = (field.unflatten(0, (PROBE_STEPS, -1)) for field in batch if torch.is_tensor(field))
        rollout = self._as_rollout(batch)
        random_state = self.generator.get_state()
        self.generator.manual_seed(0)  # so that both loops, and every rank, shuffle alike
        with probe.restoring(self.optimiser, self.bus.tensor) as state:
            self.optimiser.set_learning_rate(PROBE_LOOP_LEARNING_RATE)
            terms, stopped = optimise(rollout, torch.stack(fields))
            results = [*terms, stopped, *(tensor.clone() for tensor in state)]
        self.generator.set_state(random_state)
        return results


class FusedGrpo(FusedPpo, Grpo):
    """A faster `Grpo` for small networks on a CPU, which runs on PPO's kernels."""
