"""How new policies are trained, tested on later bars, and given capital in stages."""
