"""Bars that arrive over time, from a growing file, a growing folder or a pipe. See docs/reference/feeds.md.

`open_feed` gives a `Feed`, whose `poll` returns the bars that have arrived. A `BarValidator` then decides which of
them may be traded. Both report skipped bars and other faults to one `FeedFaults`.
"""

from tradesim.market.reading.feed.faults import FeedFaults
from tradesim.market.reading.feed.history import FEED_COLUMNS, BarArrays
from tradesim.market.reading.feed.sources import STDIN, Feed, open_feed
from tradesim.market.reading.feed.stream import read_arrivals
from tradesim.market.reading.feed.validation import BarValidator

__all__ = ["FEED_COLUMNS", "STDIN", "BarArrays", "BarValidator", "Feed", "FeedFaults", "open_feed", "read_arrivals"]
