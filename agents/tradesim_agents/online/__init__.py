"""Paper trading that keeps learning, for an account per symbol or for one portfolio. docs/online.md describes it.

A `session` hands bars from a feed to the `runner`. For each bar, the loop in `trading` gets the fills and the account
from the `broker`, lets the deployed policies decide, and blends their targets within the `guardrails`. The `journal`
writes all of that to the `registry`. The loop pauses whenever `deployment` must move capital, retrain, or hold a gate.
"""
