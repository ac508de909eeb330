import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_data():
    if "TRADESIM_REAL_DATA" not in os.environ:
        pytest.skip("TRADESIM_REAL_DATA is not set")
    return Path(os.environ["TRADESIM_REAL_DATA"])
