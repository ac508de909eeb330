"""Experiments small enough for tests, run in this process unless told otherwise."""

import pytest

from tradesim.config import merge
from tradesim.errors import InputError
from tradesim_agents.experiments.api import COMMANDS
from tradesim_agents.experiments.experiment import Experiment
from tradesim_agents.run_folder import RunFolder
from tradesim_agents.workers.pool import Outcome

QUICK = {"algo": "dqn", "steps": 8192, "hidden": [16], "features": ["feature_signal"], "device": "cpu", "seeds": 2}
QUICK |= {"dqn.learning_rate": 0.03, "dqn.tau": 0.2}


class InProcess:
    """Workers that do one job at each wait, the newest first."""

    def __init__(self, bars):
        self.bars = bars
        self.waiting = []

    def submit(self, name, task, user_code=()):
        self.waiting.append((name, task))

    def collect(self):
        import numba
        import torch

        name, task = self.waiting.pop()
        torch_threads = torch.get_num_threads()
        numba_threads = numba.get_num_threads()
        try:
            return [Outcome(name, task(self.bars))]
        except InputError as error:
            return [Outcome(name, error=error)]
        finally:
            torch.set_num_threads(torch_threads)
            numba.set_num_threads(numba_threads)

    def close(self):
        pass


def run_jobs_in_process(monkeypatch):
    """Make every study do its jobs in this process, which saves starting workers."""
    monkeypatch.setattr(Experiment, "_connect", lambda self: InProcess(self.simulation.panel.frame))


def carry_out(command, bars, out, progress=lambda *_: None, resume=False, overwrite=False, **given):
    """Return the result of a small walk-forward or sweep. `progress` is called while it waits for its jobs."""
    settings_class, run_command = COMMANDS[command]
    given = given if resume else merge(QUICK, given)
    folder = RunFolder(command, out, resume, overwrite)
    experiment = Experiment(folder, settings_class, bars and str(bars), given)
    if folder.is_finished:
        return folder.manifest["result"]
    with pytest.MonkeyPatch.context() as patch:
        if not given.keys() & {"workers", "scheduler"}:
            run_jobs_in_process(patch)
        return run_command(experiment, progress)


def written(bars, path):
    bars.to_parquet(path)
    return path


def policies(folder):
    return {path.stem: path.read_bytes() for path in (folder / "policies").iterdir()}


def stamps(folder):
    return {path.stem: path.stat().st_mtime_ns for path in (folder / "policies").glob("*.safetensors")}
