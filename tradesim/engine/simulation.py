"""A market made ready to step: its arrays, its features, and the rows that can be traded."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from tradesim.engine import broker, packing
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Group, Market, Span, Variant, record_type
from tradesim.errors import InputError, notify
from tradesim.market import features
from tradesim.market.features import NO_FORECAST, Layout, Scaling
from tradesim.market.forecast import Forecast
from tradesim.market.panel import Panel
from tradesim.market.periods import Period

EVERYTHING = Period()


def layout_for(panel: Panel, settings: MarketSettings) -> Layout:
    shape = settings.window, settings.slow_timeframe, settings.portfolio, settings.has_hours
    return Layout.choose(panel, settings.features, *shape)


@dataclass(frozen=True)
class Simulation:
    """One copy of the market, shared by every env and backtest over it."""

    panel: Panel
    settings: MarketSettings
    layout: Layout | None  # None when nothing will be observed
    market: Market
    ready: list[int]  # per symbol, the first row at which a policy can decide

    @classmethod
    def observed(cls, panel: Panel, settings: MarketSettings) -> Self:
        return cls.build(panel, settings, layout_for(panel, settings))

    @classmethod
    def build(cls, panel: Panel, settings: MarketSettings, layout: Layout | None, patience: float = 0) -> Self:
        """Where more bars may come, a portfolio's symbol has not ended until it lacks more than `patience` of them."""
        packing.check_market(panel, settings)
        bars = packing.bar_table(panel)
        values, ready = np.zeros((1, 1), np.float32), panel.bounds[:-1]
        if layout is not None:
            values, bars["scale"], ready = features.compute(panel, layout, settings)
        extras, rules = packing.extra_table(panel, settings), packing.rule_table(panel, settings)
        if settings.vol_target:
            packing.scale_by_leverage(bars, extras, settings)
        actions, weights = packing.action_table(settings), packing.weight_table(settings)
        forecast = layout.forecasts(values) if layout else NO_FORECAST
        calendar = packing.calendar_tables(panel, settings, ready, patience)
        market = Market(
            bars, extras, broker.closed(panel, settings), values, forecast, rules, actions, weights, *calendar
        )
        return cls(panel, settings, layout, market, ready)

    @cached_property
    def variant(self) -> Variant:
        observed = (self.layout or Layout((), portfolio=self.settings.portfolio)).account
        return packing.variant_of(self.market.rules, observed, self.settings)

    @cached_property
    def observation_size(self) -> int:
        return len(self.layout.observed) if self.layout else 0

    def factors(self, symbol: int, rows: np.ndarray) -> np.ndarray:
        """Of the step's prices over the real ones, at these rows. 1 for a symbol whose real prices play no part."""
        return self.panel.factors[rows] if self.market.rules["groups"][symbol] & Group.EVENTS else np.ones(len(rows))

    @property
    def symbols_shape(self) -> tuple[int, ...]:
        """What an observation and an action gain in a portfolio."""
        return (len(self.panel.symbols),) * self.settings.portfolio

    def scaled_on(self, period: Period) -> Self:
        """Fit the features' scaling on this period alone, and apply it to all rows. Spends this simulation."""
        assert self.layout is not None
        values = self.market.features
        scaling = Scaling.fit([values[rows.start : rows.stop] for rows in self.usable(period).values()])
        scaling.apply(values)
        return replace(self, layout=self.layout.scaled(scaling))

    def forecasting(self, forecast: Forecast | None) -> Self:
        """The same bars and scaled features, with this forecast observed."""
        assert self.layout is not None
        layout = replace(self.layout, forecast=forecast)
        return replace(
            self, layout=layout, market=self.market._replace(forecast=layout.forecasts(self.market.features))
        )

    def with_features(self, values: np.ndarray) -> Self:
        """Return this simulation with other (rows, features) values, already scaled, and the forecast of them."""
        assert self.layout is not None
        return self._with_arrays(features=values, forecast=self.layout.forecasts(values))

    def with_forecast_values(self, values: np.ndarray) -> Self:
        """Return this simulation with these (rows,) values observed in place of its forecast's own."""
        return self._with_arrays(forecast=np.asarray(values, np.float32))

    def with_bars(self, bars: np.ndarray) -> Self:
        """Return this simulation with orders filled and positions marked on these `Bar` records."""
        return self._with_arrays(bars=bars)

    def with_rules(self, rules: np.ndarray) -> Self:
        """Return this simulation with other `Rules` records, one for each symbol."""
        return self._with_arrays(rules=rules)

    def _with_arrays(self, **arrays: np.ndarray) -> Self:
        return replace(self, market=self.market._replace(**arrays))

    def with_settings(self, settings: MarketSettings) -> Self:
        """The same bars and observations under other costs or rewards."""
        extras, rules = packing.extra_table(self.panel, settings), packing.rule_table(self.panel, settings)
        halted, weights = broker.closed(self.panel, settings), packing.weight_table(settings)
        rules["strict_tick"] = self.market.rules["strict_tick"]
        market = self.market._replace(extras=extras, halted=halted, rules=rules, weights=weights)
        if settings.rebalance != self.settings.rebalance:
            market = market._replace(slots=packing.slot_table(self.panel, settings, market.rows))
        return replace(self, settings=settings, market=market)

    def with_strict_limit_fills(self, ticks: np.ndarray) -> Self:
        """Return this simulation with a pessimistic rule for limit orders, to test an edge that rests on them.

        An order fills only if the price trades two ticks through its limit, and never at a better price than that
        limit. `ticks` has each symbol's tick as a fraction of the price. A symbol's `tick_size` takes precedence.
        """
        rules = self.market.rules.copy()
        rules["strict_tick"] = ticks
        return replace(self, market=self.market._replace(rules=rules))

    def usable(self, period: Period = EVERYTHING) -> dict[int, range]:
        """Each symbol's rows in the period, past the warm-up. One step needs two."""
        usable = {}
        for symbol, ready in enumerate(self.ready):
            rows = self.panel.rows(symbol, period)
            if len(rows := range(max(rows.start, ready), rows.stop)) >= 2:
                usable[symbol] = rows
        return usable

    def require(self, period: Period = EVERYTHING, purpose: str = "", quiet: bool = False) -> dict[int, range]:
        """As `usable`, but says which symbols are left out, and refuses when none is left."""
        usable, panel = self.usable(period), self.panel
        broker.check_bars(panel, self.settings)
        where = f" in the {purpose} period" if purpose else ""
        if not usable:
            if self.usable():
                raise InputError(f"Too few bars{where or ' from start to end'}. The bars run from {panel.span}.")
            warm_up = min(ready - first for ready, first in zip(self.ready, panel.bounds, strict=False))
            needs = f"{warm_up:,} to warm up the features and 2 to trade" if warm_up else "2 to trade"
            raise InputError(f"Too few bars: found {max(np.diff(panel.bounds)):,}, and a symbol needs {needs}.")
        for rows in usable.values():
            packing.check_prices(panel, self.settings, rows)
        skipped = [name for symbol, name in enumerate(panel.symbols) if symbol not in usable]
        if skipped and not quiet:
            more = f" and {len(skipped) - 10} more" if len(skipped) > 10 else ""
            notify(f"Skipped {', '.join(skipped[:10])}{more}: too few bars{where}.")
        return usable

    def note_halts(self, usable: dict[int, range]) -> None:
        halts = [rows.start + np.flatnonzero(self.panel.halted[rows.start : rows.stop]) for rows in usable.values()]
        if self.settings.halts and len(rows := np.concatenate(halts)):
            count = "1 bar is a halt" if len(rows) == 1 else f"{len(rows):,} bars are halts"
            notify(
                f"{count}, with no volume and no change of price, starting with {self.panel.describe_row(rows[0])}. "
                "Orders and stops wait for the next real price; --no-halts lets them fill."
            )

    def slots(self, usable: dict[int, range]) -> range:
        """Of the calendar that these rows share."""
        slots = self.panel.calendar.time_indices
        return range(
            min(slots[rows[0]] for rows in usable.values()), max(slots[rows[-1]] for rows in usable.values()) + 1
        )

    def accounts(self, usable: dict[int, range]) -> dict[int, range]:
        """What each account trades: its symbol's rows or, as a portfolio is the only one, the calendar's slots."""
        return {0: self.slots(usable)} if self.settings.portfolio and usable else usable

    def spans(self, usable: dict[int, range]) -> np.ndarray:
        anywhere, usable = self.settings.random_start, self.accounts(usable)
        spans = [Span(s, rows[0], len(rows) - 1 if anywhere else 1, rows[-1]) for s, rows in usable.items()]
        return np.array(spans, record_type(Span))
