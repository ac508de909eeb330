"""The CUDA kernels that sample actions, collect a rollout, and find the loss's gradient, with a thread for each row.

The sampling, the gradients and the envs' step are the same functions that the CPU runs.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from numba.extending import overload

from tradesim.compiler import RULE_OPTIONS, index, rule, simd
from tradesim.engine import Array, Cursor, Moment, Variant, cuda_env_step, cuda_kernel, team_number
from tradesim.policies import clip
from tradesim_agents.learners.band_rule import BandRule
from tradesim_agents.learners.fused import ppo_epilogues as epilogues
from tradesim_agents.learners.fused.rollout import record_outcome
from tradesim_agents.learners.fused.vectors import OVERLOADS, read, read_column, write_column

# The epilogues call these, which `rule_by_types` defines for the CPU alone.
_OVERLOADS = OVERLOADS | {clip: lambda *_: lambda values, low, high: min(max(values, low), high)}
for _function, _implementation in _OVERLOADS.items():
    overload(_function, RULE_OPTIONS, strict=False, target="cuda")(_implementation)


class Head(NamedTuple):
    """What an actor's kernels are compiled for."""

    is_discrete: bool
    outputs: int  # of its network


class ActorArguments(NamedTuple):
    """An actor as a kernel takes it. The weights and the scalar are the actor's own memory, so they stay current."""

    sizes: Array  # (layers + 1,) int64: the widths of the network's input and of each layer
    weights: Array  # as in `Mlp`
    scalar: Array  # (1,): the hold bias, or the log standard deviation
    band_rule: BandRule
    target_range: tuple[float, float]  # the targets that continuous actions of −1 and 1 stand for
    activations: Array  # (2, widest layer, rows): scratch space, which neighbouring threads use side by side


class Choices(NamedTuple):
    """The noise from which some rows' actions are sampled, and the arrays that the choices are written to."""

    noise: Array  # (rows, outputs)
    actions: Array  # (rows,), as a rollout stores them
    log_probs: Array  # (rows,)
    env_actions: Array  # (rows,) float64, as the envs take them


class LossBuffers(NamedTuple):
    """A minibatch and its networks' outputs. The kernel replaces the actor's and the critic's with their gradients."""

    inputs: Array  # (rows, size)
    samples: tuple[Array, ...]  # each (rows,): the fields of `Batch` from `actions` to `weights`
    actor_outputs: Array  # (outputs, rows)
    reference_outputs: Array  # (outputs, rows)
    critic_outputs: Array  # (1, rows)
    terms: Array  # (Term, rows), written


class LossSettings(NamedTuple):
    """The rest of what the loss depends on. Whatever changes during a run is read from an array of one value."""

    band_rule: BandRule
    scalar: Array
    reference_scalar: Array
    entropy_coef: Array
    kl_coef: Array
    has_reference: bool
    has_critic: bool
    clip: float
    value_clip: float
    value_coef: float


@rule
def _run_mlp(actor: ActorArguments, inputs: Array, row: int) -> int:
    """Take one row of inputs through the actor's network. Return which half of its `activations` has the outputs."""
    activations = actor.activations
    for cell in range(inputs.shape[1]):
        activations[0, cell, row] = inputs[row, cell]

    layers = len(actor.sizes) - 1
    first_weight = 0
    for layer in range(layers):
        fan_in = actor.sizes[layer]
        fan_out = actor.sizes[layer + 1]
        first_bias = first_weight + fan_in * fan_out
        source = layer & 1
        for unit in range(fan_out):
            weights = actor.weights[index(first_weight + unit * fan_in) :]
            total = actor.weights[index(first_bias + unit)]
            for cell in range(fan_in):
                total += weights[cell] * activations[source, cell, row]
            is_cut_by_relu = layer < layers - 1 and total < 0
            activations[source ^ 1, unit, row] = 0.0 if is_cut_by_relu else total
        first_weight = first_bias + fan_out
    return layers & 1


@rule
def _target_of(action: float, target_range: tuple[float, float]) -> float:
    """Return the target position for a continuous action, as `GaussianActor.to_env_actions` does."""
    low, high = target_range
    bounded = 0.0 if math.isnan(action) else clip(action, -1.0, 1.0)
    return low + (bounded + 1) * ((high - low) / 2)


@cache
def chooser(head: Head) -> Callable[..., None]:
    """Return the function that samples one row's action from an actor with this head."""
    is_discrete, width = head
    sample = epilogues.sample_categorical if is_discrete else epilogues.sample_normal

    @rule
    def choose(actor: ActorArguments, inputs: Array, row: int, choices: Choices) -> None:
        half = _run_mlp(actor, inputs, row)
        outputs = read(simd.zeros(width), actor.activations[half, :, row])
        sampling = epilogues.SamplingArguments(
            inputs, actor.band_rule, actor.scalar[0], choices.noise, choices.actions, choices.log_probs
        )
        sample(outputs, row, sampling)
        action = choices.actions[row]
        choices.env_actions[row] = action if is_discrete else _target_of(action, actor.target_range)

    return choose


@cache
def sample_kernel(head: Head) -> Any:
    """Return the kernel that samples an action for each row of inputs."""
    choose = chooser(head)

    def sample_cuda(actor: ActorArguments, inputs: Array, choices: Choices) -> None:
        row = team_number()
        if row < len(inputs):
            choose(actor, inputs, row, choices)

    return cuda_kernel(sample_cuda, head)


@cache
def rollout_kernel(head: Head, variant: Variant) -> Any:
    """Return the kernel in which each thread takes one env through a whole rollout, of `length[0]` steps."""
    choose = chooser(head)
    step_env = cuda_env_step(variant)

    def rollout_cuda(
        length: Array, actor: ActorArguments, noise: Array, log_probs: Array, step_arguments: Any, rollout: Any
    ) -> None:
        market, spans, autoreset, env_actions, state, out = step_arguments
        env = team_number()
        if env >= len(env_actions):
            return
        for step in range(length[0]):
            choices = Choices(noise[step], rollout.actions[step], log_probs[step], env_actions)
            choose(actor, rollout.observations[step], env, choices)
            rollout.rows[step, env] = state.cursor[env, Cursor.ROW]
            step_env(env, market, spans, autoreset, env_actions, state, out)
            record_outcome(step, env, out, rollout)
            for cell in range(out.observations.shape[2]):
                rollout.observations[step + 1, env, cell] = out.observations[Moment.CURRENT, env, cell]

    rollout_cuda.__name__ += "".join(f"_{option}" for option in head)  # so that each head's kernel is cached apart
    return cuda_kernel(rollout_cuda, variant)


@cache
def gradient_kernel(head: Head) -> Any:
    """Return the kernel that finds the gradient of PPO's whole loss with respect to each row's network outputs."""
    is_discrete, width = head
    policy_gradient = epilogues.categorical_gradient if is_discrete else epilogues.normal_gradient

    def gradient_cuda(buffers: LossBuffers, settings: LossSettings) -> None:
        row = team_number()
        if row >= len(buffers.inputs):
            return
        actions, log_probs, values, advantages, returns, weights = buffers.samples
        policy_loss = epilogues.PolicyLossArguments(
            inputs=buffers.inputs,
            band_rule=settings.band_rule,
            scalar=settings.scalar[0],
            has_reference=settings.has_reference,
            reference_outputs=buffers.reference_outputs,
            reference_scalar=settings.reference_scalar[0],
            actions=actions,
            log_probs=log_probs,
            advantages=advantages,
            weights=weights,
            clip=settings.clip,
            entropy_coef=settings.entropy_coef[0],
            kl_coef=settings.kl_coef[0],
            terms=buffers.terms,
        )
        outputs = read_column(simd.zeros(width), buffers.actor_outputs, row)
        write_column(policy_gradient(outputs, row, policy_loss), buffers.actor_outputs, row)

        if settings.has_critic:
            value_loss = epilogues.ValueLossArguments(
                values, returns, weights, settings.value_clip, settings.value_coef, buffers.terms
            )
            value = read_column(simd.zeros(1), buffers.critic_outputs, row)
            write_column(epilogues.value_gradient(value, row, value_loss), buffers.critic_outputs, row)

    return cuda_kernel(gradient_cuda, head)
