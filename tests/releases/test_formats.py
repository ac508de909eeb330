"""Each version of each format that a release has written is among the stored files, which the other tests open."""

import json
import sqlite3
from contextlib import closing

import onnx
import pandas as pd
import pytest
from safetensors import safe_open

from tests.releases.recorded import RELEASES

FIRST_FORMATS = ["manifest", "checkpoint", "features", "tables", "record", "registry", "log", "state", "policy"]
FORMATS = {
    "0.1.0": dict.fromkeys(FIRST_FORMATS, 1),
    "0.2.0": dict.fromkeys(FIRST_FORMATS, 1) | {"policy": 2, "state": 2, "onnx": 2, "forecast": 1},
    "0.3.0": dict.fromkeys([*FIRST_FORMATS, "provenance", "tries", "fetched", "orders"], 1)
    | {"policy": 3, "state": 3, "onnx": 3, "forecast": 2, "checkpoint": 2, "registry": 2},
}
SQLITE_FILES = {"trials.sqlite": "tries", "orders.sqlite": "orders"}  # whose version is SQLite's own `user_version`


def formats_in(path):
    """Yield the name and the version of each format in a file."""
    if path.name == "manifest.json":
        yield "manifest", json.loads(path.read_text())["format_version"]
    elif path.name in ("provenance.json", "_fetched.json"):
        yield path.stem.lstrip("_"), json.loads(path.read_text())["format_version"]
    elif path.name in ("fills.parquet", "risk.parquet"):
        yield "tables", pd.read_parquet(path).attrs["format_version"]
    elif path.suffix == ".sqlite":
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
            if path.name in SQLITE_FILES:
                yield SQLITE_FILES[path.name], database.execute("PRAGMA user_version").fetchone()[0]
            else:
                yield from database.execute("SELECT * FROM formats")
    elif path.suffix == ".onnx":
        metadata = {each.key: each.value for each in onnx.load(path).metadata_props}
        yield "onnx", json.loads(metadata["tradesim"])["format_version"]
    elif path.suffix == ".safetensors":
        with safe_open(path, "numpy") as file:
            about = json.loads(file.metadata()["tradesim"])
        yield {"state": "checkpoint", "forecast": "forecast"}.get(path.stem, "policy"), about["format_version"]
        if "features_version" in about:
            yield "features", about["features_version"]
        if "record" in about:
            yield "record", about["record"]["format_version"]


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_release_has_a_file_of_each_of_its_formats(release):
    found = {each for path in (release / "stored").rglob("*") for each in formats_in(path)}
    assert found == set(FORMATS[release.name].items())
