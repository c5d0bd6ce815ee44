"""What a benchmark sends: a short sweep for one instance of each pool, or the plan's traffic for the whole fleet."""
