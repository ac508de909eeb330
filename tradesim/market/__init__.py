"""Bars in: reading, checking, features, splits and synthetic markets."""
