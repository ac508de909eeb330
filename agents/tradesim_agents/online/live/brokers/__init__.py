"""The adapters through which live trading reaches each venue."""
