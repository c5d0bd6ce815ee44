"""Fitting the cost model to measurements, and checking it against others."""
