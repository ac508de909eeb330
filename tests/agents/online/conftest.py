import warnings

import pytest

from tests.support.paper import band_policy
from tradesim.errors import Notice


@pytest.fixture(autouse=True)
def _quiet():
    with warnings.catch_warnings(action="ignore", category=Notice):
        yield


@pytest.fixture
def band(tmp_path):
    return band_policy(tmp_path / "band")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "registry"
