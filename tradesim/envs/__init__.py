"""The Gymnasium envs. Only the torch and Stable-Baselines3 adapters load torch."""
