"""The simulator's core: the step that moves an account by one bar, and the launchers that run it on either device."""
