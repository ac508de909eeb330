"""The env is registered however gymnasium comes to be loaded. Each case needs a process of its own."""

import subprocess
import sys

import pytest

CHECK = """
assert "tradesim/Trading-v0" in gymnasium.registry
assert type(gymnasium.__loader__) is type(gymnasium.__spec__.loader) is type(tradesim.__loader__)
"""


@pytest.mark.parametrize(
    "imports",
    [
        "import gymnasium, tradesim",
        "import tradesim, sys; assert not {'gymnasium', 'numpy', 'asyncio'} & set(sys.modules); import gymnasium",
        "import tradesim, gymnasium.spaces",
        "import tradesim, importlib.util; assert importlib.util.find_spec('gymnasium').origin; import gymnasium",
        "import tradesim, pkgutil; assert pkgutil.get_data('gymnasium', '__init__.py'); import gymnasium",
        "import tradesim, sys; sys.meta_path.insert(0, type(sys.meta_path[0])('gymnasium', id)); import gymnasium",
    ],
    ids=["before", "after", "a submodule", "looked for first", "its data read first", "beside another watcher"],
)
def test_the_env_is_registered(imports):
    done = subprocess.run([sys.executable, "-W", "error", "-c", imports + CHECK], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
