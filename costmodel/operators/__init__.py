"""The operators of a forward pass, each with its work and its time."""
