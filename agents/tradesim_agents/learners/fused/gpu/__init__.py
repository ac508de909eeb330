"""Runs PPO's and GRPO's epilogues on a GPU, where each launch costs the host about as much as the GPU's work.

One launch collects a whole rollout of single symbols, and a portfolio takes a few for each step. In a gradient step,
torch multiplies the matrices, and one launch takes the place of the loss's hundred or so small operations.

Importing this package's modules needs numba-cuda.
"""
