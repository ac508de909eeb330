"""What the gap from a close to the next open shows of an event, and how to restate the bars before one."""

import numpy as np
import pandas as pd

from tradesim.market.reading.schema import symbol_codes
from tradesim.market.settings import PRICES, REAL_CLOSE, SPLIT

DECISIVE_LOG_ODDS = 3.0  # the log of the odds at which the gaps have settled it
MIN_USUAL_GAP = 1e-4  # for prices that stand still


def real_close(bars: pd.DataFrame) -> pd.Series:
    return bars[REAL_CLOSE].fillna(bars["close"]) if REAL_CLOSE in bars else bars["close"]


def close_before(bars: pd.DataFrame) -> np.ndarray:
    return real_close(bars).groupby(symbol_codes(bars)).shift().to_numpy()


def log_gaps(bars: pd.DataFrame) -> np.ndarray:
    """Return each bar's gap in the real prices, less any split that is known."""
    with np.errstate(all="ignore"):
        opens = (bars["open"] / bars["close"] * real_close(bars) * bars.get(SPLIT, 1)).to_numpy()
        return np.log(opens / close_before(bars))


def drop_odds(bars: pd.DataFrame, gaps: np.ndarray, drops: np.ndarray) -> np.ndarray:
    """Return, for each row, the log of the odds that its gap holds this drop, and not none. Tails are heavy."""
    codes, sizes = symbol_codes(bars), pd.Series(np.abs(gaps)).where(drops == 0)
    usual = np.maximum(
        1.5 * sizes.groupby(codes).transform("quantile", 0.5, "lower").fillna(0).to_numpy(), MIN_USUAL_GAP
    )
    without, within = (np.log(4 + np.square(each / usual)) for each in (gaps, gaps + drops))
    return np.nan_to_num(2.5 * (without - within))


def factor_steps(bars: pd.DataFrame) -> np.ndarray:
    """Return the log of each bar's change in the ratio of its adjusted close to its real one."""
    with np.errstate(all="ignore"):
        factors = np.log((bars["close"] / real_close(bars)).abs())
    return factors.groupby(symbol_codes(bars)).diff().to_numpy()


def later_product(bars: pd.DataFrame, steps: np.ndarray) -> np.ndarray:
    """Return, for each row, the product of the steps of its symbol's later rows."""
    codes = symbol_codes(bars)
    return pd.Series(steps[::-1]).groupby(codes[::-1]).cumprod().to_numpy()[::-1] / steps


def rescaled_before(bars: pd.DataFrame, steps: np.ndarray) -> pd.DataFrame:
    """Return the bars with the adjusted prices before each row multiplied by that row's step."""
    if (steps == 1).all():
        return bars
    factors = later_product(bars, steps)
    return bars.assign(**{name: bars[name] * factors for name in PRICES}, volume=bars["volume"] / factors)
