"""A discrete-event run of requests through a fleet's instances."""

from studies.replay.caches import Reuse
from studies.replay.steady import Steady
from studies.replay.traffic import Scale, Traffic
