"""New policies: trained, gated, and given capital in stages."""
