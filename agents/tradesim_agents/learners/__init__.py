"""The learning algorithms, and the parts that they share. Start with `ppo.py` or `dqn.py`."""
