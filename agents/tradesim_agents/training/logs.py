"""A run's log: a JSON line for each update, and the same curves for TensorBoard."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from tradesim import runs
from tradesim.errors import InputError, notify
from tradesim.files import storable, write_bytes


def wants_tensorboard(setting: bool | None) -> bool:
    installed = importlib.util.find_spec("tensorboard") is not None
    if setting and not installed:
        raise InputError("tensorboard is on, but not installed. Install tradesim with its tensorboard extra.")
    return installed if setting is None else setting


class Log:
    def __init__(self, folder: Path, updates: int, step: int, tensorboard: bool) -> None:
        """Lines past the first `updates` are dropped: they came after the checkpoint, and will be made again."""
        self.path, self.lines = folder / runs.LOG, runs.read_log(folder)[:updates]
        if len(self.lines) < updates:
            notify(f"{self.path} has lost {updates - len(self.lines):,} of its lines. Training is not affected.")
        write_bytes(self.path, b"".join(map(_encode, self.lines)))
        self.board = None
        if tensorboard and storable(str(folder)) != str(folder):
            notify(f"TensorBoard cannot write to {folder}, whose name is not UTF-8, so there are no curves.")
        elif tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(folder / runs.TENSORBOARD, purge_step=step + 1, max_queue=1000)

    def add(self, line: dict[str, Any]) -> None:
        self.lines.append(line)
        try:
            with self.path.open("ab") as file:
                file.write(_encode(line))
            if self.board is not None:
                self._plot(line)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}. Make room, then use --resume.") from None

    def close(self) -> None:
        if self.board is not None:
            self.board.close()

    def _plot(self, line: dict[str, Any]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        assert self.board is not None
        # One event for the whole line: an event for each value would take a twentieth of a run's time.
        values = [Summary.Value(tag=name, simple_value=value) for name, value in line.items() if name != "step"]
        self.board.file_writer.add_summary(Summary(value=values), line["step"])  # type: ignore[attr-defined]


def _encode(line: dict[str, Any]) -> bytes:
    return (json.dumps(line) + "\n").encode()
