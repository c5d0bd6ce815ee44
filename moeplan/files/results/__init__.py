"""Reads the results of serving benchmarks. Each client's are put in the terms of vLLM's."""
