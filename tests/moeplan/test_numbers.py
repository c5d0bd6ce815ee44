"""No numeric option takes NaN, infinity or a number that would overflow."""

import itertools
import json
from pathlib import Path

import click
import numpy as np
import pytest

from moeplan.cli import main

pytestmark = pytest.mark.usefixtures("without_fronts")

SMALL = "--slo 20tps --model qwen3-30b-a3b --gpu h200 --mode aggregated --max-instance-gpus 1 --search exhaustive"
INSTANCE = "estimate --gpus 8 --batch-per-gpu 4 --phase aggregated"
RUNS = [
    f"optimize {SMALL} --gpus 1",
    f"compare {SMALL} --gpus 1 --no-lower-precision",
    f"schedule day.csv {SMALL} --headroom 0",
    f"tune {SMALL} --gpus 1 --benchmarks 0",
    "audit serve.sh --gpu h200 --search exhaustive",
    INSTANCE,
    "place loads.npy --gpus 4 --nodes 2",
    "replay PLAN --trace trace.jsonl --requests 200 --no-search",
    "validate rows.csv",
    "calibrate rows.csv",
]
PLAN = Path(__file__).parents[1] / "samples" / "plan-v1"
BAD_VALUES = ["nan", "inf", "-inf", "1e308", "9" * 30]
ANY_SIZE = {"max_moves"}  # a huge limit is no limit


def numeric_options(command):
    """Without the hidden ones, which a command refuses at any value or does not use."""
    numbers = click.types.FloatParamType | click.types.IntParamType
    options = main.get_command(None, command).params
    numeric = [option for option in options if isinstance(option.type, numbers) or option.name == "price"]
    return [option.name for option in numeric if not option.hidden and option.name not in ANY_SIZE]


def assert_refused(cli, arguments, name, value):
    """The error must name the option and quote the value, so that a conflict with another option does not count."""
    flag = f"--{name.replace('_', '-')}"
    error = cli(*arguments, f"{flag}={value}", status=2).stderr.partition("Error: ")[2].replace(",", "")
    assert flag in error or name in error, error
    assert value in error or repr(float(value)) in error, error


@pytest.mark.parametrize("run", RUNS, ids=lambda run: " ".join(run.split()[:2]))
def test_every_numeric_option_refuses_with_its_name_and_the_value(cli, run):
    np.save("loads.npy", np.ones((2, 16)))
    request = {"input_length": 1024, "output_length": 10, "hash_ids": [1, 2]}
    Path("trace.jsonl").write_text("\n".join(json.dumps(request | {"timestamp": ms}) for ms in (0, 1000)))
    Path("day.csv").write_text("start_s,requests\n0,10\n600,20\n")
    Path("rows.csv").write_text("gpus,batch_per_gpu,tpot_ms\n32,16,30\n")
    Path("serve.sh").write_text("vllm serve Qwen/Qwen3-30B-A3B\n")
    arguments = [PLAN if word == "PLAN" else word for word in run.split()]
    cli(*arguments, "--json")  # so any refusal below is for the added option

    names = numeric_options(arguments[0])
    assert names
    for name, value in itertools.product(names, BAD_VALUES):
        assert_refused(cli, arguments, name, value)


@pytest.mark.parametrize("name", ["batch_per_gpu", "tokens_per_gpu"])
def test_the_batch_of_a_plans_pool_is_checked(cli, name):
    arguments = ["estimate", "--plan", PLAN]
    cli(*arguments, f"--{name.replace('_', '-')}", 64)
    for value in BAD_VALUES:
        assert_refused(cli, arguments, name, value)


@pytest.mark.parametrize("name", ["input_len", "output_len", "tokens_per_gpu"])
def test_a_size_too_small_to_divide_by_is_refused(cli, name):
    cli(*INSTANCE.split(), f"--{name.replace('_', '-')}", 512)
    assert_refused(cli, INSTANCE.split(), name, "1e-320")
