"""The names of the built-in features. They are kept apart from the arithmetic, so that settings load without Numba."""

# Saved policies name the version they were trained on. Any change to a feature's arithmetic needs a new
# version, and the old arithmetic must stay.
FEATURES_VERSION = 1

BAR_FEATURES = (
    "return_1",
    "return_4",
    "return_16",
    "return_64",
    "gap",
    "range",
    "close_location",
    "volatility",
    "volatility_change",
    "trend",
    "channel",
    "volume",
)
CALENDAR_FEATURES = ("day_sin", "day_cos", "week_sin", "week_cos")
BUILT_IN_FEATURES = BAR_FEATURES + CALENDAR_FEATURES
# Training adds these where the bars are long enough. Elsewhere they are chosen in `features`.
TREND_FEATURES = ("return_128", "return_256", "trend_64", "trend_128", "trend_256")
SESSION_FEATURES = ("in_session", "session_left")  # observed by default where there are hours
SPREAD_FEATURE = "spread"  # training adds it where the bars have a spread that varies

# The features that describe the account, in the order in which they are observed.
ALWAYS_OBSERVED = ("position", "segment_return", "segment_age")
PORTFOLIO_FEATURES = ("listed", "rebalances")
DRAWDOWN_FEATURES = ("drawdown", "worst_drawdown")  # chosen in `features`
ACCOUNT_FEATURES = (*ALWAYS_OBSERVED, *PORTFOLIO_FEATURES, *DRAWDOWN_FEATURES)
# A portfolio can observe its risk model, as these values after the account's. Training adds it.
RISK_FEATURE = "risk"
RISK_FACTORS = 20
RISK_VALUES = ("risk_volatility", *(f"risk_loading_{factor}" for factor in range(1, RISK_FACTORS + 1)))

AVAILABLE_FEATURES = BUILT_IN_FEATURES + TREND_FEATURES + SESSION_FEATURES + (SPREAD_FEATURE,) + DRAWDOWN_FEATURES
USER_PREFIX = "feature_"

# In a portfolio, either prefix turns a feature into a cross-sectional one.
RANK = "rank_"
RELATIVE = "relative_"
# By default, both prefixes are applied to these features and to the user's.
COMPARED_FEATURES = ("return_4", "return_16", "return_64", "volatility")

# Either prefix turns one of the user's features into its recent mean. Training adds both in a portfolio.
STEADY = "steady_"  # as a share of the feature's usual size
PER_RISK = "per_risk_"  # per unit of the symbol's volatility
SMOOTHED_PREFIXES = (STEADY + USER_PREFIX, PER_RISK + USER_PREFIX)


def source_of(name: str) -> str:
    """Return the feature's name without any `rank_` or `relative_` prefix."""
    return name.removeprefix(RANK if name.startswith(RANK) else RELATIVE)


def unsmoothed(name: str) -> str:
    """Return the name of the user's feature that this one is a recent mean of, or else the name itself."""
    return name[name.index(USER_PREFIX) :] if name.startswith(SMOOTHED_PREFIXES) else name


def is_added_by_training(name: str) -> bool:
    """Return whether training adds this feature by itself, so that two policies for the same bars may differ in it."""
    return source_of(name) in (*TREND_FEATURES, RISK_FEATURE) or name.startswith(SMOOTHED_PREFIXES)
