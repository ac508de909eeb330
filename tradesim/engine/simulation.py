"""`Simulation`: bars, features and settings, packed for the simulator."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tradesim.engine import broker_terms, checks, packing, ranges
from tradesim.engine.accounting import opening_account
from tradesim.engine.ledger import ledger_width, open_ledger
from tradesim.engine.portfolio import weights
from tradesim.engine.portfolio.limits.packing import pack_limits, universe_of
from tradesim.engine.reward import TERM_COUNT, term_planes
from tradesim.engine.reward_settings import RewardSettings
from tradesim.engine.settings import MarketSettings
from tradesim.engine.types import Group, Market, Variant, map_arrays
from tradesim.engine.variants import variant_of
from tradesim.market import features
from tradesim.market.feature_tables import Scaling, join_columns
from tradesim.market.features import NO_FORECAST, Layout
from tradesim.market.forecast import Forecast
from tradesim.market.panel import Panel
from tradesim.market.periods import Period
from tradesim.market.risk.estimate import risk_model
from tradesim.market.risk.model import RiskModel


def layout_for(panel: Panel, settings: MarketSettings) -> Layout:
    """Return the layout of the observation that these settings ask for on these bars."""
    return Layout.choose(
        panel, settings.features, settings.window, settings.slow_timeframe, settings.portfolio, settings.has_hours
    )


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a view of the array that cannot be written to."""
    view = array.view()
    view.flags.writeable = False
    return view


def _risk_model_for(panel: Panel, settings: MarketSettings, layout: Layout | None) -> Any:
    """Return a portfolio's risk model, or a placeholder if nothing will read it. Without a portfolio, return ()."""
    if not settings.portfolio:
        return ()
    is_observed = layout is not None and layout.risk
    return risk_model(panel) if settings.uses_risk_model or is_observed else RiskModel.unused()


def _members(rows: np.ndarray, universe: np.ndarray | None) -> np.ndarray:
    """Return whether each symbol can be held and is in the universe, given the table of their latest rows."""
    return rows >= 0 if universe is None else (rows >= 0) & universe


@dataclass(frozen=True)
class Simulation:
    """Bars, features and settings, packed into the read-only arrays that the compiled simulator reads.

    Many envs and backtests can share one. Each `with_` method returns a modified copy, which shares the unchanged
    arrays.
    """

    panel: Panel
    settings: MarketSettings
    layout: Layout | None  # None when nothing will be observed
    market: Market
    ready: list[int]  # for each symbol, the first row at which its features are warmed up
    universe: np.ndarray | None = None  # (times, symbols) bool, if the settings limit a portfolio to a universe
    has_other_prices: bool = False  # whether it trades at other prices than the panel's

    def __post_init__(self) -> None:
        # Numba compiles separately for read-only and writable arrays, so every `Market` must pass through here.
        object.__setattr__(self, "market", map_arrays(read_only, self.market))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a copied or pickled simulation, and make its arrays read-only again."""
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def observed(cls, panel: Panel, settings: MarketSettings) -> Self:
        """Return a simulation with the features that the settings ask for."""
        return cls.build(panel, settings, layout_for(panel, settings))

    @classmethod
    def build(cls, panel: Panel, settings: MarketSettings, layout: Layout | None, patience: float = 0) -> Self:
        """Return a simulation of these bars that observes the features in `layout`, or nothing if that is None.

        `patience` is for live data: a portfolio's symbol counts as delisted only once it has missed more than that many
        of the latest bars.
        """
        checks.check_settings(panel, settings)
        bars = packing.bar_table(panel)
        universe = universe_of(panel, settings)
        if layout is None:
            values = np.zeros((1, 1), np.float32)
            ready = panel.bounds[:-1]
        else:
            spreads_bps = [settings.contract(symbol).spread_bps for symbol in panel.symbols]
            member_rows = None if universe is None else panel.calendar.by_row(panel, universe)
            values, bars["scale"], ready = features.compute(panel, layout, settings, spreads_bps, members=member_rows)
        extras = packing.extra_table(panel, settings)
        if settings.vol_target:
            packing.scale_by_leverage(bars, extras, settings)
        rows = packing.latest_rows(panel, settings, ready, patience)
        members = _members(rows, universe)
        risk = _risk_model_for(panel, settings, layout)
        market = Market(
            bars=bars,
            extras=extras,
            halted=broker_terms.untradable_rows(panel, settings),
            volume=packing.volume_table(panel, settings),
            features=values,
            forecast=layout.forecasts(values) if layout else NO_FORECAST,
            rules=packing.rule_table(panel, settings),
            positions=packing.action_table(settings),
            rows=rows,
            calendar=packing.calendar_table(panel, settings, members),
            risk=risk,
            limits=pack_limits(panel, settings, members, risk),
            **packing.reward_tables(settings),
        )
        return cls(panel, settings, layout, market, ready, universe)

    @cached_property
    def variant(self) -> Variant:
        """The compile options that say which trading rules, reward terms and account features the kernels include."""
        layout = self.layout or Layout((), portfolio=self.settings.portfolio)
        return variant_of(self.market.rules, layout.account, self.settings)

    @cached_property
    def observation_size(self) -> int:
        """The number of values in one symbol's observation."""
        return len(self.layout.observed) if self.layout else 0

    @cached_property
    def members(self) -> np.ndarray:
        """Whether a portfolio can hold each symbol at each time, as (times, symbols). It must be in the universe."""
        return self.market.limits.members if self.market.limits else _members(self.market.rows, None)

    @cached_property
    def member_rows(self) -> np.ndarray | None:
        """Whether each row's symbol is in the portfolio's universe at that close, or None if no universe is set."""
        return None if self.universe is None else self.panel.calendar.by_row(self.panel, self.universe)

    @property
    def symbols_shape(self) -> tuple[int, ...]:
        """The symbol axis of observations and actions: `(symbols,)` for a portfolio, and `()` otherwise."""
        return (len(self.panel.symbols),) if self.settings.portfolio else ()

    @property
    def ledger_width(self) -> int:
        """The number of floats in which one account is stored."""
        symbols = len(self.panel.symbols) if self.settings.portfolio else None
        return ledger_width(symbols, bool(self.market.limits))

    @property
    def raw_bars(self) -> np.ndarray:
        """The bars as the simulator's records, with each one's volatility as its plain average true range over its
        close.

        Under volatility targeting, the records that the simulator trades on have that volatility scaled by the
        leverage.
        """
        return packing.bar_table(self.panel) if self.settings.vol_target else self.market.bars

    @cached_property
    def closes(self) -> np.ndarray:
        """Each bar's close. These lie side by side in the panel, so they are quicker to read there than in `market`."""
        return self.market.bars["close"] if self.has_other_prices else self.panel.column("close")

    def new_ledger(self) -> np.ndarray:
        """Return the state array (ledger) of a new account, with its starting cash and no positions."""
        ledger = np.empty(self.ledger_width)
        open_ledger(opening_account(self.settings.cash), ledger)
        return ledger

    def new_terms(self, steps: int) -> np.ndarray:
        """Return a zeroed buffer that holds the reward's components for this many steps, along its last axis."""
        return np.zeros((term_planes(self.variant), TERM_COUNT, steps))

    def price_factors(self, symbol: int, rows: np.ndarray) -> np.ndarray:
        """Return the symbol's adjusted price divided by its price as traded, at these rows.

        The ratios are all 1 if the symbol is simulated on adjusted prices alone, without dividends, splits or rolls.
        """
        uses_real_prices = int(self.market.rules["groups"][symbol]) & Group.EVENTS
        return self.panel.factors[rows] if uses_real_prices else np.ones(len(rows))

    def equal_share(self, listed: Any) -> Any:
        """Return one symbol's allocation if a portfolio is split equally among `listed` symbols.

        It is the gross exposure limit divided by `listed` or, with volatility targeting, `1 / listed` of the volatility
        target. `listed` may be a number, an array or a tensor.
        """
        return weights.equal_share(self.settings, listed)

    def target_of_share(self, listed: Any) -> Any:
        """Return the action that a policy gives each of `listed` symbols to hold an equally weighted portfolio.

        It is the gross exposure limit divided by `listed`. With volatility targeting it is 1, since the simulator then
        divides the risk among the symbols itself.
        """
        return weights.target_of_share(self.settings, listed)

    def with_sales(self, times: int | slice, targets: np.ndarray, due: Any = True) -> np.ndarray:
        """Return a portfolio's targets with 0 in place of NaN for the symbols outside the universe, so as to sell them.

        `targets` has a row for each time index in `times`, and `due` says whether a rebalance is due at each.
        """
        if self.universe is None:
            return targets
        is_outside = (self.market.rows[times] >= 0) & ~self.universe[times]
        return np.where(is_outside & np.isnan(targets) & np.expand_dims(due, -1), 0.0, targets)

    def scaled_on(self, period: Period) -> Self:
        """Return this simulation with all its features scaled by statistics that are fitted on this period alone."""
        assert self.layout is not None
        scaling, values = self._scaled(self.market.features, period)
        return replace(self._with_arrays(features=values), layout=self.layout.scaled(scaling))

    def with_more_features(self, names: tuple[str, ...], period: Period) -> Self:
        """Return this scaled simulation with more features, which are scaled on this period.

        They must need no longer to warm up than its own. It must not have a forecast yet.
        """
        layout = self.layout
        assert layout is not None
        assert layout.scaling is not None
        assert layout.forecast is None
        added = replace(layout, names=names, scaling=None)
        spreads_bps = [self.settings.contract(symbol).spread_bps for symbol in self.panel.symbols]
        unscaled = features.compute(self.panel, added, self.settings, spreads_bps, self.ready, self.member_rows).values
        added_scaling, added_values = self._scaled(unscaled, period)

        at = len(layout.columns) - len(layout.slow_names)
        scaling = Scaling(*(np.insert(old, at, new) for old, new in zip(layout.scaling, added_scaling, strict=True)))
        values = join_columns(self.market.features, added_values, at)
        layout = replace(layout, names=(*layout.names, *names), scaling=scaling)
        return replace(self._with_arrays(features=values), layout=layout)

    def _scaled(self, values: np.ndarray, period: Period) -> tuple[Scaling, np.ndarray]:
        """Return the scaling that this period gives a table of features, and a scaled copy of the table."""
        scaling = Scaling.fit([values[rows.start : rows.stop] for rows in self.usable(period).values()])
        scaled = np.empty_like(values)
        scaling.apply(values, out=scaled)
        return scaling, scaled

    def with_layout(self, layout: Layout) -> Self:
        """Return a copy with this layout, and with the risk model if the layout observes it. The features stay."""
        return replace(self._with_arrays(risk=_risk_model_for(self.panel, self.settings, layout)), layout=layout)

    def with_forecast(self, forecast: Forecast | None, values: np.ndarray | None = None) -> Self:
        """Return a copy whose observation includes this return forecast, or no forecast if it is None.

        `values`, if given, has one number for each bar, such as out-of-fold predictions, to observe in place of the
        forecast's own predictions.
        """
        assert self.layout is not None
        layout = replace(self.layout, forecast=forecast)
        if values is None:
            values = layout.forecasts(self.market.features)
        return replace(self.with_forecast_values(values), layout=layout)

    def with_forecast_values(self, values: np.ndarray) -> Self:
        """Return a copy that observes these values, one for each bar, as its return forecast."""
        return self._with_arrays(forecast=np.ascontiguousarray(values, np.float32))

    def with_features(self, values: np.ndarray, forecasts: np.ndarray | None = None) -> Self:
        """Return a copy with these already scaled (rows, features) values, and by default the forecast from them."""
        assert self.layout is not None
        if forecasts is None:
            forecasts = self.layout.forecasts(values)
        return self._with_arrays(features=values, forecast=forecasts)

    def with_bars(self, bars: np.ndarray) -> Self:
        """Return a copy that trades at the prices in these `Bar` records, with its features unchanged."""
        return replace(self._with_arrays(bars=bars), has_other_prices=True)

    def with_volume(self, volume: np.ndarray) -> Self:
        """Return a copy that measures market impact by these volumes, one for each bar."""
        return self._with_arrays(volume=volume)

    def with_rules(self, rules: np.ndarray) -> Self:
        """Return a copy with other trading settings, such as fees and stops: one `Rules` record for each symbol."""
        return self._with_arrays(rules=rules)

    def with_patience(self, patience: float) -> Self:
        """Return a copy for live data, in which a symbol whose latest bars are missing is not at once taken as
        delisted.

        A portfolio's symbol counts as delisted only if it has missed more than `patience` of the latest bars.
        """
        rows = packing.latest_rows(self.panel, self.settings, self.ready, patience)
        members = _members(rows, self.universe)
        calendar = packing.calendar_table(self.panel, self.settings, members)
        limits = pack_limits(self.panel, self.settings, members, self.market.risk)
        return self._with_arrays(rows=rows, calendar=calendar, limits=limits)

    def with_reward(self, reward: RewardSettings) -> Self:
        """Return this simulation with other weights on the reward's terms."""
        settings = self.settings.model_copy(update={"reward": reward})
        return replace(self._with_arrays(**packing.reward_tables(settings)), settings=settings)

    def with_settings(self, settings: MarketSettings) -> Self:
        """Return a simulation of the same bars and observations under other costs, trading rules or rewards.

        The new settings must keep the universe, and may not switch on a limit that needs the risk model.
        """
        assert (settings.universe, settings.universe_top) == (self.settings.universe, self.settings.universe_top)
        assert self.settings.uses_risk_model or not settings.uses_risk_model
        calendar = self.market.calendar
        if settings.rebalance != self.settings.rebalance:
            calendar = packing.calendar_table(self.panel, settings, self.members)
        has_same_betas = self.settings.max_beta is not None and settings.beta_to == self.settings.beta_to
        betas = self.market.limits.betas if has_same_betas else None
        limits = pack_limits(self.panel, settings, self.members, self.market.risk, betas) if settings.has_limits else ()
        changed = self._with_arrays(
            extras=packing.extra_table(self.panel, settings),
            halted=broker_terms.untradable_rows(self.panel, settings),
            volume=packing.volume_table(self.panel, settings),
            rules=self._rules_under(settings),
            calendar=calendar,
            limits=limits,
            **packing.reward_tables(settings),
        )
        return replace(changed, settings=settings)

    def with_fees(self, settings: MarketSettings) -> Self:
        """Do as `with_settings` does, without building the optional data of every bar again.

        The settings may differ only in their impact, and in the size of costs other than the spread. Of those, only
        the fees in basis points may be switched on.
        """
        rules = self._rules_under(settings)
        volume = packing.volume_table(self.panel, settings)
        changed = self._with_arrays(rules=rules, volume=volume, **packing.reward_tables(settings))
        return replace(changed, settings=settings)

    def _rules_under(self, settings: MarketSettings) -> np.ndarray:
        """Return each symbol's `Rules` record under other settings."""
        rules = packing.rule_table(self.panel, settings)
        for name in ("strict_limits", "strict_tick"):  # no setting gives these
            rules[name] = self.market.rules[name]
        return rules

    def with_strict_limit_fills(self, ticks: np.ndarray) -> Self:
        """Return a copy with pessimistic limit-order fills, to stress-test a strategy that relies on limit orders.

        An order fills only if the price trades two ticks through its limit, and never at a better price than that
        limit. `ticks` has each symbol's tick as a fraction of the price. A symbol's `tick_size` takes precedence.
        """
        rules = self.market.rules.copy()
        rules["strict_limits"] = True
        rules["strict_tick"] = ticks
        return self.with_rules(rules)

    def _with_arrays(self, **arrays: Any) -> Self:
        return replace(self, market=self.market._replace(**arrays))

    def usable(self, period: Period = ranges.EVERYTHING) -> dict[int, range]:
        """Return each symbol's range of tradable rows in the period: those after its features have warmed up.

        A symbol with fewer than two such rows is left out.
        """
        return ranges.usable_rows(self.panel, self.ready, period)

    def require(self, period: Period = ranges.EVERYTHING, purpose: str = "", quiet: bool = False) -> dict[int, range]:
        """Return each symbol's tradable rows in the period, or raise an `InputError` if the bars cannot be traded.

        Unless `quiet`, a notice names the symbols that have too few bars. `purpose` names the period in messages.
        """
        checks.check_bars(self.panel, self.settings)
        checks.check_universe(self.panel, self.settings)
        self.check_limits()
        return ranges.required_rows(self.panel, self.settings, self.ready, period, purpose, quiet)

    def check_limits(self) -> None:
        """Raise an `InputError` if a portfolio's limits cannot be met together with these symbols."""
        if self.market.limits:
            checks.check_limits(self.settings, self.market.rules["min_weight"], self.members)

    def accounts(self, usable: dict[int, range]) -> dict[int, range]:
        """Return the range that each account trades, given each symbol's tradable rows.

        With an account for each symbol, that is `usable` itself. A portfolio has one account, 0, with a range of
        indices into the symbols' shared timeline.
        """
        return {0: ranges.time_indices(self.panel, usable)} if self.symbols_shape and usable else usable

    def spans(self, usable: dict[int, range]) -> np.ndarray:
        """Return the ranges of bars that envs sample their episodes from, as one `Span` record for each account."""
        return ranges.episode_spans(self.accounts(usable), self.settings.random_start)
