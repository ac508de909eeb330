"""rejax's PPO, which JAX compiles whole, on an env that costs nothing. The actor and critic are 64×64 with ReLU."""

import time

import jax
import numpy as np
import workloads as w
from gymnax.environments import environment, spaces
from rejax import PPO

OBSERVATIONS = jax.random.normal(jax.random.key(0), (1024, 19))  # as many values as tradesim's


class FreeEnv(environment.Environment):
    """Its state is a count, which picks a row of noise."""

    num_actions = 3

    def reset(self, key, params):
        return OBSERVATIONS[0], jax.random.randint(key, (), 0, len(OBSERVATIONS))

    def step(self, key, count, action, params):
        row = OBSERVATIONS[count % len(OBSERVATIONS)]
        return row, count + 1, 0.1 * action * row[0], count % w.EPISODE_BARS == 0, {}

    def action_space(self, params=None):
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params=None):
        return spaces.Box(-np.inf, np.inf, OBSERVATIONS.shape[1:])


def train(envs, steps):
    work = {"num_envs": envs, "num_steps": 64, "num_epochs": 1, "num_minibatches": 8, "total_timesteps": steps}
    network = {"activation": "relu", "hidden_layer_sizes": (64, 64)}
    agent = PPO.create(env=FreeEnv(), **work, agent_kwargs=network, eval_freq=steps, skip_initial_evaluation=True)
    key = jax.random.PRNGKey(0)
    compiled = jax.jit(agent.replace(eval_callback=lambda *_: 0).train).lower(key).compile()
    began = time.perf_counter()
    state, _ = jax.block_until_ready(compiled(key))
    return {"rate": int(state.global_step) / (time.perf_counter() - began)}


w.serve(train)
