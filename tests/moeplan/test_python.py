"""The Python functions give what their commands print, and show themselves briefly."""

import inspect
import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import moeplan
from costmodel import catalog

SMALL = {"slo": "20tps", "model": "qwen3-30b-a3b", "gpu": "h200", "mode": "aggregated"}
FLAGS = " ".join(f"--{name} {value}" for name, value in SMALL.items())
ROWS = pl.DataFrame({"gpu": "h200", "gpus": 32, "batch_per_gpu": [8, 32, 128], "tpot_ms": [31.5, 45.5, 92.5]})
DAY = pl.DataFrame({"start_s": [0, 600], "requests": [1000, 9000]})
CALLS = {
    f"compare {FLAGS} --gpus 2 --gpu h100,h200 --price 2,9": lambda plan: moeplan.compare(
        plan.problem, gpu=["h100", "h200"], price={"h200": 9, "h100": 2}
    ),
    "replay plan --requests 300 --no-search": lambda plan: moeplan.replay(plan, requests=300, search=False),
    "export plan --target slurm --account ml": lambda plan: moeplan.export(plan, target="slurm", account="ml"),
    "validate rows.csv --model kimi-k2": lambda plan: moeplan.validate(ROWS, model="kimi-k2"),
    "calibrate rows.csv": lambda plan: moeplan.calibrate([ROWS]),
    f"schedule day.csv {FLAGS}": lambda plan: moeplan.schedule(DAY, config=moeplan.Problem(**SMALL, gpus=2)),
}


@pytest.fixture(scope="module")
def plan():
    return moeplan.optimize(moeplan.Problem(**SMALL, gpus=2))


def names_in(folder):
    return sorted(path.relative_to(folder) for path in Path(folder).rglob("*"))


@pytest.mark.parametrize("command", CALLS, ids=lambda command: command.split()[0])
def test_a_function_gives_what_its_command_prints_and_writes(cli, plan, capsys, command):
    plan.save("plan")
    ROWS.write_csv("rows.csv")
    DAY.write_csv("day.csv")
    result = CALLS[command](plan)
    assert capsys.readouterr().out == ""
    assert not Path("moeplan-out").exists()
    document = json.loads(cli(*command.split(), "--json").stdout)
    assert json.loads(result.to_json()) == document
    for name, value in document.items():
        attribute = getattr(result, name)
        if isinstance(attribute, pl.DataFrame):
            assert len(attribute) == len(value)
    result.save("saved")
    assert names_in("saved") == names_in("moeplan-out")
    assert re.fullmatch(rf"<{type(result).__name__}: .{{10,120}}>", repr(result))


def test_a_plan_is_one_line_and_a_table_in_a_notebook(plan):
    assert len(repr(plan)) < 200
    assert f"{plan.tok_s:,.0f} tok/s" in str(plan)
    assert plan._repr_html_().count("<tr>") == 1 + len(plan.pools)
    named = plan.replace(problem=plan.problem.replace(model=plan.problem.model_spec().replace(name="<script>")))
    assert "<script>" not in named._repr_html_()


def test_a_calibration_is_used_without_a_file(tmp_path):
    calibration = moeplan.calibrate(ROWS)
    calibration.save(tmp_path)
    assert moeplan.estimate(ROWS, calibration=calibration).equals(moeplan.estimate(ROWS, calibration=tmp_path))
    before, after = (
        moeplan.validate(ROWS, calibration=profile).groups["mean_error"][0] for profile in (None, calibration)
    )
    assert after < before
    assert moeplan.optimize(moeplan.Problem(**SMALL, gpus=2, calibration=calibration)).problem.calibration.own_rows == 3


def test_cross_validation_needs_no_progress_callback():
    rows = pl.concat([ROWS, ROWS.with_columns(gpu=pl.lit("h800"))])
    assert moeplan.validate(rows, leave_out="gpu").left_out == "gpu"


def test_a_frame_of_fleets_is_validated():
    sizes = {"prefill_instances": 1, "prefill_gpus": 16, "decode_instances": 1, "decode_gpus": 32}
    fleets = pl.DataFrame(sizes | {"concurrency": [256, 512], "output_tok_s": [5000, 8000]})
    assert moeplan.validate(fleets, gpu="h200").groups["rows"].sum() == 2


def test_a_frames_misnamed_column_is_reported():
    with pytest.warns(moeplan.InputWarning, match="'GPU'. Did you mean 'gpu'"):
        moeplan.estimate(ROWS.rename({"gpu": "GPU"}))


def test_a_running_placement_gives_its_topology():
    loads = np.random.default_rng(0).lognormal(size=(2, 2, 16))
    running = moeplan.place(loads[0], gpus=4, redundant=4, nodes=2, groups=4, dispatch="nearest", time_limit=0)
    assert moeplan.place(loads[1], start=running, time_limit=0).topology == running.topology
    with pytest.raises(moeplan.InputError, match="--gpus"):
        moeplan.place(loads[1], start=running.slots)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda plan: moeplan.replay(plan.problem), "what `optimize` returned"),
        (lambda plan: moeplan.replay(plan, requests=1.5), "whole number"),
        (lambda plan: moeplan.replay(plan, seed=-1), "seed"),
        (lambda plan: moeplan.replay(plan, scale_trace="rates"), "scale_trace is 'rates'"),
        (lambda plan: moeplan.export(plan, target="k8s"), "unknown target"),
        (lambda plan: moeplan.compare(plan.problem, gpu=[]), "0 cases"),
        (lambda plan: moeplan.validate(ROWS.to_dicts()), "polars frame"),
        (lambda plan: moeplan.calibrate(ROWS, plan=plan, gpus=8), "drop --gpus"),
    ],
)
def test_bad_arguments_are_input_errors(plan, call, message):
    with pytest.raises(moeplan.InputError, match=message):
        call(plan)


MISSPELT = {  # for each exported function: a keyword of its signature, and one of its `**` if it has any
    "Problem": {"demnad": "demand"},
    "audit": {"metrcs": "metrics", "gpuu": "gpu"},
    "calibrate": {"from_scrach": "from_scratch", "modle": "model"},
    "compare": {"lower_precison": "lower_precision", "sloo": "slo"},
    "estimate": {"calibraton": "calibration"},
    "export": {"targt": "target", "acount": "account"},
    "load_plan": {"pth": "path"},
    "optimize": {"progres": "progress"},
    "pick": {"choise": "choice"},
    "place": {"redundent": "redundant"},
    "replay": {"request": "requests"},
    "schedule": {"peek": "peak", "head_room": "headroom"},
    "tune": {"result": "results", "benchmark": "benchmarks", "tfft": "ttft"},
    "validate": {"leaveout": "leave_out", "modle": "model"},
}


@pytest.mark.parametrize("name", ["Problem", *(n for n in moeplan.__all__ if inspect.isfunction(getattr(moeplan, n)))])
def test_a_wrong_keyword_is_named_with_its_near_miss_before_any_other_fault(name):
    for wrong, right in MISSPELT[name].items():
        with pytest.raises(moeplan.InputError, match=f"^unknown option '{wrong}'. Did you mean '{right}'"):
            getattr(moeplan, name)(**{wrong: None})


def test_a_model_without_a_known_checkpoint_exports_and_asks_for_one():
    model = catalog.model("qwen3-30b-a3b").replace(name="mine", hf_ids=(), aliases=())
    result = moeplan.export(moeplan.optimize(moeplan.Problem(slo="20tps", gpus=1, model=model)))
    assert result.model_path is None and any("--model-path" in note for note in result.notes)
