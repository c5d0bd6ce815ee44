"""Reads a deployment from the files that launch it. Nothing that is read is ever run."""
