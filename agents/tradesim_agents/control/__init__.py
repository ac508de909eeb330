"""The controllers that tune a learner's hyperparameters as it trains, and their shared array (the signal bus)."""
