import shutil

import pytest


@pytest.fixture
def in_stored(release, tmp_path, monkeypatch):
    """Work in a copy of the files that the release stored."""
    monkeypatch.chdir(shutil.copytree(release / "stored", tmp_path / "stored"))
