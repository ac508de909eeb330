"""The signal bus, and the controllers that read and write it."""
