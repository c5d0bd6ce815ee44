"""Reads recorded expert loads. `reader` opens the files, `shapes` says what an array holds, and `counts` checks it."""
