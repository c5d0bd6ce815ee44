"""What a failed layout says about others."""

import numpy as np
import pytest

from costmodel import catalog
from costmodel.calibration.error import layout_of
from costmodel.calibration.failures import chance_of_running
from costmodel.calibration.profile import FailedRun, OwnRow
from costmodel.candidates import Candidates
from costmodel.system import System

SYSTEM = System(
    catalog.model("deepseek-v3"), catalog.gpu("h200"), catalog.engine("sglang"), "decode", catalog.profile()
)
SETTING = {"gpu": "h200", "engine": "sglang", "model": SYSTEM.model_key}


def wide(gpus, microbatches=2):
    return Candidates.stacked([Candidates(gpus, gpus, microbatches=microbatches)])


def chance(c, failed, ran=(), system=SYSTEM):
    failures = [FailedRun(**SETTING, layout=layout_of(run)[0].tolist()) for run in failed]
    rows = [OwnRow(**SETTING, decodes=True, layout=layout_of(run)[0].tolist(), load=(1, 1), error=0) for run in ran]
    return chance_of_running(system.replace(profile=system.profile.replace(failed=failures, own=rows)), c).item()


def test_the_more_a_layout_is_like_a_failed_one_the_less_likely_it_runs():
    others = [wide(64), wide(72), wide(32), wide(32, microbatches=1), wide(8, microbatches=1)]
    chances = [chance(c, [wide(64)]) for c in others]
    assert chances[0] == 0 and np.all(np.diff(chances) > 0)
    assert chance(wide(64), [wide(64)], system=SYSTEM.replace(phase="prefill")) == 1


def test_a_layout_that_ran_clears_its_traits():
    assert chance(wide(16), [wide(64)], ran=[wide(32)]) == pytest.approx(1)
    assert chance(wide(72), [wide(64)], ran=[wide(32)]) == pytest.approx(0.5)


def test_what_two_failures_share_takes_the_blame():
    failed, ran = [wide(64), wide(16)], [wide(32, microbatches=1)]
    assert chance(wide(32), failed, ran) < 0.25 and chance(wide(24, microbatches=1), failed, ran) == pytest.approx(1)
