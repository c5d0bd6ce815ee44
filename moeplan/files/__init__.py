"""Reads the files that users bring from other programs, and writes output safely."""
