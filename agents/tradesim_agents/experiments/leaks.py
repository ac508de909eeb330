"""Does a feature column know the next return too well to be true?"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from tradesim.market.feature_names import USER_PREFIX
from tradesim.market.pool import Pool

# A rank correlation of 0.1 with the next bar is already a superb real signal.
PLAUSIBLE = 0.25
MOST_ROWS = 500_000


@dataclass(frozen=True)
class Prediction:
    outcome: str  # the later return that the column knows best
    correlation: float
    too_good: bool


def measure(pool: Pool) -> dict[str, Prediction]:
    """Each column, as it is and relative to the close, against the returns of the bars that follow it."""
    frame = pool.frame.iloc[:: math.ceil(len(pool) / MOST_ROWS)]
    by_symbol, close = pool.frame.groupby("symbol"), pool.frame["close"]
    later = {ahead: by_symbol["close"].shift(-ahead) for ahead in (1, 2, 5, 20)}
    moves = {
        "the next bar's return": later[1] - close,
        "the next bar's move from open to close": later[1] - by_symbol["open"].shift(-1),
        "the return of the bar after next": later[2] - later[1],
        "the next 5 bars' return": later[5] - close,
        "the next 20 bars' return": later[20] - close,
    }
    # Overlapping returns give fewer independent samples.
    spans = dict(zip(moves, (1, 1, 1, 5, 20), strict=True))
    ranks = {name: (move / close.abs()).loc[frame.index].rank() for name, move in moves.items()}
    found = {}
    for name in frame.columns[frame.columns.str.startswith(USER_PREFIX)]:
        # A later price predicts nothing as a level, and everything once the present price is taken from it.
        forms = [frame[name].rank(), ((frame[name] - frame["close"]) / frame["close"].abs()).rank()]
        candidates = [_predicts(form, ranks[outcome], outcome, spans[outcome]) for form in forms for outcome in ranks]
        found[name] = max(candidates, key=lambda candidate: (candidate.too_good, abs(candidate.correlation)))
    return found


def _predicts(feature: pd.Series, returns: pd.Series, outcome: str, bars: int) -> Prediction:
    known = feature.notna() & returns.notna()
    if known.sum() < 3 or feature[known].nunique() < 2 or returns[known].nunique() < 2:
        return Prediction(outcome, 0.0, False)
    correlation = float(np.corrcoef(feature[known], returns[known])[0, 1])
    # A real signal that persists explains more of a longer return.
    limit = min(PLAUSIBLE * math.sqrt(bars), 0.7) + 3 * math.sqrt(bars / known.sum())
    return Prediction(outcome, correlation, bool(abs(correlation) > limit))
