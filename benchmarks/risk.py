"""The risk model: realised against target volatility, weights beside skfolio's, and time and memory.

python benchmarks/risk.py volatility BARS...
python benchmarks/risk.py skfolio DAILY_BARS...
python benchmarks/risk.py scaling
"""

import sys
import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

import bench
import numpy as np
import pandas as pd
from sklearn.covariance import LedoitWolf

import tradesim
from tradesim.market import Panel, ReadSettings, risk_model, stamps
from tradesim.market.risk.portfolios import minimum_variance_weights, risk_parity_weights

TARGET = 0.1
WARM_UP = 257  # bars, after which every policy holds something
PAST_RETURNS = 756  # that skfolio estimates from
HELD_BARS = 20


def unconstrained_minimum_variance(panel):
    """Return the weights of least predicted variance when shorts are allowed, which exploit the model's errors most."""
    model = risk_model(panel)
    has_bars = pd.DataFrame(panel.calendar.table(panel, panel.column("close"))).ffill().notna().to_numpy()
    weights = np.zeros(has_bars.shape)
    for index, listed in enumerate(has_bars):
        weights[index, listed] = np.linalg.inv(model.covariance(index)[np.ix_(listed, listed)]).sum(axis=1)
    weights /= weights.sum(axis=1, keepdims=True)
    return pd.DataFrame(weights, stamps(panel.calendar.times), panel.symbols)


def sample_minimum_variance(panel):
    """Return minimum-variance weights with shorts as a user might make them, monthly from the last 252 returns."""
    returns = pd.DataFrame(panel.calendar.table(panel, panel.column("close"))).ffill().pct_change().to_numpy()
    weights = np.full(returns.shape, np.nan)
    for stop in range(254, len(returns), 21):
        past = returns[stop - 252 : stop]
        has_history = ~np.isnan(past).any(axis=0)
        sizes = LedoitWolf().fit(past[:, has_history]).precision_.sum(axis=1)
        weights[stop - 1 :] = 0
        weights[stop - 1 :, has_history] = sizes / sizes.sum()
    return pd.DataFrame(weights, stamps(panel.calendar.times), panel.symbols)


def volatility(path):
    """Print the realised volatility of several kinds of weights that are scaled to a target, with room to borrow.

    Bars in which nothing is held are left out, such as those of a ranking while only one symbol is listed.
    """
    bars = tradesim.load_bars(path)
    panel = Panel.read(bars, ReadSettings())
    policies = {
        "equal-weight": ("equal-weight", {}),
        "momentum, long only": ("momentum", {"long_only": True}),
        "momentum, long and short": ("momentum", {}),
        "trend": ("trend", {}),
        "risk-parity": ("risk-parity", {}),
        "minimum-variance": ("minimum-variance", {}),
        "with shorts, from Ledoit-Wolf": (sample_minimum_variance(panel), {}),
        "with shorts, from the model": (unconstrained_minimum_variance(panel), {}),
    }
    start = stamps(panel.calendar.times)[WARM_UP].isoformat()
    shared = {"portfolio": True, "portfolio_vol": TARGET, "max_gross": 100, "fee_bps": 0, "start": start}
    print(f"{Path(path).stem}, from {start[:10]}: the whole run, then the calmest and the wildest calendar year")
    for name, (policy, settings) in policies.items():
        result = tradesim.backtest(bars, policy, **shared, **settings)
        returns = result.equity.pct_change()[result.weights.any(axis=1)] * np.sqrt(result.metrics["periods_per_year"])
        by_year = returns.groupby(returns.index.year).std()
        print(f"  {name:30} {returns.std():6.1%}   {by_year.min():6.1%} to {by_year.max():.1%}")


def skfolio(path):
    """Print how far skfolio's weights are from tradesim's, and how volatile each was in the bars that followed."""
    bars = tradesim.load_bars(path)
    closes = bars.pivot(index="timestamp", columns="symbol", values="close").dropna(axis=1)
    model = risk_model(Panel.read(bars[bars["symbol"].isin(closes.columns)], ReadSettings()))
    returns = closes.pct_change().to_numpy()
    refreshes = np.flatnonzero(np.diff(model.refresh)) + 1
    times = refreshes[(refreshes > PAST_RETURNS) & (refreshes < len(returns) - HELD_BARS)][::2]
    past = np.array([returns[time + 1 - PAST_RETURNS : time + 1] for time in times])
    later = np.array([returns[time + 1 : time + 1 + HELD_BARS] for time in times])

    same = np.array([model.covariance(time) for time in times])
    rescaling = past.std(axis=1) * np.sqrt(252) / model.volatility[times]
    mixed = same * rescaling[:, :, None] * rescaling[:, None, :]
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/inputs.npz", returns=past, same=same, mixed=mixed)
        theirs = bench.run("skfolio", "weights", inputs=f"{folder}/inputs.npz")

    def realised(weights):
        return np.einsum("dbs,ds->db", later, weights).std() * np.sqrt(252)

    covariances = {"same": "tradesim's matrix", "mixed": "tradesim's correlations", "own": "its own Ledoit-Wolf"}
    print(f"{Path(path).stem}: {closes.shape[1]} symbols, {len(times)} dates")
    for portfolio, optimise in {
        "minimum-variance": minimum_variance_weights,
        "risk-parity": risk_parity_weights,
    }.items():
        ours = optimise(model, np.ones((len(times), closes.shape[1]), bool), times)
        print(f"  {portfolio}: tradesim's then had a volatility of {realised(ours):.2%}")
        previous = ours
        for key, name in covariances.items():
            weights = np.array(theirs[portfolio][key])
            moved = np.abs(weights - previous).sum(axis=1) / 2
            print(
                f"    skfolio with {name}: {moved.mean():.4%} of the account moves from the line above "
                f"(at most {moved.max():.4%}), volatility {realised(weights):.2%}"
            )
            previous = weights


def scaling(symbols, count, every):
    """Print the CPU time and the peak memory of one estimate. A quarter of the symbols list late."""
    random = np.random.default_rng(0)
    returns = random.normal(0, 1e-3, (count, 1)) + random.normal(0, 1e-3, (count, symbols))
    closes = pd.DataFrame(100 * np.exp(returns.cumsum(axis=0)), pd.date_range("2010", periods=count, freq=every))
    for symbol in range(symbols // 4):
        closes.iloc[: random.integers(count // 2), symbol] = np.nan
    bars = closes.rename(columns=str).unstack().dropna().rename_axis(["symbol", "timestamp"]).reset_index(name="close")
    frame = tradesim.load_bars(bars)
    began = time.process_time()
    model = risk_model(Panel(frame))
    seconds = time.process_time() - began
    tracemalloc.start()
    risk_model(Panel(frame))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    kept = sum(array.nbytes for array in model)
    memory = f"{peak / 1e6:,.0f} MB at most, {kept / 1e6:,.0f} MB kept"
    print(f"{symbols:,} symbols by {count:,} bars: {seconds:.1f} CPU s, {memory}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", tradesim.Notice)
    command, *paths = sys.argv[1:] or [""]
    if command == "scaling":
        for size in ((30, 2500, "B"), (300, 2500, "B"), (3000, 2500, "B"), (4, 1_000_000, "min")):
            scaling(*size)
    elif command in ("volatility", "skfolio") and paths:
        for path in paths:
            {"volatility": volatility, "skfolio": skfolio}[command](path)
    else:
        sys.exit(__doc__)
