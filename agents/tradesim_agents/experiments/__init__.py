"""Studies that take more than one training run: walk-forwards, sweeps and audits."""
