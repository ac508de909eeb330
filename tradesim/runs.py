"""Names and accesses the manifest, log and lock of a run folder, which holds a training run, walk-forward or sweep."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tradesim.errors import InputError
from tradesim.files import PARTIAL, remove_link, write_json
from tradesim.storage import check_version, damaged

FORMAT_VERSION = 1

# In every run folder
CONFIG = "config.toml"
MANIFEST = "manifest.json"
REPORT = "report.html"
FINAL = "final.safetensors"

# In a training run's
POLICY = "policy.safetensors"
PARENT = "parent.safetensors"
FORECAST = "forecast.safetensors"
ONNX = "policy.onnx"
STATE = "state.safetensors"
LOG = "log.jsonl"
TEST = "test"
TENSORBOARD = "tensorboard"
RUN_FILES = (POLICY, PARENT, FORECAST, FINAL, STATE, LOG, TEST, TENSORBOARD, REPORT, CONFIG, MANIFEST)

# In a study's
POLICIES = "policies"
EQUITY = "equity.parquet"
TRIALS = "trials.parquet"
BEST_SETTINGS = "best.toml"
STUDY_FILES = (POLICIES, EQUITY, TRIALS, BEST_SETTINGS)

# In a saved backtest, such as a training run's `TEST` folder
METRICS = "metrics.json"
PROVENANCE = "provenance.json"  # A run keeps the same facts in its manifest and its config instead.
BACKTEST = (METRICS, EQUITY, "trades.parquet", "fills.parquet")
RISK = ("risk.parquet", "risk_shares.parquet")  # of a portfolio


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a run folder's manifest, and refuse one that is missing, damaged or of a later format."""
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
    """Write a run folder's manifest atomically, with its format version."""
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **manifest})


def read_log(folder: Path) -> list[dict[str, Any]]:
    """Return a run's training log, with a dict for each update. A last line left incomplete by a crash is skipped."""
    path = folder / LOG
    if not path.exists():
        return []
    *whole_lines, _ = path.read_bytes().split(b"\n")
    try:
        return [json.loads(line) for line in whole_lines]
    except ValueError as error:
        raise damaged(path, error) from None


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Create the folder and hold its lock for the block, or refuse if another process holds it.

    The system frees the lock however the process ends. Scratch files that a killed writer left are removed.
    """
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
