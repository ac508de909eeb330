"""Decides whether a backtest shows an edge: its statistics, stress tests and checks for artefacts."""
