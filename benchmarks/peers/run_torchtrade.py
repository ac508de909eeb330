"""torchtrade's batched env."""

import torch
import workloads as w
from torchtrade.envs.offline import VectorizedSequentialTradingEnv, VectorizedSequentialTradingEnvConfig


def step(bars, envs):
    config = VectorizedSequentialTradingEnvConfig(
        num_envs=envs,
        time_frames="1Min",
        execute_on="1Min",
        window_sizes=4,
        transaction_fee=w.FEE,
        leverage=2,  # it shorts only with leverage
        action_levels=[-0.5, 0, 0.5],
        max_traj_length=w.EPISODE_BARS,
    )
    env = VectorizedSequentialTradingEnv(w.indexed(bars, w.ENV_BARS)[w.OHLCV].reset_index(), config)
    actions, state = torch.randint(3, (7, envs)), env.reset()

    def work():
        nonlocal state
        for row in actions:
            state["action"] = row
            state = env.step_and_maybe_reset(state)[1]

    return {"rate": w.median_rate(work, actions.numel())}


w.serve(step)
