"""Train on a reward of your own, which is compiled into the step."""

import tradesim_agents


def careful(step):
    """The return in ordinary moves, less a charge for holding on in a drawdown."""
    return step.bar_return / step.volatility - 0.5 * step.drawdown * step.exposure


run = tradesim_agents.train(
    reward_fn=careful,
    reward={"v6": 0, "pnl": 0},
    features=["return_16", "trend", "volatility", "drawdown"],
    forecast={"mode": "off"},
    steps=200_000,
    out="runs/own-reward",
    overwrite=True,
)
print(run.verdict, run.metrics["max_drawdown"])
