"""Without the optional libraries, the commands that need one name its extra. `oldest.sh` installs none of them."""

import importlib.util
import os
import sys

import pytest

from tests.support.commands import in_process
from tests.support.venues import ENVIRONMENT, Yahoo
from tests.support.venues.fetching import stock_bars
from tradesim.errors import InputError

LIBRARIES = ("alpaca", "ccxt", "yfinance")


@pytest.fixture
def venue(monkeypatch):
    """Make the libraries missing where they are installed, and yield a server that nothing should reach."""
    if "TRADESIM_OLDEST" in os.environ:
        assert not any(map(importlib.util.find_spec, LIBRARIES))
    else:
        for module in [*LIBRARIES, *(name for name in sys.modules if name.startswith("alpaca."))]:
            monkeypatch.setitem(sys.modules, module, None)
    for name in ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)
    with Yahoo(stock_bars(5)) as server:
        yield server
    assert not server.requests


@pytest.mark.parametrize(("source", "extra"), [("yahoo", "yahoo"), ("alpaca", "alpaca"), ("kraken", "ccxt")])
def test_fetching_names_the_extra_to_install(source, extra, venue, tmp_path):
    with pytest.raises(InputError, match=rf'pip install "tradesim-rl\[{extra}\]"'):
        in_process(f"data fetch {source} AAA --start 2024-01-01 --out {tmp_path}/bars --url {venue.url}")
    assert not (tmp_path / "bars").exists()


@pytest.mark.parametrize(("broker", "extra"), [("alpaca", "alpaca"), ("binance", "ccxt"), ("bybit", "ccxt")])
def test_live_trading_names_the_extra_to_install(broker, extra, venue, tmp_path):
    (tmp_path / "rule.py").write_text("def trend(bars):\n    return (bars['close'].diff() > 0) * 1.0\n")
    options = f"--policy {tmp_path}/rule.py:trend --symbol AAA --every 1h --registry {tmp_path}/registry"
    with pytest.raises(InputError, match=rf'pip install "tradesim-rl\[{extra}\]"'):
        in_process(f"live --broker {broker} --demo {options} --url {venue.url}")
