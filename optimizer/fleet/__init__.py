"""How many instances of each option to run, and on which nodes."""
