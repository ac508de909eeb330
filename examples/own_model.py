"""Put your own models through the walk-forward verdict: a ridge regression, and Stable-Baselines3's PPO."""

from sklearn.linear_model import Ridge

import tradesim_agents
from tradesim.market.synthetic import planted_signal


def ppo(fold):
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", fold.make_vec(64, sb3=True), n_steps=64, batch_size=512, gamma=0.9, seed=fold.seed)
    return model.learn(30_000)


bars = planted_signal(20_000, strength=0.15, seed=0)  # give your own DataFrame
for name, fit in {"ridge": Ridge(), "ppo": ppo}.items():
    study = tradesim_agents.walk_forward(bars, fit=fit, folds=2, seeds=1, fee_bps=2, out=f"runs/{name}", overwrite=True)
    print(name, study.verdict, study.metrics["sharpe"], study.report)
