"""An accelerator for PPO, GRPO and DQN with small networks. Every gradient that is derived by hand is in here.

The learners in `ppo.py`, `grpo.py` and `dqn.py` are the definition, and never import this package. It has a subclass of
each that replaces the network's passes with compiled kernels. A kernel takes a tile of rows forward through the layers,
runs an *epilogue* on each row's outputs, and goes backward, all while the tile is in the cache. An epilogue samples an
action, or turns the outputs into the loss's gradient.

The kernels are for a CPU, except those in `gpu/`, which run PPO's epilogues on a GPU.

`accelerator.py` decides whether a run uses a subclass, after `probe.py` has compared it with autograd.
"""
