"""`tune`: asks for benchmarks, takes their results, and plans again."""
