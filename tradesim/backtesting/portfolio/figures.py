"""What a portfolio and each of its symbols did, in figures and tables."""

from typing import Any

import numpy as np

from tradesim.backtesting.episode import Tally
from tradesim.backtesting.metrics import curve_metrics
from tradesim.backtesting.portfolio.replay import LegTrack, PortfolioReplay
from tradesim.backtesting.trades import Columns, holdings, trade_counts


def metrics(replay: PortfolioReplay) -> dict[str, Any]:
    tape, sums, weights = replay.tape, replay.tape.sums, replay.weights()
    gross, last = np.abs(weights).sum(axis=1), replay.ended or -1
    figures = {name: sums[name] for name in ("turnover", "fees", "slippage", "financing")}
    figures["costs"] = sums["fees"] + sums["slippage"] + sums["financing"]
    each = {
        "profit": sums["cash"] + weights[last] * tape.equity[last],
        **figures,
        "mean_weight": weights[1:].mean(axis=0),
        "exposure": (tape.units[1:] != 0).mean(axis=0),
    }
    counts = sums[["trades", "closed", "won"]].tolist()
    symbols = {
        name: {figure: float(values[symbol]) for figure, values in each.items()} | trade_counts(*counts[symbol])
        for symbol, name in enumerate(replay.simulation.panel.symbols)
    }
    return (
        curve_metrics(tape.equity, replay.times, False, replay.period.zone, replay.excess)
        | replay.unfilled()
        | trade_counts(*np.sum(counts, axis=0))
        | {name: float(values.sum()) for name, values in figures.items()}
        | {
            "exposure": float(((gross > 0) | (tape.turnover > 0) & (np.r_[0, gross[:-1]] == 0))[1:].mean()),
            "gross_exposure": float(gross[1:].mean()),
            "net_exposure": float(weights[1:].sum(axis=1).mean()),
            "shortfall": float(tape.totals[Tally.SHORTFALL]),
            "max_leverage": float(gross.max()),
            "ruined": bool(tape.equity[-1] == 0),
            "constant": replay.is_constant,
            "symbols": symbols,
        }
    )


def history_columns(leg: LegTrack) -> Columns:
    """A leg's `equity` is the starting cash plus its own profit, and its `position` its weight at the close."""
    return {
        "timestamp": leg.times,
        "symbol": np.full(len(leg.rows), leg.symbol),
        "equity": leg.tape.equity,
        "position": np.divide(leg.values, leg.capital, out=np.zeros(len(leg.rows)), where=leg.capital > 0),
        **holdings(leg),
        "reward": np.full(len(leg.rows), np.nan),
        "decision": np.r_[leg.tape.decisions, np.nan],
    }
