"""What programs may rely on: options, JSON fields, CSV columns and Python names.

`tests/samples/surface-v1.txt` lists those of the first release, one fact to a line. Later releases may only add facts.
"""

import inspect
import json
from pathlib import Path

import click
import numpy as np
import polars as pl
import pytest

import moeplan
from moeplan.cli import main

RELEASED = (Path(__file__).parents[1] / "samples" / "surface-v1.txt").read_text().splitlines()
SMALL = "--slo 20tps --model qwen3-30b-a3b --gpu h200"
POINTS = "id,gpus,batch_per_gpu,tpot_ms\na,32,16,30\nb,72,64,45\n"
RUNS = [
    f"optimize {SMALL} --demand 40 --ttft 2s --price 2 --mode disaggregated --out plan",
    f"compare {SMALL},a100 --gpus 1",
    "compare --slo 20tps --gpu h200,a100 --gpus 8 --mode aggregated",
    "estimate --gpus 32 --batch-per-gpu 8",
    "estimate --gpus 8 --batch-per-gpu 8 --phase aggregated",
    "estimate --points rows.csv",
    "place loads.npy --gpus 4 --redundant 4 --time-limit 0 --out placed",
    "place later.npy --from placed/placement.json --time-limit 0",
    "replay plan --requests 500 --no-search",
    "export plan",
    "report plan",
    "validate rows.csv",
    "calibrate rows.csv",
    "reproduce hardware",
    "list models",
    "list gpus",
    "list engines",
]


def option_facts():
    for name in main.list_commands(None):
        command = main.get_command(None, name)
        required = sum(parameter.required for parameter in command.params)
        yield f"option {name}: {required} required"
        for parameter in command.params:
            if isinstance(parameter, click.Argument):
                yield f"option {name}: an argument, nargs {parameter.nargs}"
                continue
            for flag in parameter.opts + parameter.secondary_opts:
                kind = "switch" if parameter.is_flag else "repeatable" if parameter.multiple else "value"
                default = parameter.default if isinstance(parameter.default, int | float | str) else None
                yield f"option {name} {flag}: {kind}, default {default}"
                yield from (f"option {name} {flag}: takes {c}" for c in getattr(parameter.type, "choices", ()))


def field_facts(value, path):
    """Every field that is not null, with its JSON type. Coefficients and widths are data, not fields."""
    if isinstance(value, dict) and not path.endswith((".coefficients", ".widths.layout")):
        for key, child in value.items():
            yield f"{path}.{key}"
            yield from field_facts(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from field_facts(child, f"{path}[]")
    elif value is not None:
        yield f"{path}: {type(value).__name__}"


def output_facts(cli):
    Path("rows.csv").write_text(POINTS)
    for seed, name in enumerate(["loads.npy", "later.npy"]):
        np.save(name, np.random.default_rng(seed).integers(1, 99, (2, 16)))
    for run in RUNS:
        document = json.loads(cli(*run.split(), "--json").stdout)
        for plan in document.get("plans", []):  # their fields are those of `optimize`
            plan.update(dict.fromkeys(["problem", "explanation", "front", "pools"]))
        yield from field_facts(document, f"output {run.split()[0]}")
    for path in [Path("plan/front.csv"), Path("moeplan-out/validation.csv")]:
        columns = path.read_text().splitlines()[0].split(",")
        yield from (f"output {path.name}: column {number} is {name}" for number, name in enumerate(columns))


def python_facts():
    for name in moeplan.__all__:
        value = getattr(moeplan, name)
        yield f"python {name}"
        if inspect.isfunction(value):
            yield from parameter_facts(name, value)
        elif isinstance(value, type) and issubclass(value, Exception):
            yield from (f"python {name} is a {base.__name__}" for base in value.__mro__[1:])
    for name, field in moeplan.Problem.model_fields.items():
        yield f"python Problem({name}={'required' if field.is_required() else repr(field.default)})"

    plan = moeplan.load_plan(Path(__file__).parents[1] / "samples" / "plan-v1")
    pool = plan.pools[0]
    objects = {"Plan": plan, "Problem": plan.problem, "Placement": plan.placement(pool), "Plan.pools[]": pool}
    for name, instance in objects.items():
        for attribute in dir(instance):
            if not attribute.startswith(("_", "model_")):
                yield f"python {name}.{attribute}"
    for name, method in [("Plan", "save"), ("Plan", "placement"), ("Plan", "to_json"), ("Placement", "save")]:
        yield from parameter_facts(f"{name}.{method}", getattr(objects[name], method))
    yield f"python Plan.pools[].phase is a {type(pool.phase).__name__}"
    yield from (f"python Plan.front has {column}" for column in plan.front.columns)
    scores = moeplan.estimate(pl.DataFrame({"gpus": [32], "batch_per_gpu": [8]}))
    yield from (f"python estimate gives {column}: {dtype}" for column, dtype in scores.schema.items())


def parameter_facts(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else f"position {position}"
        default = "required" if parameter.default is parameter.empty else repr(parameter.default)
        for own in (default, "required"):  # a parameter may gain a default
            yield f"python {name}({parameter.name}={own}): {place}"


def lost(kind, facts):
    released = [line for line in RELEASED if line.startswith(kind)]
    assert released
    return sorted(set(released) - set(facts))


def test_released_options_remain():
    assert lost("option", option_facts()) == []


def test_released_json_fields_and_csv_columns_remain(cli):
    assert lost("output", output_facts(cli)) == []


def test_released_python_names_remain():
    assert lost("python", python_facts()) == []


@pytest.mark.parametrize("phase", ["prefill", "decode", "aggregated"])
def test_released_pins_remain(phase):
    names = "instances gpus ep dp attention_tp redundant_experts node_limited microbatches comm_sms"
    own = {"prefill": ["tokens_per_gpu"], "decode": ["batch_per_gpu", "draft_tokens"]}
    pins = [f"{phase}.{name}=1" for name in names.split() + own.get(phase, own["prefill"] + own["decode"])]
    assert moeplan.Problem(slo="20tps", gpus=8, pin=pins).pin == tuple(sorted(pins))
