"""The work behind the commands and the Python functions, one module for each."""
