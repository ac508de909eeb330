"""How often each check for artefacts fires where it should not, and whether it fires where it should.

python benchmarks/artefacts.py planted          true signals in clean markets
python benchmarks/artefacts.py real FOLDER      honest indicators and a true signal, on each parquet file of real bars
"""

import argparse
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet

import tradesim
from tradesim.market.panel import Panel
from tradesim.market.synthetic import band_rule, planted_signal
from tradesim.validation.leaks.columns import measure_features

SIGNALS = ((0.15, 0.95), (0.05, 0.95), (0.5, 0.95), (0.3, 0.5), (0.25, 0.0))  # strength, and autocorrelation
WINDOWS = (5, 21, 51, 201)
MAX_BARS = 200_000


def honest(bars: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    close, change = bars["close"], bars["close"].diff()
    yield from {"close": close, "volume": bars["volume"], "range": bars["high"] - bars["low"], "change": change}.items()
    yield from {"hour": bars["timestamp"].dt.hour, "weekday": bars["timestamp"].dt.day_of_week}.items()
    for width in WINDOWS:
        window = close.rolling(width)
        yield f"mean_{width}", window.mean()
        yield f"ewm_{width}", close.ewm(span=width).mean() / close - 1
        yield f"score_{width}", (close - window.mean()) / window.std()
        yield f"momentum_{width}", close.diff(width) / close
        yield f"rsi_{width}", change.clip(lower=0).rolling(width).sum() / change.abs().rolling(width).sum()
        yield f"volatility_{width}", change.rolling(width).std()
        yield f"high_{width}", window.max()


def leaking(bars: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    close = bars["close"]
    yield "next_close", close.shift(-1)
    for width in WINDOWS:
        centred = close.rolling(width, center=True).mean()
        yield f"centred_{width}", centred
        yield f"centred_ratio_{width}", centred / close
        yield f"centred_slope_{width}", centred.diff() / close
        yield f"label_{width}", np.sign(close.shift(-width) - close)


def flagged(bars: pd.DataFrame, columns) -> dict[str, bool]:
    parts = (pd.DataFrame(dict(columns(part))) for _, part in bars.groupby("symbol", observed=True))
    features = pd.concat(parts).replace([np.inf, -np.inf], np.nan).add_prefix("feature_")
    return {name[8:]: prediction.too_good for name, prediction in measure_features(Panel(bars.join(features))).items()}


def with_signal(bars: pd.DataFrame, seed: int, phi: float) -> tuple[pd.DataFrame, np.ndarray]:
    """The same bars, with all their oddities, and a true signal added to each one's move from open to close."""
    signal = planted_signal(len(bars), 0, seed, phi=phi)["feature_signal"].to_numpy()
    by_symbol = bars["symbol"].array.codes
    usual = (bars["close"].diff().abs() / bars["close"].abs()).groupby(by_symbol).transform("median").to_numpy()
    moving = (bars["volume"] > 0) | (bars["close"].diff() != 0)
    pushes = pd.Series(0.2 * usual * np.r_[0, signal[:-1]] * moving)
    after = np.exp(pushes.groupby(by_symbol).cumsum())
    before = after / np.exp(pushes * (bars["open"] != bars["close"]))  # closes alone stay so
    open_, close = bars["open"] * before, bars["close"] * after
    ends = pd.concat([open_, close, bars["high"] * before, bars["low"] * before], axis=1)
    planted = bars.assign(open=open_, close=close, high=ends.max(axis=1), low=ends.min(axis=1), feature_signal=signal)
    return planted, band_rule(signal, 0.3)


def outcome(result) -> str:
    return " + ".join(artefact["kind"] for artefact in result.assessment["artefacts"]) or result.verdict


def run_planted(markets: int, count: int, first_seed: int) -> None:
    verdicts, wrong, caught = Counter[str](), Counter[str](), Counter[str]()
    for seed in range(first_seed, first_seed + markets):
        strength, phi = SIGNALS[seed % len(SIGNALS)]
        bars = planted_signal(count, strength, seed, phi=phi)
        stops = {"stop_loss": 0.01, "trailing_stop": 0.02} if seed % 2 else {}
        targets = band_rule(bars["feature_signal"].to_numpy(), 0.3)
        verdicts[outcome(tradesim.backtest(bars, targets, fee_bps=1, **stops))] += 1
        wrong["the signal"] += measure_features(Panel(bars))["feature_signal"].too_good
        plain = bars.drop(columns="feature_signal")
        honest_ones = flagged(plain, honest)
        wrong[f"of {len(honest_ones) * markets:,} honest indicators"] += sum(honest_ones.values())
        caught.update({name: int(flag) for name, flag in flagged(plain, leaking).items()})
    print(f"{markets} planted markets of {count:,} bars: {dict(verdicts)}")
    print(f"Taken for a leak: {dict(wrong)}\nLeaks found: {dict(caught)}")


def run_real(folder: Path, first_seed: int) -> None:
    for path in sorted(folder.glob("*.parquet")):
        if "close" not in pyarrow.parquet.read_schema(path).names:
            continue
        bars = tradesim.load_bars(path, adjust=True).iloc[:MAX_BARS, :7]
        bars = bars.assign(symbol=bars["symbol"].cat.remove_unused_categories())
        settings = {"fee_bps": 0} | ({"sizing": "units"} if bars["low"].min() <= 0 else {})
        verdicts = Counter[str]()
        for seed in range(first_seed, first_seed + 10):
            stops = {"stop_loss": 0.05} if seed % 2 else {}
            phi = 0.95 if seed % 10 < 6 else 0.0  # four in ten last a single bar
            verdicts[outcome(tradesim.backtest(*with_signal(bars, seed, phi), **settings, **stops))] += 1
        wrong, caught = flagged(bars, honest), flagged(bars, leaking)
        print(f"{path.stem}: {Panel(bars).halted.sum():,} halts; with a true signal {dict(verdicts)}")
        print(f"  honest indicators taken for a leak, of {len(wrong)}: {[name for name in wrong if wrong[name]]}")
        print(f"  leaks missed, of {len(caught)}: {[name for name in caught if not caught[name]]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first-seed", type=int, default=9000)
    kinds = parser.add_subparsers(dest="kind", required=True)
    clean = kinds.add_parser("planted")
    clean.add_argument("--markets", type=int, default=100)
    clean.add_argument("--bars", type=int, default=8000)
    kinds.add_parser("real").add_argument("folder", type=Path)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", tradesim.Notice)
    if arguments.kind == "planted":
        run_planted(arguments.markets, arguments.bars, arguments.first_seed)
    else:
        run_real(arguments.folder, arguments.first_seed)
