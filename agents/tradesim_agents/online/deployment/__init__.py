"""Retrains policies during paper trading, tests them on later bars, and moves money to them in stages."""
