import numpy as np
import pandas as pd
import pytest

import tradesim
from tests.support import commands
from tests.support.bars import bars_of, several
from tradesim import InputError
from tradesim.market.rolling import continuous_series

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
CONTRACTS = {
    "CLH0": bars_of(*[80] * 6, volume=[9, 9, 4, 8, 1, 1]),
    "CLM0": bars_of(*[84] * 8, volume=[1, 2, 5, 3, 9, 9, 9, 9]),
    "CLU0": bars_of(*[88] * 7, volume=0.5),
    "CLH0-CLM0": bars_of(*[4] * 6),
}


def rolled(rule, **contracts):
    return continuous_series(tradesim.load_bars(several(**contracts or CONTRACTS)), rule, None)


@pytest.mark.parametrize(("rule", "days"), [("volume", 3), ("1d", 4), ("2020-01-03", 2), ("2021-01-01", 6)])
def test_it_rolls_by_the_day_befores_volume_or_by_date_and_never_back(rule, days):
    series = rolled(rule)
    assert list(series["contract"]) == ["CLH0"] * days + ["CLM0"] * (8 - days)
    assert (set(series["symbol"]), list(series["close"])) == ({"CL"}, [80] * days + [84] * (8 - days))


def test_each_product_gets_its_own_series():
    series = rolled("volume", **CONTRACTS, ESH0=CONTRACTS["CLH0"], ESM0=CONTRACTS["CLM0"])
    assert series["symbol"].value_counts().to_dict() == {"CL": 8, "ES": 8}


@pytest.mark.parametrize(
    ("rule", "contracts", "message"),
    [("soon", {}, "--roll takes volume"), ("volume", {"CL": CONTRACTS["CLH0"]}, "needs several contracts")],
)
def test_what_cannot_be_rolled_is_refused(rule, contracts, message):
    with pytest.raises(InputError, match=message):
        rolled(rule, **contracts)


@pytest.mark.parametrize("more", [[], ["--resample", "4h"]])
def test_one_real_contract_earns_each_held_contracts_own_changes(real_data, tmp_path, more):
    path = real_data / "bars" / "nq_contracts_1h.parquet"
    commands.tradesim("data", "convert", path, tmp_path / "nq.parquet", "--roll", "volume", *more)
    terms = {"sizing": "units", "multiplier": 20, "cash": 1e6, "fee_bps": 0, "fee_per_unit": 2.25, "positions": (0, 1)}
    result = tradesim.backtest(tmp_path / "nq.parquet", "buy-and-hold", **terms)

    raw = pd.read_parquet(path).assign(
        day=lambda bars: bars["timestamp"].dt.date, symbol=lambda bars: bars["symbol"].astype(str)
    )
    busiest = raw.groupby(["day", "symbol"])["volume"].sum().unstack().idxmax(axis=1).shift().bfill()
    held = raw[raw["symbol"] == raw["day"].map(busiest)].sort_values("timestamp")
    own = (
        held[held["timestamp"] >= result.fills["timestamp"][0]]
        .groupby("symbol")
        .agg({"open": "first", "close": "last"})
    )
    assert (np.count_nonzero(result.fills["reason"] == "roll"), len(own)) == (24, 25)
    expected = 20 * (own["close"] - own["open"]).sum() - 2.25 * (1 + 2 * 24)
    assert result.equity.iloc[-1] - 1e6 == pytest.approx(expected, rel=1e-9)
