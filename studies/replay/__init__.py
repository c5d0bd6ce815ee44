"""A discrete-event run of requests through a fleet's instances."""

from studies.replay.steady import Steady
from studies.replay.traffic import Scale, Traffic, mean_rate
