"""No numeric option takes NaN, infinity or a number that would overflow."""

from pathlib import Path

import click
import numpy as np
import pytest

from moeplan.cli import main

SMALL = "--slo 20tps --model qwen3-30b-a3b --gpu h200"
RUNS = [
    f"optimize {SMALL} --gpus 2 --prefill-gpu h100 --prefill-gpus 2 --price 1 --prefill-price 1",
    f"compare {SMALL} --demand 2",
    f"schedule day.csv {SMALL}",
    "estimate --gpus 8 --batch-per-gpu 4 --phase aggregated",
    "estimate --plan PLAN",
    "place loads.npy --gpus 4",
    "replay PLAN",
    "validate rows.csv",
]
PLAN = Path(__file__).parents[1] / "samples" / "plan-v1"


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("value", ["nan", "inf", "-inf", "1e308", "9" * 30])
def test_every_numeric_option_refuses(cli, run, value):
    np.save("loads.npy", np.ones((2, 16)))
    Path("day.csv").write_text("start_s,requests\n0,10\n600,20\n")
    Path("rows.csv").write_text("gpus,batch_per_gpu,tpot_ms\n32,16,30\n")
    arguments = [PLAN if word == "PLAN" else word for word in run.split()]
    for option in main.get_command(None, arguments[0]).params:
        if isinstance(option.type, click.types.FloatParamType | click.types.IntParamType) or option.name == "price":
            assert "Error" in cli(*arguments, f"{option.opts[0]}={value}", status=2).stderr


@pytest.mark.parametrize("option", ["--input-len", "--output-len", "--tokens-per-gpu"])
def test_a_size_too_small_to_divide_by_is_refused(cli, option):
    cli("estimate", "--gpus", 8, "--batch-per-gpu", 4, "--phase", "aggregated", option, "1e-320", status=2)
