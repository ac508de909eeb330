"""Proximal policy optimisation (Schulman et al., 2017), with a separate actor and critic.

Each update collects a rollout, estimates its advantages, and takes a few gradient steps on `ppo_loss` + `value_loss`.

This file is the reference implementation. The compiled kernels in `fused/` compute the same actions, advantages and
gradients faster. Each run first compares the two, and uses this file alone if they differ, so an edit to the loss takes
effect. That check does not cover `collect`. TRADESIM_ACCELERATOR=off switches `fused/` off.
See "Changing a learner" in docs/development/extending.md.
"""

import copy
import math
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tradesim.policies import Model
from tradesim_agents.control.controllers import noise_ratio, steps_per_env
from tradesim_agents.control.settings import DEFAULT_ROLLOUT_STEPS
from tradesim_agents.learners.actors import Actor, CategoricalActor, GaussianActor, PortfolioActor
from tradesim_agents.learners.hyperparameters import PolicyGradientSettings
from tradesim_agents.learners.learner import Arrays, LearnerContext
from tradesim_agents.learners.legs import Legs
from tradesim_agents.learners.networks import Mlp, weight_shapes
from tradesim_agents.learners.optimiser import Optimiser, flatten
from tradesim_agents.learners.rollouts import Collector, Rollout

BAND_RULE_WEIGHT = 3.5  # what the forecast's band rule charges for moving by the largest position, in logits
ACTOR_OUTPUT_GAIN = 0.01
CRITIC_OUTPUT_GAIN = 0.1
EARLY_STOP_FACTOR = 1.5  # an update stops once the policy has moved this many times `target_kl`
MIN_MINIBATCH = 512  # samples; a short rollout is not cut into extra minibatches that are smaller
SHUFFLE_BLOCK = 32  # neighbouring envs whose samples of one step are shuffled together
MIN_BLOCKS = 8  # in a minibatch; with fewer, single samples are shuffled
CRITIC_CHUNK_ROWS = {"cpu": 2**14, "cuda": 2**20}  # in one forward pass, to bound a wide network's activations


class Batch(NamedTuple):
    """A minibatch of samples from a rollout.

    Values and returns are normalised: rewards are divided by their root mean square in the first rollout that had any.
    """

    inputs: Tensor  # (samples, size): what the actor and the critic see
    actions: Tensor  # (samples,), as are the next five
    log_probs: Tensor  # of the actions, when they were taken
    values: Tensor  # the critic's, when the actions were taken
    advantages: Tensor  # standardised over the rollout
    returns: Tensor  # the critic's targets
    weights: Tensor  # 0 where an env only restarted; they average 1 over the rollout
    encoder_loss: Tensor | float = 0.0  # the auxiliary loss of the encoder that made `inputs`, if there is one

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of per-sample values, leaving out the steps in which an env only reset after an episode."""
        return (self.weights * values).mean()


class LossTerms(NamedTuple):
    """A minibatch's loss, entropy and KL divergences, which are logged and used to tune hyperparameters."""

    loss: Tensor
    entropy: Tensor
    reference_kl: Tensor  # from the policy that the run started with; 0 without a KL penalty
    update_kl: Tensor  # from the policy that collected the rollout
    weight: Tensor  # the samples' mean weight


def gae(rewards: Tensor, values: Tensor, terminated: Tensor, ended: Tensor, gamma: float, lam: float) -> Tensor:
    """Return the generalised advantage estimates (Schulman et al., 2016) for (steps, envs) rewards.

    `values` has one more step than the rest. An episode that `ended` without being `terminated` only ran out of bars,
    so its last step still bootstraps.
    """
    td_errors = rewards + gamma * values[1:] * ~terminated - values[:-1]
    return discounted_sums(td_errors, gamma * lam * ~ended)


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Return sums[t] = terms[t] + discounts[t] × sums[t + 1] for (steps, envs) tensors, written over `terms`."""
    sums_by_step = terms.unbind()
    discounts_by_step = discounts.unbind()
    for step in reversed(range(len(terms) - 1)):
        sums_by_step[step].addcmul_(discounts_by_step[step], sums_by_step[step + 1])
    return terms


def ppo_loss(
    actor: Actor, reference: Actor | None, batch: Batch, clip: float, entropy_coef: Tensor, kl_coef: Tensor
) -> LossTerms:
    """Return the clipped surrogate loss (Schulman et al., 2017), less an entropy bonus, plus a KL penalty.

    The penalty holds the actor near the `reference` policy, if there is one.
    """
    policy = actor(batch.inputs)
    log_ratio = policy.log_prob(batch.actions) - batch.log_probs
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - clip, 1 + clip)
    surrogate = batch.mean(torch.minimum(ratio * batch.advantages, clipped_ratio * batch.advantages))

    entropy = batch.mean(policy.entropy())
    reference_kl = torch.zeros_like(entropy)
    if reference is not None:
        reference_kl = batch.mean(policy.kl(reference(batch.inputs.detach())))

    loss = -surrogate - entropy_coef * entropy + kl_coef * reference_kl

    with torch.no_grad():
        update_kl = batch.mean(ratio - 1 - log_ratio)  # an unbiased estimate that is never negative
    return LossTerms(loss, entropy, reference_kl, update_kl, batch.weights.mean())


def value_loss(critic: Mlp, batch: Batch, clip: float) -> Tensor:
    """Return PPO's clipped value loss, which is half the critic's squared error.

    Moving a value more than `clip` from its estimate at collection time does not reduce the loss any further.
    """
    values = critic(batch.inputs).squeeze(-1)
    clipped_values = values.clamp(batch.values - clip, batch.values + clip)
    squared_errors = torch.maximum((values - batch.returns).square(), (clipped_values - batch.returns).square())
    return 0.5 * batch.mean(squared_errors)


class Ppo:
    """The PPO learner, for discrete or continuous actions, and for single symbols or a portfolio."""

    has_critic: ClassVar[bool] = True
    optimiser_class: ClassVar[type[Optimiser]] = Optimiser

    def __init__(self, context: LearnerContext) -> None:
        settings = context.settings
        self.settings = settings
        self.config: PolicyGradientSettings = getattr(settings, settings.algo)
        self.bus = context.bus
        self.ranks = context.ranks
        weights_generator, self.generator = context.generators()
        self.collector = Collector(context, self.generator, has_entropy=True)

        encoders = self.make_encoders()
        encoded_size = sum(encoder.width for encoder in encoders)
        sizes = (encoded_size + self.collector.observation_size, *settings.hidden)
        self.actor = self._make_actor(sizes, encoded_size, weights_generator)
        self.critic = Mlp((*sizes, 1), CRITIC_OUTPUT_GAIN, weights_generator) if self.has_critic else None
        networks = [network for network in (self.actor, self.critic, *encoders) if network is not None]
        self.model = nn.ModuleList(networks).to(self.collector.device)

        self.optimiser = self.optimiser_class(self.model, self.config.max_grad_norm, self.ranks)
        self.untrained_weights = self.optimiser.weights.clone()
        self.collector.load_parent(self.optimiser.weights)
        initial_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.reference = initial_actor if self.collector.has_reference else None
        self.checkpointed = self.optimiser.tensors() | {"reference": flatten(initial_actor.parameters())}

    def update(self, step: int) -> tuple[int, dict[str, Tensor]]:
        """Collect one rollout and learn from it. Return the env steps taken, and statistics for the log.

        `step` is the number of env steps trained so far, with which the learning rate decays linearly.
        """
        restarted = self.restart_if_reversed()
        self.optimiser.set_learning_rate(self.config.learning_rate * (1 - step / self.settings.steps))
        with torch.no_grad():
            rollout, log_probs = self.collect(self.collector.next_length(step))
            samples, noise = self.prepare_samples(rollout, log_probs)
            self.track_rewards(rollout)
        terms, stopped_early = self.optimise(rollout, samples)

        entropy = self.actor.relative_entropy(terms.entropy)
        self.collector.controllers.after_update(noise, entropy, terms.reference_kl)
        statistics = {"loss": terms.loss, "update_kl": terms.update_kl, "stopped_early": stopped_early}
        if restarted:
            statistics["restarted"] = torch.ones_like(stopped_early)
        return self.collector.finish_update(step, rollout, statistics, self.optimiser.weights)

    # Recovering from a reversal

    def track_rewards(self, rollout: Rollout) -> None:
        """Tell the controllers what this rollout earned, if the learner may restart."""
        if self.config.restart and not self.collector.problem.forecast:
            self.collector.controllers.track_rewards(rollout.rewards, self.independent_envs)

    @property
    def independent_envs(self) -> int:
        """The number of envs whose rewards are independent. A portfolio's symbols count as one."""
        assert self.settings.num_envs is not None
        return self.settings.num_envs

    def restart_if_reversed(self) -> bool:
        """Go back to untrained weights if the policy's gains have turned to losses, and return whether it did.

        A trained policy tries other actions only near the edges of its no-trade band. After a reversal, each trade
        there loses, so the gradient widens the band until the policy never trades. The gradients of the entropy and
        diversity bonuses vanish with the other actions' probabilities, so they cannot be relied on to bring it back.
        Resetting the network does (Nikishin et al., 2022).
        """
        controllers = self.collector.controllers
        if not controllers.has_reversed:
            return False
        controllers.restart()
        self.optimiser.restart(self.untrained_weights)
        return True

    # Collecting

    def collect(self, steps: int) -> tuple[Rollout, Tensor]:
        """Run the actor in every env for `steps` steps. Return the rollout, and its actions' log probabilities."""
        noise = self.actor.draw_noise(steps, self.collector.num_envs, self.generator)
        log_probs = []

        def act(step: int, observations: Tensor) -> Tensor:
            actions, step_log_probs = self.sample(self.network_inputs(step, observations), noise[step])
            log_probs.append(step_log_probs)
            return actions

        rollout = self.collector.collect(steps, act, self.actor.to_env_actions)
        return rollout, torch.stack(log_probs)

    def network_inputs(self, step: int, observations: Tensor) -> Tensor:
        """Return what the actor sees at one step of a rollout. Without an encoder, that is the observations."""
        return observations

    def sample(self, inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return an action for each row of inputs, sampled from the actor with this noise, and its log probability."""
        policy = self.actor(inputs)
        actions = policy.sample(noise)
        return actions, policy.log_prob(actions)

    # Estimating advantages

    def prepare_samples(self, rollout: Rollout, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rollout's training samples, and its advantages' noise level, which tunes the rollout length.

        The samples are a (6, steps, envs) tensor of actions, log probabilities, values, standardised advantages,
        returns and loss weights. A weight is 0 at a step in which an env only reset.
        """
        reward_unit = self.collector.reward_unit
        bins = self.actor.action_bins(rollout.actions)
        bonuses = self.collector.diversity_bonus(rollout, bins)
        rewards = (rollout.rewards + bonuses[bins]) / reward_unit

        valid = rollout.valid
        values, advantages = self.estimate_advantages(rollout, rewards)
        advantages = advantages * valid
        returns = values + advantages

        centred = advantages - rollout.mean(advantages)
        if isinstance(self.collector.envs, Legs):  # between a portfolio's rebalances, an action changes nothing
            centred = centred * self.collector.envs.decides(rollout.observations[:-1])
        standardised = centred / (rollout.mean(centred.square()).sqrt() + 1e-8)
        weights = valid / valid.float().mean().clamp_min(1e-9)

        samples = torch.stack([rollout.actions, log_probs, values, standardised, returns, weights])
        return samples, noise_ratio(advantages, rollout.rewards) * reward_unit

    def estimate_advantages(self, rollout: Rollout, rewards: Tensor) -> tuple[Tensor, Tensor]:
        """Return the critic's values, and the advantages over them by GAE, both of shape (steps, envs)."""
        config = self.settings.ppo
        assert config.gamma is not None
        values = self.predict_values(rollout.observations.flatten(0, 1)).view(rollout.ended.shape)
        advantages = gae(rewards, values, rollout.terminated, rollout.ended[1:], config.gamma, config.gae_lambda)
        return values[:-1], advantages

    def predict_values(self, inputs: Tensor) -> Tensor:
        """Return the critic's value for each row of inputs."""
        assert self.critic is not None
        chunks = inputs.split(CRITIC_CHUNK_ROWS[inputs.device.type])
        return torch.cat([self.critic(chunk).squeeze(-1) for chunk in chunks])

    # Learning

    def optimise(self, rollout: Rollout, samples: Tensor) -> tuple[LossTerms, Tensor]:
        """Take a gradient step on each minibatch of each epoch, stopping early if the KL divergence gets too large.

        Return the loss terms averaged over the minibatches, and 1.0 if the update stopped early or else 0.0.
        """
        max_kl = EARLY_STOP_FACTOR * self.config.target_kl
        totals = samples.new_zeros(len(LossTerms._fields))
        stopped = samples.new_zeros(())
        on_gpu = self.collector.envs.device != "cpu"

        batches = (batch for _ in range(self.config.epochs) for batch in self.minibatches(rollout, samples))
        for batch in batches:
            terms = self.backward(batch)
            totals.addcmul_(torch.stack(terms), stopped.logical_not())
            stopped = torch.maximum(stopped, self.ranks.mean(terms.update_kl) > max_kl)
            if on_gpu:  # reading `stopped` would make the host wait, so the loop runs on and the steps are cancelled
                self.optimiser.step(skip=stopped)
            elif stopped:
                self.optimiser.gradient.zero_()
                break
            else:
                self.optimiser.step()
        total_weight = LossTerms(*totals.unbind()).weight
        return LossTerms(*(totals / total_weight).unbind()), stopped

    def backward(self, batch: Batch) -> LossTerms:
        """Add the gradient of the minibatch's whole loss to the parameters' `grad`, and return the loss's terms."""
        entropy_coef = self.bus.slot("entropy_coef")
        kl_coef = self.bus.slot("kl_coef")
        terms = ppo_loss(self.actor, self.reference, batch, self.config.clip, entropy_coef, kl_coef)
        loss = terms.loss
        if self.critic is not None:
            loss = loss + self.settings.ppo.value_coef * value_loss(self.critic, batch, self.settings.ppo.value_clip)
        (loss + batch.encoder_loss).backward()
        return LossTerms(*(term.detach() for term in terms._replace(loss=loss)))

    def minibatches(self, rollout: Rollout, samples: Tensor) -> Iterator[Batch]:
        """Yield every sample of the rollout once, shuffled into minibatches."""
        block, order, count = self.shuffle(rollout)
        input_blocks = rollout.observations[:-1].view(-1, block, rollout.observations.shape[-1])
        sample_blocks = samples.view(len(samples), -1, block)

        blocks_by_batch = order.tensor_split(count)
        batch_sizes = [blocks.numel() * block for blocks in blocks_by_batch]
        # The small fields are shuffled all at once. The inputs are large, so each minibatch fetches its own.
        shuffled = sample_blocks.index_select(1, order).flatten(1)
        fields_by_batch = zip(*(field.split_with_sizes(batch_sizes) for field in shuffled.unbind()), strict=True)
        for blocks, fields in zip(blocks_by_batch, fields_by_batch, strict=True):
            inputs = input_blocks.index_select(0, blocks).flatten(0, 1)
            yield Batch(inputs, *fields)

    def shuffle(self, rollout: Rollout) -> tuple[int, Tensor, int]:
        """Return how many samples are shuffled as a block, the blocks in a random order, and the minibatch count."""
        steps, envs = rollout.actions.shape
        count = self.minibatch_count(steps)
        # Envs are independent, so a block of them at one step mixes as well as single samples, and is faster to fetch.
        has_enough_blocks = steps * envs >= MIN_BLOCKS * SHUFFLE_BLOCK * count
        block = math.gcd(envs, SHUFFLE_BLOCK) if has_enough_blocks else 1
        order = torch.randperm(steps * envs // block, generator=self.generator, device=self.collector.device)
        return block, order, min(count, len(order))

    def minibatch_count(self, steps: int) -> int:
        """Return how many minibatches a rollout of `steps` steps in each env is cut into.

        The `minibatches` setting gives the count at the default or fixed rollout length. At other lengths the count
        scales with the length, which keeps the minibatch size constant. But a shorter rollout keeps up to `minibatches`
        of them, as long as each still has 512 samples.
        """
        envs = self.collector.num_envs
        default_steps = steps_per_env(self.settings.rollout.fixed_steps or DEFAULT_ROLLOUT_STEPS, envs)
        default_steps = min(default_steps, self.collector.max_steps)
        at_same_size = round(self.config.minibatches * steps / default_steps)
        at_least_size = min(self.config.minibatches, steps * envs // MIN_MINIBATCH)
        return max(at_same_size, at_least_size, 1)

    # Building and saving

    def make_encoders(self) -> list[Any]:
        """Return the encoder networks that feed the actor and critic. Plain PPO has none; subclasses may."""
        return []

    def _make_actor(self, sizes: tuple[int, ...], encoded_size: int, generator: torch.Generator) -> Actor:
        """Return a new policy network for the envs' action space: categorical, Gaussian, or Gaussian portfolio weights.

        `sizes` are its input and hidden widths. With a return forecast, it starts as a rule that trades that forecast.
        """
        band_rule = self.collector.band_rule(BAND_RULE_WEIGHT, encoded_size)
        # With a forecast, the network starts at zero so that the first policy is exactly the band rule.
        output_gain = 0.0 if band_rule.weight else ACTOR_OUTPUT_GAIN
        if self.settings.action_type == "discrete":
            net = Mlp((*sizes, len(self.settings.positions)), output_gain, generator)
            return CategoricalActor(net, band_rule, self.config.hold_bias)

        net = Mlp((*sizes, 1), output_gain, generator)
        if isinstance(self.collector.envs, Legs):
            return PortfolioActor(net, band_rule, self.settings, self.collector.envs.band)
        return GaussianActor(net, band_rule, self.settings)

    def export(self) -> tuple[Model, Arrays]:
        """Return the actor as a model that trades, and the arrays needed to warm-start a later run from it."""
        return self.actor.export(), self.collector.parent_state(self.optimiser.weights)

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays that a checkpoint must hold, and a description of their layout."""
        return self.collector.state(self.checkpointed, weight_shapes(self.model))

    def restore(self, arrays: Arrays) -> None:
        """Load a checkpoint's weights and its optimiser, env and RNG states, to resume where training stopped."""
        self.collector.restore(arrays, self.checkpointed)
