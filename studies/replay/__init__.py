"""A discrete-event run of requests through a fleet's instances."""
