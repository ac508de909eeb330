"""Trades on loopback venues that show no faults, and compares the venues' fills with those of a backtest.

python -m benchmarks.live_fills             100 bars of one symbol and of a portfolio, on each venue
python -m benchmarks.live_fills --funding   the same for the perpetual futures, with funding
"""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

import tradesim
from tests.support import live
from tests.support.network import connecting_only_to
from tests.support.venues import ENVIRONMENT
from tradesim.errors import Notice
from tradesim.market.periods import DAY_NS, HOUR_NS

SEED = 1


def measure(name: str, portfolio: bool, count: int, has_funding: bool, folder: Path) -> None:
    """Trade this many bars on one venue, and print how far its fills are from the backtest's."""
    is_stocks = name == "alpaca"
    bars = live.market_bars(name, live.FIRST_LIVE_BAR + count + 1, symbols=3 if portfolio else 1, seed=SEED)
    if not has_funding:
        bars = bars.drop(columns="funding_rate", errors="ignore")
    lot = 1.0 if is_stocks else 0.1
    costs = {"fee_bps": 0.0 if is_stocks else 5.0, "slippage_bps": 2.0}
    settings = {"cash": 50_000.0, "portfolio": portfolio, **costs}
    if portfolio:
        policy = tradesim.Strategy(live.reversal, cuts=0)
    else:
        policy = live.momentum_policy(folder / "policy", DAY_NS if is_stocks else HOUR_NS)
    with live.venue_for(name, bars, lot=lot, **costs) as venue:
        with live.live(venue, policy, folder / "registry", settings) as follower:
            live.trade_bars(follower, venue, count)
        fills = live.fills_beside_backtest(venue, bars, policy, lot, **settings).fillna(0)
    gaps = (fills["real"] - fills["backtest"]) / lot
    fill_lots = gaps.abs().round(6)
    position_lots = gaps.groupby("symbol").cumsum().abs().round(6)
    print(
        f"{name}, {'a portfolio' if portfolio else 'one symbol'}: {len(fills)} fills, {(fill_lots > 0).sum()} differ, "
        f"by at most {fill_lots.max():g} lots. Positions differ by at most {position_lots.max():g} lots.",
        flush=True,
    )


def main() -> None:
    """Run the comparison on each venue."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bars", type=int, default=100)
    parser.add_argument("--funding", action="store_true")
    arguments = parser.parse_args()

    os.environ.update(ENVIRONMENT)
    warnings.simplefilter("ignore", Notice)
    for name in ("binance", "bybit") if arguments.funding else live.SERVERS:
        for portfolio in (False, True):
            with connecting_only_to(), tempfile.TemporaryDirectory() as folder:
                measure(name, portfolio, arguments.bars, arguments.funding, Path(folder))


if __name__ == "__main__":
    main()
