"""Runs a policy over bars, and records its equity, holdings and fills. Nothing here loads torch.

`run` steps an `Episode` over an `AccountSpan`, which gives a `Record`. Every table and metric is read from that record.
"""
