"""Bars and settings, packed into the arrays that the step reads."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tradesim.compiling import compiled
from tradesim.engine.settings import MarketSettings
from tradesim.engine.tables import ACCOUNT_FEATURES, Array, Bar, Market, Rules, Span, record_type
from tradesim.errors import InputError, notify
from tradesim.market import features
from tradesim.market.features import Layout, Scaling
from tradesim.market.indicators import relative, true_range
from tradesim.market.pool import Period, Pool

BPS = 1e-4
ATR_BARS = 14
EVERYTHING = Period()


@dataclass(frozen=True)
class Simulation:
    """One copy of the market, shared by every env and backtest over it."""

    pool: Pool
    settings: MarketSettings
    layout: Layout | None  # None when nothing will be observed
    market: Market
    ready: list[int]  # per symbol, the first row at which a policy can decide

    @classmethod
    def observed(cls, pool: Pool, settings: MarketSettings) -> Self:
        return cls.build(pool, settings, Layout.choose(pool, settings.features, settings.window, settings.slow_timeframe))

    @classmethod
    def build(cls, pool: Pool, settings: MarketSettings, layout: Layout | None) -> Self:
        _check_prices(pool, settings)
        bars = np.empty(len(pool), record_type(Bar))
        prices = [pool.column(name) for name in ("open", "high", "low", "close")]
        for rows in pool.slices():
            _pack(*(column[rows] for column in prices), bars[rows])  # type: ignore[call-arg]
        values, ready = np.zeros((1, 1), np.float32), pool.bounds[:-1]
        if layout is not None:
            values, bars["scale"], ready = features.compute(pool, layout)
        market = Market(bars, values, rule_table(pool, settings), np.array(settings.positions))
        return cls(pool, settings, layout, market, ready)

    @property
    def observation_size(self) -> int:
        return self.settings.window * self.market.features.shape[1] + len(ACCOUNT_FEATURES)

    def scaled_on(self, period: Period) -> Self:
        """Fit the features' scaling on this period alone, and apply it to all rows. Spends this simulation."""
        assert self.layout is not None
        values = self.market.features
        scaling = Scaling.fit([values[rows.start : rows.stop] for rows in self.usable(period).values()])
        scaling.apply(values)
        return replace(self, layout=self.layout.scaled(scaling))

    def with_settings(self, settings: MarketSettings) -> Self:
        """The same bars and observations under other costs or rewards."""
        return replace(self, settings=settings, market=self.market._replace(rules=rule_table(self.pool, settings)))

    def usable(self, period: Period = EVERYTHING) -> dict[int, range]:
        """Each symbol's rows in the period, past the warm-up. One step needs two."""
        found = {}
        for symbol, ready in enumerate(self.ready):
            rows = self.pool.rows(symbol, period)
            if len(rows := range(max(rows.start, ready), rows.stop)) >= 2:
                found[symbol] = rows
        return found

    def require(self, period: Period = EVERYTHING, purpose: str = "") -> dict[int, range]:
        """As `usable`, but says which symbols are left out, and refuses when none is left."""
        found, pool = self.usable(period), self.pool
        where = f" in the {purpose} period" if purpose else ""
        if not found:
            if self.usable():
                raise InputError(f"Too few bars{where}: it holds no step. The bars run from {pool.span}.")
            warm_up = min(ready - first for ready, first in zip(self.ready, pool.bounds, strict=False))
            needs = f"{warm_up:,} to warm up the features and 2 to trade" if warm_up else "2 to trade"
            raise InputError(f"Too few bars: found {max(np.diff(pool.bounds)):,}, and a symbol needs {needs}.")
        if skipped := [name for symbol, name in enumerate(pool.symbols) if symbol not in found]:
            more = f" and {len(skipped) - 10} more" if len(skipped) > 10 else ""
            notify(f"Skipped {', '.join(skipped[:10])}{more}: too few bars{where}.")
        return found

    def spans(self, usable: dict[int, range]) -> np.ndarray:
        anywhere = self.settings.random_start
        spans = [Span(s, rows[0], len(rows) - 1 if anywhere else 1, rows[-1]) for s, rows in usable.items()]
        return np.array(spans, record_type(Span))


def rule_table(pool: Pool, settings: MarketSettings) -> np.ndarray:
    return np.array([_rules(settings) for _ in pool.symbols], record_type(Rules))


def _rules(settings: MarketSettings) -> Rules:
    return Rules(
        cash=settings.cash,
        fee_rate=settings.fee_bps * BPS,
        fee_per_unit=settings.fee_per_unit,
        fee_fixed=settings.fee_fixed,
        half_spread=settings.spread_bps * BPS / 2,
        slippage=settings.slippage_bps * BPS,
        loss_aversion=settings.loss_aversion,
        v6_weight=settings.reward.v6,
        pnl_weight=settings.reward.pnl,
        position_scale=settings.position_scale,
        sized_in_units=settings.sizing == "units",
        window=settings.window,
        episode_bars=settings.episode_bars,
    )


@compiled(_nrt=False)
def _pack(open_: Array, high: Array, low: Array, close: Array, bars: Array) -> None:
    atr = 0.0
    for t in range(close.size):
        size = true_range(high[t], low[t], close[max(t - 1, 0)])
        share = 1.0 / ATR_BARS if t >= ATR_BARS else 1.0 / (t + 1)  # a plain mean, then Wilder's smoothing
        atr += (size - atr) * share
        bar = bars[t]
        bar.open, bar.high, bar.low, bar.close = open_[t], high[t], low[t], close[t]
        bar.vol = bar.scale = relative(atr, close[t])


def _check_prices(pool: Pool, settings: MarketSettings) -> None:
    low = pool.column("low")
    if settings.sizing == "equity" and low.min() <= 0:
        row = int((low <= 0).argmax())
        raise InputError(
            f"The price falls to {low[row]:g} in {pool.describe_row(row)}, so a position cannot be sized as a share "
            "of equity. Use --sizing units (sizing='units')."
        )
