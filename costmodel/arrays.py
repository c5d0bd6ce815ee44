"""The types of arrays. Unless a docstring names other axes, an array has one entry for each candidate."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

# What all candidates share stays a single number, which saves the arithmetic on an array.
Values = Floats | float
Condition = Flags | bool


def one(values: Values) -> float:
    """The value of a single candidate."""
    return float(np.asarray(values).item())
