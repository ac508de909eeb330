"""How names, numbers and times are written. Every stage asks these modules what a cell could be."""
