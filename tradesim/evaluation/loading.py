"""Opens a policy from a run folder, a safetensors file or an ONNX file."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from tradesim import runs, storage
from tradesim.config import read_toml
from tradesim.engine.settings import MarketSettings
from tradesim.engine.simulation import layout_for
from tradesim.errors import InputError, notify
from tradesim.market.feature_names import FEATURES_VERSION
from tradesim.market.panel import Panel
from tradesim.policies.graph import Graph, has_external_data
from tradesim.policies.imported import OnnxModel
from tradesim.policies.models import LayeredModel
from tradesim.policies.placeholder import StrategyPlaceholder
from tradesim.policies.policy import FORMAT_VERSION, METADATA_KEY, Policy
from tradesim.policies.versions import selection_periods_of_file

TABLE_SUFFIXES = (".csv", ".parquet", ".xlsx")


class ForeignOnnxFile(InputError):
    """Raised on opening an ONNX file that tradesim did not export, which lacks metadata about its input features.

    A caller that has bars and settings can catch this, and call its `policy` method to use the file anyway.
    """

    def __init__(self, path: Path, graph: Graph) -> None:
        super().__init__(f"{path} was not exported by tradesim, so it can be used only with a file of bars.")
        self.path = path
        self.graph = graph

    def policy(self, panel: Panel, settings: MarketSettings) -> Policy:
        """Return a policy that runs this ONNX graph on the observations of an env with these bars and settings.

        Raise InputError if the graph's inputs do not fit those observations.
        """
        policy = Policy(OnnxModel(self.graph), layout_for(panel, settings), settings.market(), "onnx")
        try:
            policy.network  # noqa: B018 (building it checks the graph)
        except ValueError as error:
            raise InputError(f"{self.path} does not fit these bars and settings: {error}.") from None
        notify(f"{self.path.name} does not say which dates it learned from. Set start to a later one.")
        return policy


def load_policy(path: str | PathLike[str]) -> Policy:
    """Open a trained policy, so that you can call it on an env's observations.

    Args:
        path: A run's folder, a .safetensors file, or an .onnx file that tradesim exported.

    Returns:
        A `Policy`.

    Example:
        >>> run = tradesim_agents.train(algo="forecast", symbol="IBM")
        >>> policy = tradesim.evaluation.load_policy(run)
        >>> env = gymnasium.make("tradesim/Trading-v0", **policy.env_settings)
        >>> observation, info = env.reset(seed=0)
        >>> action = policy(observation)
    """
    given = Path(path).expanduser()
    path = _policy_file_in(given) if given.is_dir() else given
    policy = read_policy(path)
    if given.is_dir() and _is_training(given):
        notify(f"{given} has not finished training. {_describe_unfinished(policy)}")
    if isinstance(policy.model, StrategyPlaceholder):
        raise InputError(
            f"{path} holds only the name of the strategy {policy.model.code}, since code is never stored. "
            "Give the strategy itself, as file.py:name."
        )
    return policy.having_seen(selection_periods_of_file(path))


def read_policy(path: Path) -> Policy:
    """Read a policy from a safetensors or ONNX file, exactly as it was stored.

    Its `seen` periods, the dates that are not out of sample for it, omit any paper-trading tests since it was saved.
    `load_policy` adds those.
    """
    if path.suffix in TABLE_SUFFIXES:
        raise InputError(f"{path} is a table, not a policy. Put its targets in a column of the bars: column:NAME.")
    try:
        if path.suffix.lower() == ".onnx":
            arrays, description = _read_onnx(path)
        else:
            arrays, description = storage.read(path, FORMAT_VERSION)
        if description.get("kind") == "decisions":
            raise _only_decisions_error(path)
        storage.check_version(path, description["features_version"], FEATURES_VERSION)
        return Policy.from_parts(arrays, description)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError) as error:
        raise storage.damaged(path, error) from None


def _policy_file_in(folder: Path) -> Path:
    """Return the path of the policy that a run or an experiment produced. Raise InputError if it has no single one."""
    manifest = runs.read_manifest(folder)
    is_experiment = "command" in manifest
    if is_experiment:
        if (folder / runs.FINAL).exists():
            return folder / runs.FINAL
        if "fit" in read_toml(folder / runs.CONFIG):
            raise _only_decisions_error(folder)
        raise InputError(
            f"{folder} holds a {manifest['command']} of many runs. Give one file of {folder / 'policies'}."
        )
    if _is_training(folder) and not (folder / runs.POLICY).exists():
        raise InputError(f"{folder} has not trained far enough to have a policy. Resume it, or train again.")
    return folder / runs.POLICY


def _is_training(folder: Path) -> bool:
    """Return whether the run in this folder is still training, or was stopped before it finished."""
    return runs.read_manifest(folder).get("status") == "training"


def _describe_unfinished(policy: Policy) -> str:
    """Return a sentence that says what the policy saved by an unfinished run is."""
    forecast = policy.layout.forecast
    is_untrained = isinstance(policy.model, LayeredModel) and not any(weight.any() for weight, _ in policy.model.layers)
    if forecast is None or not is_untrained:
        return "This is its best policy so far."
    if forecast.is_nothing:
        return "It has found no signal to trade so far."
    return "Its best policy so far is the forecast's band rule, which uses no RL."


def _only_decisions_error(path: Path) -> InputError:
    """Return the error for a file or folder that holds a custom model's past decisions, and no policy."""
    return InputError(f"{path} holds only what your own model decided, since code is never stored.")


def _read_onnx(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return the arrays and JSON description of a policy exported to ONNX.

    Raise `ForeignOnnxFile` if the file has no tradesim metadata.
    """
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
        if has_external_data(model):
            raise InputError(
                f"{path} keeps tensors in other files (external data), and a policy reads no other file. If you trust "
                "it, make it one file with onnx.save(onnx.load(path), path)."
            )
        onnx.checker.check_model(model)
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise InputError(f"Cannot read {path} as ONNX: {error}") from None
    graph = Graph(model.SerializeToString())
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if METADATA_KEY not in metadata:
        raise ForeignOnnxFile(path, graph)
    description = json.loads(metadata[METADATA_KEY])
    storage.check_version(path, description["format_version"], FORMAT_VERSION)
    return graph.parts(), description
