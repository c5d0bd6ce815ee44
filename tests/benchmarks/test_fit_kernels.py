"""The kernel fit recovers known coefficients from timings that are computed here, without the cost model."""

import importlib
import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from costmodel import catalog

BF16_FLOPS, FP8_FLOPS, HBM = 989e12, 1979e12, 3.35e12  # H100


@pytest.fixture
def kernel_fit(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return SimpleNamespace(
        **{name: importlib.import_module(f"kernel_fit.{name}") for name in ("forms", "solve", "timings")}
    )


def grid(**axes):
    return dict(zip(axes, np.array(list(itertools.product(*axes.values())), dtype=float).T, strict=True))


def gemm(t0_us, compute, memory, p, a):
    rows = grid(m=4 ** np.arange(8), n=[256, 1024, 4096, 16384], k=[256, 1024, 4096, 16384])
    m, n, k = rows.values()
    compute_us = 2e6 * np.maximum(m, 64) * n * k / (BF16_FLOPS * compute)
    memory_us = 2e6 * (n * k + m * k + m * n) / (HBM * memory)
    return rows | {"dtype": "bf16"}, t0_us + (compute_us**p + memory_us**p + (a * k / 1000) ** p) ** (1 / p)


def masked_experts(t0_us, compute, memory, p, a):
    rows = grid(
        local_experts=[1, 4, 32], rows_per_expert=4 ** np.arange(6), hidden=[2048, 7168], intermediate=[256, 2048]
    )
    experts, each, hidden, width = rows.values()
    weights = 3 * experts * hidden * width
    compute_us = 2e6 * weights * np.maximum(each + 16, 32) / (FP8_FLOPS * compute)
    memory_us = 1e6 * weights / (HBM * memory)
    traffic_us = 1e6 * experts * each * (3.03125 * hidden + 5.03125 * width) / HBM
    labels = {"dtype": "fp8", "phase": "decode", "input_tokens": 0}
    return rows | labels, t0_us + (compute_us**p + memory_us**p) ** (1 / p) + a * traffic_us


def reduce(reduce_us, reduce_a, reduce_gb_s):
    rows = grid(gpus=[2, 4, 8], bytes=2 ** np.arange(10, 30))
    wire_us = 2 * rows["bytes"] * (1 - 1 / rows["gpus"]) / (reduce_gb_s * 1e3)
    return rows, reduce_us + wire_us + reduce_a * np.sqrt(wire_us)


def fit(kernel_fit, folder, family, rows, time_us, free):
    table = pl.DataFrame(rows | {"gpu": "H100", "source": "aic:sglang", "time_us": time_us})
    table.write_csv(folder / f"{kernel_fit.timings.SOURCES[family].table}.csv")
    dtype = rows.get("dtype")
    return kernel_fit.solve.fit(family, dtype, {"h100": kernel_fit.timings.read(folder, family, dtype)}, free, {})


@pytest.mark.parametrize(
    ("timed", "known"),
    [
        (gemm, {"t0_us": 4.0, "compute": 0.75, "memory": 0.85, "p": 1.7, "a": 0.7}),
        (masked_experts, {"t0_us": 22.0, "compute": 0.7, "memory": 0.8, "p": 2.6, "a": 2.5}),
        (reduce, {"reduce_us": 3.0, "reduce_a": 1.6, "reduce_gb_s": 300.0}),
    ],
)
def test_known_coefficients_are_recovered_despite_outliers(kernel_fit, tmp_path, timed, known):
    rows, time_us = timed(**known)
    time_us *= np.random.default_rng(0).lognormal(0, 0.005, len(time_us))
    time_us[5::29] *= 5
    found = fit(kernel_fit, tmp_path, timed.__name__, rows, time_us, list(known))
    assert found.values == pytest.approx(known, rel=0.05)
    assert len(found.errors) == len(time_us)
    assert np.median(found.errors) < 0.02


def test_a_value_that_no_timing_depends_on_is_refused(kernel_fit, tmp_path):
    known = {"reduce_us": 3.0, "reduce_a": 1.6, "reduce_gb_s": 300.0}
    with pytest.raises(ValueError, match="do not determine sm_gb_s"):
        fit(kernel_fit, tmp_path, "reduce", *reduce(**known), [*known, "sm_gb_s"])


@pytest.mark.parametrize("mode", ["low_latency", "normal"])
def test_an_all_to_alls_fixed_cost_adds_to_its_time(kernel_fit, mode):
    rows = grid(tokens_per_gpu=[16, 128], hidden=[7168], ep=[8], sms=[20]) | {"way": np.array(["dispatch", "combine"])}

    def time_us(fixed_us):
        values = {f"{mode}_us": fixed_us, f"{mode}_gb_s": 200.0, "sm_gb_s": 15.0}
        return kernel_fit.forms.time_us(kernel_fit.forms.Kernel(mode, None, catalog.gpu("h100"), values), rows)

    assert time_us(30.0) - time_us(10.0) == pytest.approx([20, 20])
