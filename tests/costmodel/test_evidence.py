"""Intervals and warnings follow the nearest kind of layout that was measured."""

import math

import numpy as np
import pytest

from costmodel import catalog
from costmodel.calibration.evidence import centred, kinds, sites, trust
from costmodel.calibration.profile import Centre, ErrorSizes, Profile
from costmodel.candidates import Candidates
from costmodel.system import System

SIZES = ErrorSizes(model=0.2, other_system=0.1, other_fabric=0.1, other_path=0.3, size_doubling=0.1, known_error=1)
V3 = System(catalog.model("deepseek-v3"), catalog.gpu("h800"), catalog.engine("sglang"), "decode", Profile())


def layout(gpus=32, ep=None):
    return Candidates(np.array([gpus], float), np.array([ep or gpus], float))


def measured_once(error=0.0):
    [kind] = kinds(V3, layout())
    return V3.replace(
        profile=Profile(
            evidence=(kind.replace(error=error),),
            error_sizes=SIZES,
            centre=Centre(caution=1, decode=0.1, across_nics=0.2),
        )
    )


def deviation(system, c):
    [trusted] = trust(system, c)
    return math.sqrt(sites(system, c).variances(SIZES).sum()), " ".join(trusted.reasons)


def test_a_name_changes_nothing():
    system = measured_once()
    renamed = system.replace(model=system.model.replace(name="mine"), gpu=catalog.gpu("h100").replace(name="ours"))
    assert deviation(renamed, layout()) == (pytest.approx(0.2), "")


@pytest.mark.parametrize(
    ("changes", "c", "variance", "words"),
    [
        ({"model": catalog.model("qwen3-235b-a22b")}, layout(), 0.01, "family"),
        ({"gpu": catalog.gpu("b200")}, layout(), 0.01, "(not blackwell)"),
        ({"engine": catalog.engine("vllm")}, layout(), 0.01, "(not vllm)"),
        ({"gpu": catalog.gpu("h800").on("efa")}, layout(), 0.01, "(not efa with uccl)"),
        ({}, layout(128), 0.02, "(not 128)"),
        ({}, layout(32, ep=1), 0.1, "(not attention DP over tensor-parallel experts)"),
    ],
)
def test_each_difference_widens_the_interval_and_is_named(changes, c, variance, words):
    width, reasons = deviation(measured_once().replace(**changes), c)
    assert width == pytest.approx(math.sqrt(0.04 + variance))
    assert words in reasons


def test_a_known_miss_is_said_and_widens_the_interval():
    width, reasons = deviation(measured_once(error=math.log(1.4)), layout())
    assert "40% too fast" in reasons
    assert width == pytest.approx(math.hypot(0.2, math.log(1.4)))


def test_an_unmeasured_layout_is_slowed_by_the_deviation_that_it_adds():
    system = measured_once()
    assert centred(system, layout()).caution == 1
    assert centred(system.replace(model=catalog.model("qwen3-235b-a22b")), layout()).caution == 1
    [caution] = centred(system, layout(32, ep=1)).caution
    assert math.log(caution) == pytest.approx(deviation(system, layout(32, ep=1))[0] - 0.2)


def test_gpt_oss_at_ep128_does_not_count_as_measured():
    system = System(
        catalog.model("gpt-oss-120b"), catalog.gpu("h200"), catalog.engine("vllm"), "decode", catalog.profile()
    )
    assert "(not gpt-oss" in deviation(system, layout(128))[1]


def test_an_ordinary_cluster_is_slower_and_more_so_across_nics():
    paces = [centred(measured_once(), layout(gpus)).pace[0] for gpus in (8, 32)]
    assert np.log(paces) == pytest.approx([0.1, 0.3])
