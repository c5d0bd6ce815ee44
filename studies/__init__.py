"""Questions that take many runs of the optimizer or the cost model."""
