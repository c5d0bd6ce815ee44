"""Intervals and warnings follow the nearest kind of layout that was measured."""

import math

import numpy as np
import pytest

from costmodel import catalog
from costmodel.calibration.evidence import NEW_CLUSTER, interval_factor, kinds, trust, with_caution
from costmodel.calibration.profile import Profile, Widths
from costmodel.candidates import Candidates
from costmodel.system import System

WIDTHS = Widths(layout={NEW_CLUSTER: 0.2}, model=0.1, gpu=0.1, engine=0.1, fabric=0.1, path=0.3, ep_doubling=0.1)
V3 = System(catalog.model("deepseek-v3"), catalog.gpu("h800"), catalog.engine("sglang"), "decode", Profile())


def layout(gpus=32, ep=None):
    return Candidates(np.array([gpus], float), np.array([ep or gpus], float))


def measured_once(error=0.0):
    [kind] = kinds(V3, layout())
    return V3.replace(profile=Profile(evidence=(kind.replace(error=error),), widths=WIDTHS))


def half_width(system, c):
    [trusted] = trust(system, c)
    return math.log(interval_factor(system, trusted)), " ".join(trusted.reasons)


def test_a_name_changes_nothing():
    system = measured_once()
    renamed = system.replace(model=system.model.replace(name="mine"), gpu=catalog.gpu("h100").replace(name="ours"))
    assert half_width(renamed, layout()) == (pytest.approx(0.2), "")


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
    width, reasons = half_width(measured_once().replace(**changes), c)
    assert width == pytest.approx(math.sqrt(0.04 + variance))
    assert words in reasons


def test_a_known_miss_is_said_and_widens_the_interval():
    width, reasons = half_width(measured_once(error=math.log(1.4)), layout())
    assert "40% too fast" in reasons
    assert width == pytest.approx(math.hypot(0.2, math.log(1.4)))


def test_an_unmeasured_layout_competes_on_the_low_end_of_its_interval():
    system = measured_once()
    assert with_caution(system, layout()).caution == 1
    assert with_caution(system.replace(model=catalog.model("qwen3-235b-a22b")), layout()).caution == 1
    [caution] = with_caution(system, layout(32, ep=1)).caution
    assert math.log(caution) == pytest.approx(half_width(system, layout(32, ep=1))[0] - 0.2)


def test_gpt_oss_at_ep128_does_not_count_as_measured():
    system = System(
        catalog.model("gpt-oss-120b"), catalog.gpu("h200"), catalog.engine("vllm"), "decode", catalog.profile()
    )
    assert "(not gpt-oss" in half_width(system, layout(128))[1]
