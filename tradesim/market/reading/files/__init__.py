"""Stage 1, files: finds a source's files, unpacks them, and detects their encoding.

A file's format is recognised from its content, never from its name.
"""
