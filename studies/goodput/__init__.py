"""The search behind `--attain`: the most requests, or the fewest GPUs, with a share of them within the SLOs.

No bound says how a layout treats its slowest requests, so every step is a replay:

1. `trials` tries single pools in short replays, starting from the sweep's best fleets.
2. `counts` makes fleets of those pools.
3. `finals` replays the leading pools and fleets at length, and confirms the winner with a fresh seed.
"""

from studies.goodput.goal import Goal
from studies.goodput.search import best_goodput
