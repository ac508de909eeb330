"""What the paper-trading tests share."""

import sqlite3
from contextlib import closing, contextmanager

import numpy as np
import pandas as pd

from tradesim.config import merge
from tradesim.engine.settings import MarketSettings
from tradesim.evaluation.loading import load_policy
from tradesim.market.feature_tables import Scaling
from tradesim.market.features import Layout
from tradesim.market.reading import read_bars
from tradesim.market.settings import ReadSettings
from tradesim.policies.models import BandedPerceptron, Perceptron
from tradesim.policies.policy import Policy
from tradesim_agents.online import opening, session
from tradesim_agents.online.registry import open_registry
from tradesim_agents.online.runner import Runner

WARM_UP = 64
NO_RETRAINING = {"retrain.every_bars": 10**9}
TABLES = ("ledger", "statements", "fills", "log", "events", "allocation", "versions", "state")


def band_policy(path, side=1.0, **market):
    """Long when feature_signal is above 0.3, short below −0.3, and otherwise holds; with side −1, the reverse."""
    weight = np.float32([[-side, 0, 0, 0], [0, 0, 0, 0], [side, 0, 0, 0]])
    layout = Layout(("feature_signal",), 1, None, 3600 * 10**9, Scaling(np.float32([0]), np.float32([1])))
    Policy(
        Perceptron([(weight, np.float32([0, -0.3, 0]))], 0.6), layout, MarketSettings.parse(market), "ppo", (), {}
    ).save(path)
    return path


def scripted_bars(closes, signals=1.0, start="2020-01-01"):
    """Hourly bars that open at the last close, from `start`, after a warm-up at 100."""
    close = np.r_[np.full(WARM_UP, 100.0), closes]
    open_ = np.r_[100.0, close[:-1]]
    return pd.DataFrame(
        {
            "timestamp": pd.date_range(start, periods=len(close), freq="h", tz="UTC") - pd.Timedelta(hours=WARM_UP),
            "open": open_,
            "high": np.maximum(open_, close) + 0.5,
            "low": np.minimum(open_, close) - 0.5,
            "close": close,
            "volume": 1000.0 + np.arange(len(close)),
            "feature_signal": np.r_[np.zeros(WARM_UP), np.broadcast_to(signals, len(closes))],
        }
    )


def relative_policy(path, side=1.0, **market):
    """Save a portfolio that holds each symbol by its feature_signal less the mean, or with side −1 the reverse."""
    settings = MarketSettings.parse(market, {"portfolio": True})
    scaling = Scaling(np.float32([0]), np.float32([1]))
    layout = Layout(("relative_feature_signal",), 1, None, 86_400 * 10**9, scaling, portfolio=True)
    weight = np.zeros((1, 2 * len(layout.observed)), np.float32)
    weight[0, len(layout.observed)] = side  # the mean of all the symbols' observations comes first
    Policy(BandedPerceptron([(weight, np.float32([0]))], 0.0, 0.3), layout, settings, "direct").save(path)
    return path


def online(bars, policy, folder, *layers, out=None, **given):
    """Run `tradesim online` with the settings in the layers and the keywords, and return its summary."""
    return session.run(bars, merge(*layers, given), policy, folder, out)


@contextmanager
def runner_at(folder, policy, given, **options):
    """Open a runner on the registry in the folder, which is started from the policy if it is new."""
    with open_registry(folder, write=True, create=True) as registry:
        state = registry.read_state()
        settings = opening.resolve_settings(registry, state, load_policy(policy), given)
        state = state or opening.start_registry(registry, load_policy(policy), policy, settings)
        with closing(Runner(registry, state, settings, **options)) as runner:
            runner.start()
            yield runner


def in_time_order(bars):
    return read_bars(bars, ReadSettings()).sort_values("timestamp", kind="stable")


def hand_over(runner, bars, sizes):
    """Give the runner the bars in pieces of these sizes, over and over, and return its decisions."""
    decisions, at = [], 0
    while at < len(bars):
        for size in sizes:
            if len(piece := bars[at : at + size]):
                decisions += [decision for batch in runner.trade(piece) for decision in batch.decisions()]
            at += size
    return decisions


def table(folder, name):
    with closing(sqlite3.connect(folder / "registry.sqlite")) as sql:
        return pd.read_sql_query(f"SELECT * FROM {name}", sql)


def traded_fills(folder):
    """Return the journal's fills as a backtest lists them: those that moved units, and rolls."""
    return table(folder, "fills").query("units != 0 or reason == 'roll'").reset_index(drop=True)


def assert_same_registry(one, other, names=TABLES):
    for name in names:
        pd.testing.assert_frame_equal(table(one, name), table(other, name), check_exact=True, obj=name)


def assert_fills(folder, expected):
    made = traded_fills(folder).sort_values("symbol", kind="stable")
    assert len(made) == len(expected) > 0
    assert made["time"].tolist() == expected["timestamp"].array.asi8.tolist()
    for name in expected.columns.drop("timestamp"):
        assert made[name].tolist() == expected[name].tolist(), name
