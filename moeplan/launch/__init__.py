"""From a plan to the files that start it: `engines` makes processes, and `render` writes them out."""
