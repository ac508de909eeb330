"""A small network's passes on a CPU, compiled. torch does the same arithmetic for wide networks and on a GPU."""
