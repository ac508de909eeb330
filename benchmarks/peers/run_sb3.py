"""gym-trading-env, and Stable-Baselines3 on it and on an env that costs nothing. Networks are 64×64 with ReLU."""

import time
import warnings

import numpy as np
import torch
import workloads as w
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv

with warnings.catch_warnings():  # its import turns every warning into an error
    from gym_trading_env.environments import TradingEnv

torch.distributions.Distribution.set_default_validate_args(False)
NETWORK = {"net_arch": [64, 64], "activation_fn": torch.nn.ReLU}


def with_features(bars):
    close = bars["close"]
    relative = {f"feature_{name}": 100 * (bars[name] / close - 1) for name in ("open", "high", "low")}
    changes = {"feature_return": 100 * close.pct_change(), "feature_volume": np.log1p(bars["volume"]).diff()}
    return bars.drop(columns=["timestamp", "symbol", "target"], errors="ignore").assign(**relative, **changes).dropna()


def make_env(bars, episode=w.EPISODE_BARS, **options):
    return TradingEnv(
        bars, [-1, 0, 1], trading_fees=w.FEE, initial_position=0, max_episode_duration=episode, verbose=0, **options
    )


class FreeEnvs(DummyVecEnv):
    """Hands back the same arrays at every step, with as many observations as tradesim has."""

    def __init__(self, count, size):
        from gymnasium import spaces
        from stable_baselines3.common.vec_env import VecEnv

        VecEnv.__init__(self, count, spaces.Box(-10, 10, (size,)), spaces.Discrete(3))
        noise = np.random.default_rng(0).normal(size=(count, size + 1)).astype(np.float32)
        self.result = noise[:, 1:].copy(), noise[:, 0].copy(), np.zeros(count, bool), [{}] * count

    def get_attr(self, name, indices=None):
        return [None] * self.num_envs

    def reset(self):
        return self.result[0]

    def step_wait(self):
        return self.result


def single(bars):
    return {"rate": w.single_env_rate(make_env(with_features(w.indexed(bars, w.ENV_BARS))))}


def train(bars, algo, envs, steps, threads, settings, free=False):
    torch.set_num_threads(threads)
    table = with_features(w.indexed(bars, w.ENV_BARS))
    vector = FreeEnvs(envs, 19) if free else DummyVecEnv([lambda: make_env(table)] * envs)
    model = {"ppo": PPO, "dqn": DQN}[algo]("MlpPolicy", vector, policy_kwargs=NETWORK, device="cpu", seed=0, **settings)
    model.learn(2 * envs)  # untimed: the first reset and update
    start, began = model.num_timesteps, time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return {"rate": (model.num_timesteps - start) / (time.perf_counter() - began)}


def teach(bars, fresh, goal_bps, seed, most_seconds, envs, settings):
    """Seconds of training until the best actions earn `goal_bps` on fresh bars. Judging is not timed."""
    torch.set_num_threads(1)
    table, unseen = (with_features(w.indexed(path)) for path in (bars, fresh))

    def reward(history):  # its own log return, scaled to about 1
        return 200 * np.log(history["portfolio_valuation", -1] / history["portfolio_valuation", -2])

    # It allocates a history as long as its bars at each reset, so each env gets its own slice of them.
    pieces = [table.iloc[rows] for rows in np.array_split(np.arange(len(table)), envs)]
    vector = DummyVecEnv([lambda piece=piece: make_env(piece, reward_function=reward) for piece in pieces])
    settings = {"gamma": 0.9, "gae_lambda": 0.8, "policy_kwargs": NETWORK, "device": "cpu", "seed": seed, **settings}
    PPO("MlpPolicy", vector, **settings).learn(1)  # untimed, as tradesim's first run is
    model, seconds = PPO("MlpPolicy", vector, **settings), 0.0
    features = unseen[[name for name in unseen if "feature" in name]].to_numpy(np.float32)
    returns = unseen["close"].pct_change().shift(-1).fillna(0).to_numpy()
    while seconds < most_seconds:
        began = time.perf_counter()
        model.learn(max(model.num_timesteps // 10, 1), reset_num_timesteps=False)
        seconds += time.perf_counter() - began
        # Its choice at each bar from each position, then the one path through them.
        observed = [np.c_[features, np.full((len(features), 2), held, np.float32)] for held in (-1, 0, 1)]
        choices, path = [model.predict(rows, deterministic=True)[0].tolist() for rows in observed], [1]
        for row in range(len(features)):
            path.append(choices[path[-1]][row])
        held = np.array(path) - 1
        if 1e4 * np.log1p(held[1:] * returns - w.FEE * np.abs(np.diff(held))).mean() >= goal_bps:
            return {"seconds": seconds, "steps": model.num_timesteps}
    return {"seconds": float("inf"), "steps": model.num_timesteps}


w.serve(single, train, teach)
