"""A run's log: a JSON line for each update, and the same curves for TensorBoard."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from tradesim import runs
from tradesim.errors import InputError, notify
from tradesim.files import storable, write_bytes


def wants_tensorboard(setting: bool | None) -> bool:
    """Return whether to write TensorBoard curves: as the setting says or, if it is unset, whenever it is installed."""
    installed = importlib.util.find_spec("tensorboard") is not None
    if setting and not installed:
        raise InputError("tensorboard is on, but not installed. Install tradesim with its tensorboard extra.")
    return installed if setting is None else setting


class Log:
    """A run's training log, written as JSON lines and optionally as TensorBoard curves.

    `updates` and `step` say where training starts or resumes. Lines that were logged after that point are dropped,
    since training will repeat those updates.
    """

    def __init__(self, folder: Path, updates: int, step: int, tensorboard: bool) -> None:
        self.path = folder / runs.LOG
        self.lines = runs.read_log(folder)[:updates]
        if len(self.lines) < updates:
            notify(f"{self.path} has lost {updates - len(self.lines):,} of its lines. Training is not affected.")
        write_bytes(self.path, b"".join(map(_encode, self.lines)))
        self._tensorboard = _open_tensorboard(folder, step) if tensorboard else None

    def add(self, line: dict[str, Any]) -> None:
        """Append an update's statistics to log.jsonl and to the TensorBoard curves."""
        self.lines.append(line)
        try:
            with self.path.open("ab") as file:
                file.write(_encode(line))
            if self._tensorboard is not None:
                _plot(self._tensorboard, line)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}. Make room, then use --resume.") from None

    def close(self) -> None:
        """Write out any TensorBoard events that are still queued, and close their file."""
        if self._tensorboard is not None:
            self._tensorboard.close()


def _encode(line: dict[str, Any]) -> bytes:
    return (json.dumps(line) + "\n").encode()


def _open_tensorboard(folder: Path, step: int) -> Any:
    """Return a TensorBoard writer that purges events already logged after `step`, or None if it cannot write."""
    if storable(str(folder)) != str(folder):
        notify(f"TensorBoard cannot write to {folder}, whose name is not UTF-8, so there are no curves.")
        return None
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(folder / runs.TENSORBOARD, purge_step=step + 1, max_queue=1000)


def _plot(writer: Any, line: dict[str, Any]) -> None:
    """Write all of a log line's values to TensorBoard as one event, since an event per value slows a run by 5%."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    values = [Summary.Value(tag=name, simple_value=value) for name, value in line.items() if name != "step"]
    writer.file_writer.add_summary(Summary(value=values), line["step"])
