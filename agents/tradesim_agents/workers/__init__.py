"""Runs tasks in a local process pool or on a Dask cluster, for sweeps, walk-forwards and online retraining."""
