"""Lists the settings as typed keywords, for editors to complete. docs/make_settings.py writes this file."""

from typing import Any, Literal, TypedDict


class ReadKeywords(TypedDict, total=False):
    """The keywords of `ReadSettings`, with their types."""

    timezone: Any
    day_first: bool | None
    columns: Any
    decimal: Literal[".", ","] | None
    encoding: Any
    symbol: Any
    dividends_in_prices: bool | None
    returns: Literal["fraction", "percent"] | None
    stamps: Literal["open", "close"] | None
    funding_hours: float | None
    trust: Any
    side_data: Any
    side_delay: Any


class EnvKeywords(ReadKeywords, total=False):
    """The keywords of `EnvSettings`, with their types."""

    adjust: bool
    fee_bps: float
    maker_fee_bps: float | None
    fee_per_unit: float
    fee_fixed: float
    fee_min: float
    spread_bps: float
    slippage_bps: float
    slippage_ticks: float
    impact_bps: float
    borrow_bps_per_day: float
    interest_bps_per_day: float
    multiplier: float
    futures: bool | None
    lot_size: float | None
    tick_size: float | None
    price_limit: float | None
    maintenance_margin: float
    stop_loss: float | None
    take_profit: float | None
    trailing_stop: float | None
    stop_atr: float | None
    take_profit_atr: float | None
    max_weight: float | None
    min_weight: float | None
    session: Any
    calendar: Any
    portfolio_vol: float | None
    max_net: float | None
    max_beta: float | None
    beta_to: Any
    max_turnover: float | None
    universe: Any
    universe_top: int | None
    cash: float
    positions: Any
    sizing: Literal["equity", "units"]
    action_type: Literal["discrete", "continuous"]
    no_trade_band: float
    vol_target: float | None
    max_leverage: float | None
    portfolio: bool
    rebalance: Any
    max_gross: float
    long_only: bool
    max_drawdown: float | None
    flat_overnight: bool
    limit_bps: float | None
    max_volume_share: float | None
    cash_account: bool
    risk_free: Any
    halts: bool
    vouch: Any
    per_symbol: Any
    episode_bars: int
    random_start: bool
    loss_aversion: float
    reward: Any
    reward_fn: Any
    features: Any
    feature_fn: Any
    window: int
    slow_timeframe: Any
    start: Any
    end: Any


class BacktestKeywords(EnvKeywords, total=False):
    """The keywords of `BacktestSettings`, with their types."""

    benchmark: Any
    factors: Any
    seed: int
