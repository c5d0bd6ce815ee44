"""Turns a plan into the files that start it: `engines` makes processes, and `render` writes them out."""
