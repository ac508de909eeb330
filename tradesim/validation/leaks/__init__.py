"""Finds look-ahead in a column by statistics: `columns` runs the `detectors` on a `sample` of the bars."""
