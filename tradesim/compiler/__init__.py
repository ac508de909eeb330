"""Helpers for compiled code: the decorators, the disk cache, enums, SIMD values and threads."""
