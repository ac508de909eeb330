"""Paper trading that keeps learning. docs/online.md describes it.

`session` takes bars from a `feed` to the `desk`, which runs the `kernel` over them and commits to the `registry`.
The kernel stops whenever the `router` must move capital, or the `schedule` must `retrain` or `gate` a candidate.
"""
