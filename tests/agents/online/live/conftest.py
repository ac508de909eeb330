import pytest

from tests.support.venues import ENVIRONMENT


@pytest.fixture(autouse=True)
def _keys(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
