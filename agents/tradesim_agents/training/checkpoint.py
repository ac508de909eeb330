"""A run's resumable state: networks, optimiser, replay, envs, random streams, bus and best policy, in one file."""

import json
from pathlib import Path
from typing import Any

from tradesim import storage
from tradesim.errors import InputError
from tradesim.policies.policy import Policy
from tradesim_agents import migrations
from tradesim_agents.training.selection import Best
from tradesim_agents.training.trainer import Trainer

FORMAT_VERSION = 1


def save(trainer: Trainer, path: Path) -> None:
    """Every rank calls this; the leader writes."""
    state, layout = trainer.learner.state()
    states = trainer.ranks.gather(state)
    if not trainer.ranks.is_leader:
        return
    arrays: dict[str, Any] = {}
    for rank, state in enumerate(states):
        arrays |= storage.prefixed(f"rank{rank}", state)
    about = {"step": trainer.step, "updates": trainer.updates, "seconds": trainer.seconds, "ranks": len(states)}
    about |= {"improved_at": trainer.improved_at, "highest_bps": trainer.keeper.highest_bps}
    best = mean = None
    if trainer.keeper.mean is not None:
        weights, description = trainer.keeper.mean.parts()
        arrays |= storage.prefixed("mean", weights)
        mean = {"policy": description, "checkpoints": trainer.keeper.checkpoints}
    if trainer.best is not None:
        weights, description = trainer.best.policy.parts()
        arrays |= storage.prefixed("best", weights)
        best = {"policy": description, "step": trainer.best.step, "validation": trainer.best.validation}
    storage.write(path, arrays, {**about, "best": best, "mean": mean, "layout": layout}, FORMAT_VERSION)


def restore(trainer: Trainer, path: Path) -> None:
    arrays, about = storage.read(path, FORMAT_VERSION)
    try:
        if about["ranks"] != trainer.ranks.size:
            raise InputError(f"This run was trained by {about['ranks']} processes. Resume it with as many.")
        _, layout = trainer.learner.state()
        migrations.upgrade_checkpoint(arrays, about["layout"], layout)
        if moved := [part for part, ours in layout.items() if json.dumps(about["layout"][part]) != json.dumps(ours)]:
            raise ValueError(f"another layout of {' and '.join(moved)}")
        trainer.learner.restore(storage.under(f"rank{trainer.ranks.rank}", arrays))
        trainer.step, trainer.updates, trainer.seconds = about["step"], about["updates"], about["seconds"]
        trainer.improved_at = about.get("improved_at", 0)
        trainer.keeper.highest_bps = about.get("highest_bps", trainer.keeper.highest_bps)
        if best := about["best"]:
            policy = Policy.from_parts(storage.under("best", arrays), best["policy"])
            trainer.keeper.best = Best(policy, best["step"], best["validation"])
        if mean := about.get("mean"):
            trainer.keeper.mean = Policy.from_parts(storage.under("mean", arrays), mean["policy"])
            trainer.keeper.checkpoints = mean["checkpoints"]
    except InputError:
        raise
    except (KeyError, RuntimeError, ValueError) as error:
        raise storage.damaged(path, f"it does not fit the run's config.toml ({error})") from None
