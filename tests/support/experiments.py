"""Experiments small enough for tests, run in this process unless told otherwise."""

import pytest

from tradesim.config import merge
from tradesim.errors import InputError
from tradesim_agents.experiments import jobs
from tradesim_agents.experiments.experiment import Experiment
from tradesim_agents.experiments.settings import SweepSettings, WalkForwardSettings
from tradesim_agents.experiments.sweep import sweep
from tradesim_agents.experiments.walk_forward import walk_forward

COMMANDS = {"walk-forward": (WalkForwardSettings, walk_forward), "sweep": (SweepSettings, sweep)}
QUICK = {"algo": "dqn", "steps": 8192, "hidden": [16], "features": ["feature_signal"], "device": "cpu", "seeds": 2}
QUICK |= {"dqn.learning_rate": 0.03, "dqn.tau": 0.2}


class InProcess:
    """Workers that do one job at each wait, the newest first."""

    def __init__(self, bars):
        self.bars, self.waiting = bars, []

    def submit(self, name, job):
        self.waiting.append((name, job))

    def collect(self):
        import numba
        import torch

        name, job = self.waiting.pop()
        threads = torch.get_num_threads(), numba.get_num_threads()
        try:
            return [(name, jobs.perform(self.bars, job))]
        except InputError as error:
            return [(name, error)]
        finally:
            torch.set_num_threads(threads[0])
            numba.set_num_threads(threads[1])

    def close(self):
        pass


def carry_out(command, bars, out, progress=lambda *_: None, resume=False, overwrite=False, **given):
    kind, work = COMMANDS[command]
    given = given if resume else merge(QUICK, given)
    experiment = Experiment(command, kind, bars and str(bars), given, out, resume, overwrite)
    with pytest.MonkeyPatch.context() as patch:
        if not given.keys() & {"workers", "scheduler"}:
            patch.setattr(experiment, "_connect", lambda: InProcess(experiment.simulation.panel.frame))
        return experiment.result or work(experiment, progress)


def written(bars, path):
    bars.to_parquet(path)
    return path


def policies(folder):
    return {path.stem: path.read_bytes() for path in (folder / "policies").iterdir()}


def stamps(folder):
    return {path.stem: path.stat().st_mtime_ns for path in (folder / "policies").glob("*.safetensors")}
