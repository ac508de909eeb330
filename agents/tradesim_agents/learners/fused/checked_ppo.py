"""What the CPU's and the GPU's compiled PPO share, which is chiefly their check against the torch version."""

from typing import Any

import torch
from torch import nn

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
        inputs = probe.random_inputs(self.collector.observation_size, self.actor.band_rule, generator)
        [noise] = self.actor.draw_noise(1, len(inputs), generator)
        with torch.no_grad():
            actions, log_probs = Ppo.sample(self, inputs, noise)

        required_fields = [name for name in Batch._fields if name not in Batch._field_defaults]
        fields: dict[str, Any] = {name: probe.heavy_tailed(generator) for name in required_fields}
        fields["inputs"] = inputs
        fields["actions"] = actions
        fields["log_probs"] = log_probs + probe.heavy_tailed(generator).clamp(-2.5, 2.5)  # ratios from 0.08 to 12
        fields["weights"] = 2 * torch.rand(len(inputs), generator=generator, device=generator.device)
        batch = Batch(**fields)
        comparisons: probe.Comparisons = {
            "the sampled actions": (self.sample(inputs, noise), (actions, log_probs)),
            "the loss or its gradient": (
                probe.with_gradient(self.optimiser, lambda: self.backward(batch)),
                probe.with_gradient(self.optimiser, lambda: Ppo.backward(self, batch)),
            ),
        }
        if self.critic:
            comparisons["the critic's values"] = ([self.predict_values(inputs)], [Ppo.predict_values(self, inputs)])
        return comparisons


def _scalar_parameter(actor: Actor) -> nn.Parameter:
    """Return the actor's one parameter outside its MLP: the logit bias for keeping the position, or the log std."""
    return actor.get_parameter("hold_bias" if isinstance(actor, CategoricalActor) else "log_deviation")
