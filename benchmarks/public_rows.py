"""The public measurements that the shipped profile is fitted on."""

import warnings
from pathlib import Path

from moeplan.api.measurements import read_measurements
from studies.calibration.data import Data

# The tables have no column for it: InferenceX draws its lengths at random, and the others fix theirs.
ARRIVALS = {
    "serving/inferencex.csv": "staggered",
    "serving/published.csv": "waves",
    "field/instances.csv": "waves",
    "field/fleets.csv": None,
}


def public_rows(folder: Path) -> Data:
    with warnings.catch_warnings(action="ignore"):  # about the rows with an open loop, which are left out
        tables = [read_measurements([folder / name], {"arrivals": arrivals}) for name, arrivals in ARRIVALS.items()]
    return Data([row for rows in tables for row in rows])
