"""Counts the launches and host waits in one update of each learner, on the stand-in GPU. It needs no real one.

python -m benchmarks.launches
"""

from collections import Counter

import tradesim
from tests.support import stand_in_gpu
from tests.support.bars import several
from tests.support.gpu_work import GpuWork
from tests.support.learners import WITH_FORECAST, make_trainer
from tradesim.market.synthetic import planted_signal

ENVS = 512  # or legs. Any more give the same counts
STEPS = 64  # in each env
SYMBOLS = 4
PORTFOLIO = {"portfolio": True, "num_envs": ENVS // SYMBOLS} | WITH_FORECAST
DIRECT = {"algo": "direct", "direct.bars": STEPS, "steps": 400_000} | WITH_FORECAST
LEARNERS = {
    "PPO, no forecast": {},
    "PPO": WITH_FORECAST,
    "PPO, continuous": {"action_type": "continuous"} | WITH_FORECAST,
    "GRPO": {"algo": "grpo"} | WITH_FORECAST,
    "DQN": {"algo": "dqn"} | WITH_FORECAST,
    "PPO, portfolio": PORTFOLIO,
    "direct": DIRECT,
    "direct, portfolio": PORTFOLIO | DIRECT,
}


def count_update(given):
    """Return the work of a learner's second update, with the trainer's reading of its statistics."""
    symbols = range(SYMBOLS if given.get("portfolio") else 1)
    bars = tradesim.load_bars(several(**{f"S{seed}": planted_signal(600, 0.5, seed) for seed in symbols}))
    settings = {"device": "cuda", "num_envs": ENVS, "steps": 10**7, "rollout.fixed_steps": 32 * STEPS, "validations": 1}
    trainer = make_trainer(bars, **settings | given)
    assert bool(trainer.problem.forecast) == ("forecast.mode" in given)
    trainer.advance()
    with GpuWork() as work:
        trainer.advance()
    return work


def main():
    stand_in_gpu.install()
    print("| learner | launches | of tradesim's kernels | host waits |\n| --- | --- | --- | --- |")
    for name, given in LEARNERS.items():
        work = count_update(given)
        causes = ", ".join(f"{count} {cause}" for cause, count in Counter(work.waits).items())
        print(f"| {name} | {work.launches:,} | {work.kernel_launches} | {len(work.waits)} ({causes}) |", flush=True)


if __name__ == "__main__":
    main()
