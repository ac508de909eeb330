"""Opens a policy, wherever it is kept: in a run folder, in a policy file, or as ONNX."""

import json
from os import PathLike
from pathlib import Path

import numpy as np

from tradesim import runs, storage
from tradesim.config import read_toml
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import layout_for
from tradesim.errors import InputError, notify
from tradesim.market.feature_names import FEATURES_VERSION
from tradesim.market.panel import Panel
from tradesim.policies.graph import Graph, needs_other_files
from tradesim.policies.imported import Imported
from tradesim.policies.policy import FORMAT_VERSION, Policy
from tradesim.policies.versions import selection_periods_of_file

METADATA = "tradesim"  # the key of an exported policy's description


class ForeignOnnxFile(InputError):
    """An ONNX file from elsewhere. It becomes a policy once the bars and settings say what it observes."""

    def __init__(self, path: Path, graph: Graph) -> None:
        super().__init__(f"{path} was not exported by tradesim, so it can be used only with a file of bars.")
        self.path, self.graph = path, graph

    def policy(self, panel: Panel, settings: MarketSettings) -> Policy:
        policy = Policy(Imported(self.graph), layout_for(panel, settings), settings.market(), "onnx")
        try:
            policy.blank_memory()
        except ValueError as error:
            raise InputError(f"{self.path} does not fit these bars and settings: {error}.") from None
        notify(f"{self.path.name} does not say which dates it learned from. Set start to a later one.")
        return policy


def load_policy(path: str | PathLike[str]) -> Policy:
    """Open a run folder's policy, a policy file or an exported .onnx file."""
    path = Path(path).expanduser()
    path = _in_folder(path) if path.is_dir() else path
    policy = read_policy(path)
    return policy.having_seen(selection_periods_of_file(path))


def read_policy(path: Path) -> Policy:
    """Return what a policy file holds, without asking the registry that it may lie in."""
    if path.suffix in (".csv", ".parquet", ".xlsx"):
        raise InputError(f"{path} is a table, not a policy. Put its targets in a column of the bars: column:NAME.")
    try:
        arrays, about = _read_onnx(path) if path.suffix.lower() == ".onnx" else storage.read(path, FORMAT_VERSION)
        if about.get("kind") == "decisions":
            raise InputError(f"{path} holds only what your own model decided, since code is never stored.")
        storage.check_version(path, about["features_version"], FEATURES_VERSION)
        return Policy.from_parts(arrays, about)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError) as error:
        raise storage.damaged(path, error) from None


def _in_folder(path: Path) -> Path:
    if "command" in (manifest := runs.read_manifest(path)):
        if (path / runs.FINAL).exists():
            return path / runs.FINAL
        if "fit" in read_toml(path / runs.CONFIG):
            raise InputError(f"{path} holds only what your own model decided, since code is never stored.")
        raise InputError(f"{path} holds a {manifest['command']} of many runs. Give one file of {path / 'policies'}.")
    if manifest.get("status") == "training":
        if not (path / runs.POLICY).exists():
            raise InputError(f"{path} has not trained far enough to have a policy. Resume it, or train anew.")
        notify(f"{path} has not finished training; this is its best policy so far.")
    return path / runs.POLICY


def _read_onnx(path: Path) -> tuple[dict[str, np.ndarray], dict]:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
        if needs_other_files(model):
            raise InputError(
                f"{path} keeps tensors in other files (external data), and a policy reads no other file. If you trust "
                "it, make it one file with onnx.save(onnx.load(path), path)."
            )
        onnx.checker.check_model(model)
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot read {path} as ONNX: {error}") from None
    content, described = model.SerializeToString(), {entry.key: entry.value for entry in model.metadata_props}
    if METADATA not in described:
        raise ForeignOnnxFile(path, Graph(content))
    about = json.loads(described[METADATA])
    storage.check_version(path, about["format_version"], FORMAT_VERSION)
    return {"onnx": np.frombuffer(content, np.uint8)}, about
