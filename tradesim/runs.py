"""The run folder: its files, its manifest, and who may write to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tradesim.errors import InputError
from tradesim.files import PARTIAL, remove_link, write_json
from tradesim.storage import check_version, damaged

FORMAT_VERSION = 1
CONFIG = "config.toml"
MANIFEST = "manifest.json"
POLICY = "policy.safetensors"
PARENT = "parent.safetensors"
FORECAST = "forecast.safetensors"
FINAL = "final.safetensors"
ONNX = "policy.onnx"
STATE = "state.safetensors"
LOG = "log.jsonl"
TEST = "test"
TENSORBOARD = "tensorboard"
REPORT = "report.html"
METRICS = "metrics.json"
BACKTEST = (METRICS, "equity.parquet", "trades.parquet", "fills.parquet")
CONTENTS = (POLICY, PARENT, FORECAST, FINAL, STATE, LOG, TEST, TENSORBOARD, REPORT, CONFIG, MANIFEST)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a whole run folder: it has no {MANIFEST}.")
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, error) from None
    check_version(path, version, FORMAT_VERSION)
    if not isinstance(manifest.get("versions"), dict) or "tradesim" not in manifest["versions"]:
        raise damaged(path, "it names no version of tradesim")
    return manifest


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **manifest})


def read_log(folder: Path) -> list[dict[str, Any]]:
    """The whole lines of the log; a killed run may have left half of one."""
    path = folder / LOG
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
    except ValueError as error:
        raise damaged(path, error) from None


def check_vacant(folder: Path, overwrite: bool) -> None:
    """Refuse a folder where a new run would replace something that the user did not ask to lose."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    if (folder / MANIFEST).exists():
        read_manifest(folder)  # another program's manifest does not make its folder ours to clear
        if not overwrite:
            raise InputError(
                f"{folder} already holds a run. Choose another --out, go on with it with --resume, "
                "or replace it with --overwrite."
            )
    elif taken := [name for name in CONTENTS if (folder / name).exists()]:
        raise InputError(f"{folder} is not a run folder, and a run would replace its {taken[0]}. Choose another --out.")


def remove_export(folder: Path) -> None:
    """If the manifest says that the run wrote it. Any other is the user's."""
    if (folder / MANIFEST).exists() and "onnx" in read_manifest(folder).get("result", {}):
        (folder / ONNX).unlink(missing_ok=True)


def remove_links(folder: Path) -> None:
    """Remove links that stand in for a run's subfolders. What they point to is outside the run, and is left alone."""
    remove_link(folder / TEST)
    remove_link(folder / TENSORBOARD)


def clear(folder: Path) -> None:
    """Remove a run's own files and no others. The manifest stays, for the next run to replace."""
    remove_links(folder)
    events = (folder / TENSORBOARD).glob("events.out.tfevents.*")
    remove_export(folder)
    for path in (*events, *(folder / TEST / name for name in BACKTEST), *(folder / name for name in CONTENTS)):
        if path.is_dir() and not path.is_symlink():
            with suppress(OSError):  # not empty
                path.rmdir()
        elif path.name != MANIFEST:
            path.unlink(missing_ok=True)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system frees it however the process ends."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        remove_link(Path(lock.lock_file))
        lock.acquire()
    except Timeout:
        raise InputError(f"Another process is writing to {folder}. Wait for it to end, or stop it.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    try:
        for leftover in folder.glob(f".*{PARTIAL}"):
            leftover.unlink()
        yield
    finally:
        lock.release()
