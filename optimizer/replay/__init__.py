"""A discrete-event run of requests through a deployment. Importing it imports Numba, which is slow."""

from optimizer.replay.attainment import Attainment
from optimizer.replay.simulation import Simulation, simulate
