"""The slices of history that paper trading simulates."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support.panels import factor_returns, from_returns
from tradesim.market import Layout, risk_model
from tradesim_agents.online.history import History
from tradesim_agents.online.settings import OnlineSettings


@pytest.mark.slow
@pytest.mark.parametrize(("every", "count"), [("B", 2600), ("4h", 4500), ("30min", 4500)])
def test_the_last_bars_have_the_risk_model_of_the_whole_history(every, count):
    returns = factor_returns(count, 4)[0]
    returns[-700:-400, 1] = 0  # a halt
    bars = from_returns(returns, every)
    bars = bars.assign(open=bars["close"], high=bars["close"], low=bars["close"])
    bar_ns = int(np.diff(bars["timestamp"].array.as_unit("ns").asi8[:10]).min())
    history = History(
        Layout(("return_1",), bar_ns=bar_ns, portfolio=True), {}, OnlineSettings.parse({"portfolio": True})
    )
    own_rows = {"S000": slice(None), "S001": slice(None), "S002": slice(-300, None), "S003": slice(-500)}
    for name, rows in own_rows.items():
        own = bars[bars["symbol"] == name][rows]
        history.extend(name, own["timestamp"].array.as_unit("ns").asi8, history.values_of(own))

    recent = history.panel((name, range(stop - 3, stop)) for name, stop in history.counts.items())
    recent.needed_from = recent.calendar.times[-3]
    whole = history.until(history.counts)
    assert len(recent) < len(whole)
    for time in (-3, -1):
        assert_array_equal(risk_model(recent).covariance(time), risk_model(whole).covariance(time))
