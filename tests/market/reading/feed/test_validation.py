"""A feed and bar validation on their own, without a trading session. tests/agents/online/feed/ tests them in one."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.bars import bars_of
from tradesim import InputError
from tradesim.market.reading.feed import FEED_COLUMNS, BarArrays, BarValidator, FeedFaults, open_feed
from tradesim.market.settings import ADJUSTMENTS, ReadSettings

pytestmark = pytest.mark.filterwarnings("ignore::tradesim.Notice")
DAY_NS = 86_400 * 10**9
COLUMNS = [
    "open",
    "high",
    "low",
    "close",
    "volume",
    "funding_rate",
    "risk_free",
    "delisted",
    *ADJUSTMENTS,
    *FEED_COLUMNS,
]


class FollowedFile:
    """Follows one file of daily bars, and keeps those that pass validation as its history."""

    columns = COLUMNS

    def __init__(self, path, **settings):
        self.path = path
        self.zones = {}
        self.series = {}
        self.faults = FeedFaults()
        path.touch()
        settings = ReadSettings(**settings)
        self.feed = open_feed(path, settings, DAY_NS, self.faults, SimpleNamespace(lone_file=None, symbols=[]))
        self.validator = BarValidator(
            self, settings, self.faults, bar_ns=DAY_NS, streamed=True, follow=True, jump_ranges=20, positive_prices=True
        )

    def values_of(self, bars):
        return bars.reindex(columns=COLUMNS).to_numpy(float)

    def append(self, *texts):
        """Add text to the file, and return the closes of the bars that may be traded as a result."""
        with self.path.open("a") as file:
            file.write("".join(texts))
        arrived = self.feed.poll()
        if arrived is None:
            return []
        new = self.validator.validate(arrived)["asset"]
        known = self.series.get("asset", BarArrays(new.times[:0], new.values[:0]))
        if len(new.times):
            self.series["asset"] = known.followed_by(new)
        return new.values[:, COLUMNS.index("close")].tolist()


def csv_lines(*prices, **columns):
    return bars_of(*prices, **columns).to_csv(index=False).splitlines(keepends=True)


def test_a_line_is_read_once_its_line_break_has_come(tmp_path):
    followed = FollowedFile(tmp_path / "bars.csv")
    *first, last = csv_lines(100, 101, 102)
    assert followed.append(*first, last[:-1]) == [100, 101]
    assert followed.append("\n") == [102]


def test_repeated_and_malformed_lines_are_skipped_and_counted(tmp_path):
    followed = FollowedFile(tmp_path / "bars.csv")
    header, one, two, three = csv_lines(100, 101, 102)
    assert followed.append(header, one, two, two, three.replace("102.0", "abc", 1), three) == [100, 101, 102]
    assert followed.faults.skipped == {"repeated": 1, "malformed": 1}
    assert any("skipped line 5" in notice for notice in followed.faults.notices)


@pytest.mark.parametrize(("next_close", "traded"), [(121, [120, 121]), (101, [101])])
def test_a_jump_is_traded_only_if_the_next_bar_confirms_it(next_close, traded, tmp_path):
    followed = FollowedFile(tmp_path / "bars.csv")
    *calm, jump, following = csv_lines(100, 100, 100, 120, next_close)
    assert followed.append(*calm, jump) == [100, 100, 100]
    assert followed.append(following) == traded


def test_a_dividend_in_cents_is_refused_before_its_bar_is_traded(tmp_path):
    followed = FollowedFile(tmp_path / "bars.csv", dividends_in_prices=False)
    *earlier, paying = csv_lines(10, 10, 10, 9.98, dividend=np.array([0, 0, 0, 2.0]))
    assert followed.append(*earlier) == [10, 10, 10]
    with pytest.raises(InputError, match="--trust dividends"):
        followed.append(paying)
