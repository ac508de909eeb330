"""Paper trading that keeps learning. docs/online.md describes it.

A `session` hands bars from the `feed` to the `trader`, which runs the `book` over them and commits to the `store`.
The book's kernel stops whenever a `rollout` must move capital, or retrain or gate a candidate.
"""
