"""Puts exported plans through the engines' own code, without a GPU. See docs/internals/engine-check.md."""
