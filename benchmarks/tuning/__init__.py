"""The parts of tune.py: measured tables, and simulated clusters."""
