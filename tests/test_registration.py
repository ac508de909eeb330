"""The env is registered however gymnasium comes to be loaded. Each case needs a process of its own."""

import subprocess
import sys

import pytest

CHECK = """
assert "tradesim/Trading-v0" in gymnasium.registry
"""


@pytest.mark.parametrize("imports", ["import gymnasium, tradesim", "import tradesim, gymnasium"])
def test_the_env_is_registered(imports):
    done = subprocess.run([sys.executable, "-W", "error", "-c", imports + CHECK], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
