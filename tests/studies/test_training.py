"""The fit from scratch, on synthetic rows."""

import numpy as np

from costmodel.calibration.profile import Profile
from moeplan.api.rows import as_points
from studies.calibration.data import Data
from studies.calibration.training import Trainer


def trained(models, truth):
    rows = [
        {"model": model, "gpu": "h200", "gpus": gpus, "batch_per_gpu": batch, "context": 20_000, "tpot_ms": 1}
        for model in models
        for gpus in (16, 32, 64)
        for batch in (2, 8, 32, 64)
    ]
    points = [point for _, point in as_points(rows, measured=True)]
    times = Data(points).predict(Profile(coefficients=truth))
    data = Data([point.replace(tpot_ms=time) for point, time in zip(points, times, strict=True)])
    profile = Trainer(data).train(np.ones(len(data), bool))
    return profile, data.batches[0].system.replace(profile=profile).parameters


def test_a_timed_kernel_stays_near_its_timing_whatever_the_rows_say():
    _, parameters = trained(["deepseek-v3", "kimi-k2"], {"attention_memory": 2.0, "decode_attention_compute": 2.0})
    assert 1.05 < max(parameters.attention_memory, parameters.decode_attention_compute) < 1.22


def test_no_coefficient_stands_for_one_model():
    profile, _ = trained(["deepseek-v3", "kimi-k2", "qwen3-235b-a22b-fp8"], {"small_latency@gqa": 5.0})
    assert profile.coefficients
    assert not [name for name in profile.coefficients if "gqa" in name.partition("@")[2]]
