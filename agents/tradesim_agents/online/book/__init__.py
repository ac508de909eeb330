"""The accounts, and the compiled loop that trades them over a batch of bars."""
