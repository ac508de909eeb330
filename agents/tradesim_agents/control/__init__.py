"""The signal bus, and the controllers that tune a learner's hyperparameters through it while it trains."""
