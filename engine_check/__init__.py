"""Puts exported plans through the engines' own code, without a GPU. See docs/engine-check.md."""
