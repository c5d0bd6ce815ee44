"""Whether a candidate may run, and by how much it misses."""
