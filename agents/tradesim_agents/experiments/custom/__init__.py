"""Lets a study such as a walk-forward use the user's own model, given as `fit=`, in place of a built-in agent.

Each model is fitted in a worker process, and only its trading decisions on later bars are kept.
"""
