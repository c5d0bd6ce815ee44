import csv
import json
import subprocess
from pathlib import Path

import polars as pl
import pytest

import moeplan

SMALL = {"model": "qwen3-30b-a3b", "gpu": "h200", "gpus": 16, "slo": "60tps", "input_len": 4000, "output_len": 500}


@pytest.fixture(autouse=True)
def quickly(without_fronts):
    pass


class Cluster:
    """Measures what moeplan predicts before any tuning, `slowdown` times slower."""

    def __init__(self, slowdown=1.0):
        self.slowdown = slowdown if callable(slowdown) else lambda row: slowdown
        self.asked = []

    def rows(self, folder):
        with (Path(folder) / "points.csv").open() as file:
            rows = list(csv.DictReader(file))
        scores = moeplan.estimate(pl.read_csv(Path(folder) / "points.csv")).iter_rows(named=True)
        for row, score in zip(rows, scores, strict=True):
            assert not score["error"], score["error"]
            slowdown = self.slowdown(row)
            row["tok_s_per_gpu"] = score["tok_s_per_gpu"] / slowdown
            row["tpot_ms"] = score["tpot_ms"] * slowdown if score["tpot_ms"] else None
        return rows

    @staticmethod
    def write(path, rows):
        with Path(path).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        return path

    def __call__(self, folder):
        rows = self.rows(folder)
        self.asked.append(rows)
        self.write(Path(folder) / "measured.csv", rows)


@pytest.fixture
def cluster():
    return Cluster


@pytest.fixture
def problem():
    """Its plan is disaggregated, with instances of one to four GPUs."""
    return moeplan.Problem(**SMALL, mode="disaggregated", max_instance_gpus=4)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "tuned out"


@pytest.fixture
def client_result():
    """What SGLang's client writes for each run of a benchmark's script, if the server is as predicted."""

    def write(tuning, path, **changes):
        benchmark = tuning.benchmarks[-1]
        script = (Path(benchmark.folder) / "launch/benchmark.sh").read_text()
        tags = [line.split()[1] for line in script.splitlines() if line.startswith("run moeplan:alone")]
        lines = []
        for number, (tag, row) in enumerate(zip(tags, benchmark.rows, strict=True)):
            prompts = int(tag.split("prompts=")[1].split(":")[0])
            tok_s = row["predicted"]["tok_s_per_gpu"] * row["gpus"]
            tokens = row["output_len"] if row["phase"] != "prefill" else row["input_len"] * (1 - row["cache_hit"])
            run = {"tag": f"{tag}{number}", "completed": prompts, "duration": prompts * tokens / tok_s}
            run |= {"concurrency": row["concurrency"], "mean_tpot_ms": row["predicted"]["tpot_ms"] or 0}
            run |= {"input_len": row["input_len"], "output_len": row["output_len"]} | changes
            run["completed"] = round(run["completed"] * run.pop("share_completed", 1))
            run |= {f"total_{side}_tokens": run.pop(f"{side}_len") * run["completed"] for side in ("input", "output")}
            lines.append(json.dumps(run))
        path.write_text("\n".join(lines))
        return path

    return write


@pytest.fixture
def isolated():
    """Runs a command with no network but loopback."""
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("there is no network namespace (`unshare -rn`)")
    return lambda *command, **options: subprocess.Popen(["unshare", "-rn", *command], text=True, **options)
