"""Runs tasks in other processes: a pool on this machine, or a Dask cluster. Studies and retraining both use it."""
