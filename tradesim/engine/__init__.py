"""The step that is the whole market, and the launchers that run it."""
