"""What the CPU's and the GPU's compiled PPO share, which is chiefly their check against the torch version."""

from typing import Any

import torch
from torch import Tensor, nn

from tradesim_agents.learners.actors import Actor, CategoricalActor
from tradesim_agents.learners.fused import probe
from tradesim_agents.learners.learner import LearnerContext
from tradesim_agents.learners.ppo import Batch, Ppo


class CheckedPpo(Ppo):
    """The base of a PPO learner that replaces some methods with compiled kernels, and can compare the two."""

    def __init__(self, context: LearnerContext) -> None:
        super().__init__(context)
        self._scalar = _scalar_parameter(self.actor)
        self._reference_scalar = _scalar_parameter(self.reference or self.actor)
        self._is_discrete = isinstance(self.actor, CategoricalActor)

    def networks(self) -> list[Any]:
        """Return the actor, and the critic and the reference policy if there are any."""
        return [network for network in (self.actor, self.critic, self.reference) if network is not None]

    def compare(self, generator: torch.Generator) -> probe.Comparisons:
        """Return the results of the compiled kernels and of torch `Ppo` on one random batch, to check they agree."""
        fresh_batch, noise = self.random_batch(generator)
        inputs = fresh_batch.inputs
        batch = as_of_another_policy(fresh_batch, generator)
        torch_backward = super().backward
        comparisons: probe.Comparisons = {
            "the sampled actions": (self.sample(inputs, noise), (fresh_batch.actions, fresh_batch.log_probs)),
            "the loss or its gradient": (
                probe.with_gradient(self.optimiser, lambda: self.backward(batch)),
                probe.with_gradient(self.optimiser, lambda: torch_backward(batch)),
            ),
        }
        if self.critic:
            comparisons["the critic's values"] = ([self.predict_values(inputs)], [super().predict_values(inputs)])
        return comparisons

    def random_batch(self, generator: torch.Generator) -> tuple[Batch, Tensor]:
        """Return a random batch whose actions were sampled from the actor in torch, and the noise that chose them."""
        inputs = probe.random_inputs(self.collector.observation_size, self.actor.band_rule, generator)
        [noise] = self.actor.draw_noise(1, len(inputs), generator)
        required_fields = [name for name in Batch._fields if name not in Batch._field_defaults]
        fields: dict[str, Any] = {name: probe.heavy_tailed(generator) for name in required_fields}
        fields["inputs"] = inputs
        with torch.no_grad():
            fields["actions"], fields["log_probs"] = super().sample(inputs, noise)
        fields["weights"] = 2 * torch.rand(len(inputs), generator=generator, device=generator.device)
        return Batch(**fields), noise


def as_of_another_policy(batch: Batch, generator: torch.Generator) -> Batch:
    """Return the batch with other log probabilities, so that its probability ratios range from 0.08 to 12."""
    return batch._replace(log_probs=batch.log_probs + probe.heavy_tailed(generator).clamp(-2.5, 2.5))


def _scalar_parameter(actor: Actor) -> nn.Parameter:
    """Return the actor's one parameter outside its MLP: the logit bias for keeping the position, or the log std."""
    return actor.get_parameter("hold_bias" if isinstance(actor, CategoricalActor) else "log_deviation")
