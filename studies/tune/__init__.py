"""Chooses benchmarks, and learns from their results."""
