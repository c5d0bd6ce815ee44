"""Measurements that lie far outside their interval, and what most often causes that."""

import numpy as np

from costmodel.errors import InputError
from studies.calibration.validation import Predictions

MOST_FASTER = 10  # times the predicted speed; past that, no hardware could have run it
FAR = 1.5  # times the distance to the end of the 80% interval
SLOWER = (
    "an old engine release, or CUDA graphs, FP8 kernels or the all-to-all library switched off",
    "another layout, precision or number of drafts than was given",
    "a cache too small for the concurrency, so that requests wait or are preempted",
    "a slow network, a throttled GPU, or a client that cannot keep up",
)
FASTER = (
    "prefix-cache hits, such as from sending the same prompts twice",
    "drafts, a lower precision or more GPUs than was given",
    "shorter requests than was given, or figures in another unit",
)


def refuse_impossible(before: Predictions) -> None:
    faster = np.exp(-before.too_fast) * (before.data.absolute & ~before.data.queued)
    if faster.max() > MOST_FASTER:
        raise InputError(
            f"row {before.data.points[faster.argmax()].id} is {faster.max():,.0f} times faster than predicted. "
            "Check its units, which are milliseconds and tokens a second per GPU, and its layout."
        )


def surprise(before: Predictions) -> str | None:
    """Describes the rows that lie far outside their interval, if any do.

    `before` holds predictions that had not seen these rows. A fleet's TTFT has no interval.
    """
    data = before.data
    errors = before.too_fast
    fast, slow = FAR * before.interval
    is_far = data.absolute & ~data.queued & ((errors < fast) | (errors > slow))
    if not is_far.any():
        return None
    worst = int(np.argmax(np.abs(errors) * is_far))
    is_slower = errors[worst] > 0
    far_rows = len(set(data.probe_of[is_far & ((errors > 0) == is_slower)]))
    expected = np.exp(np.abs(before.interval[int(is_slower), worst]))
    return (
        f"{far_rows:,} of {len(data.rows):,} measurements are far outside the 80% interval: up to "
        f"{np.exp(abs(errors[worst])):.1f} times {'slower' if is_slower else 'faster'} than predicted "
        f"({data.points[worst].id}), where {expected:.1f} times was its end. Check for "
        f"{'; '.join(SLOWER if is_slower else FASTER)}. "
        "They say less about other layouts and batches, whose intervals grow."
    )
