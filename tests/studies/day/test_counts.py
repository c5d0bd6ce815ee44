import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from studies.day.counts import Changes, cheapest_counts

GPUS = 4
WINDOW_S = 600


def cost(counts, changes):
    """In GPU-hours, for each row of counts."""
    steps = counts - np.roll(counts, 1, axis=-1)
    seconds = WINDOW_S * counts + changes.start_s * steps.clip(min=0) - changes.drain_s * steps.clip(max=0)
    return (GPUS * seconds / 3600 + changes.gpu_hours * abs(steps)).sum(axis=-1)


@settings(max_examples=100)
@given(
    st.lists(st.integers(1, 4), min_size=2, max_size=7),
    st.builds(Changes, st.sampled_from([0, 300, 600, 1500]), st.sampled_from([0, 0.4, 1e9]), st.sampled_from([0, 400])),
)
def test_no_counts_are_cheaper(needed, changes):
    every = np.array(list(itertools.product(*(range(least, 5) for least in needed))))
    counts = cheapest_counts(np.array(needed), GPUS, WINDOW_S, changes)
    assert (counts >= needed).all()
    assert cost(counts, changes) == pytest.approx(cost(every, changes).min())


def test_an_instance_stays_on_through_a_lull_that_is_shorter_than_its_start():
    needed = np.array([1, 3, 1, 1, 3, 1, 1, 1, 2, 1])
    assert cheapest_counts(needed, GPUS, WINDOW_S, Changes(0, 0)).tolist() == needed.tolist()
    assert cheapest_counts(needed, GPUS, WINDOW_S, Changes(1500, 0)).tolist() == [2, 3, 3, 3, 3, 1, 1, 1, 2, 2]
