"""Reads the traffic and the speed of a running deployment from its metrics."""
