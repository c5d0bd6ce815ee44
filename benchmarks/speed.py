"""Time and memory of the headline command, its scaling, and the cost model's rate: python benchmarks/speed.py"""

import compileall
import json
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import polars as pl
import timing

from constraints.check import passing
from costmodel.serving import CHUNK
from moeplan import Problem
from moeplan.documents import tasks
from optimizer.max_batch import chunks
from optimizer.space import Space
from optimizer.sweep import Sweep
from studies.front import CURVE_POINTS

PACKAGES = ("moeplan", "studies", "optimizer", "constraints", "costmodel")
QUESTIONS = (
    "--gpus 226",
    "--gpus 2260",
    "--gpus 100000",
    "--gpus 288 --gpu gb200",
    "--gpus 2304 --gpu gb200",
    "--gpus 226 --pin decode.instances=3",
    "--gpus 2260 --pin prefill.instances=20 --pin decode.instances=10",
    "--gpus 2304 --gpu gb200 --pin prefill.instances=100 --pin decode.instances=7,31 --survive 2",
)
PEER = (
    "cli default --model deepseek-ai/DeepSeek-V3 --isl 4383 --osl 1210 --prefix 2468 --tpot 50 --ttft 5000 "
    "--system h100_sxm --backend sglang --total-gpus 226"
)


def candidates_per_s(size: int = 2_000_000, probes: int = 1) -> float:
    """The headline problem's decode layouts, over and over at random batches: times, memory and the checks on both.

    Each layout is scored at `probes` batches in one pass, as the search does at 2 and the front at 8.
    """
    task = tasks.task(Problem(slo="20tps", gpus=226).resolved(), None)
    sweep = Sweep(Space(task, "decode"))
    count = size // probes
    layouts = sweep.candidates(np.resize(sweep.rows, count))
    batch = np.random.default_rng(0).integers(1, 256, (probes, count)).astype(float)
    start = time.perf_counter()
    for rows in chunks(count, min(CHUNK, 2 * CHUNK // probes)):
        passing(sweep.space.batcher.score(layouts[rows], batch[:, rows], task.slo).checks, batch[:, rows].shape)
    return size / (time.perf_counter() - start)


def points_s(size: int = 100_000) -> float:
    """`estimate --points` on random rows of every phase."""
    choices = {
        "gpu": ["h200", "b200", "h800"],
        "phase": ["decode", "prefill", "aggregated"],
        "gpus": [8, 16, 32, 72, 144],
    }
    choices |= {"batch_per_gpu": range(1, 256), "input_len": range(500, 9000), "output_len": range(100, 2000)}
    rng = np.random.default_rng(0)
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        pl.DataFrame({name: rng.choice(values, size) for name, values in choices.items()}).write_csv(file.name)
        return timing.moeplan(f"estimate --points {file.name} --json", 1).seconds


def show(name: str, run: timing.Run) -> None:
    plan = json.loads(run.output)
    click.echo(
        f"{run.seconds:5.2f} s, {run.peak_mb:3.0f} MB, {len(plan['front'])} front points, "
        f"gap {plan['optimality_gap']:.2%}, {plan['tok_s']:,.0f} tok/s: {name}"
    )


@click.command(help=__doc__)
@click.option("--aiconfigurator", type=click.Path(exists=True, path_type=Path), help="Its executable.")
def main(aiconfigurator: Path | None) -> None:
    for package in PACKAGES:  # as pip does when it installs us, or the peer
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    click.echo(f"--help: {timing.moeplan('--help', 5).seconds:.2f} s")
    for probes in (1, 2, CURVE_POINTS):
        click.echo(
            f"Decode candidates per second on one core, {probes} a layout: {candidates_per_s(probes=probes):,.0f}"
        )
    click.echo(f"estimate --points, 100,000 rows: {points_s():.1f} s")
    for options in QUESTIONS:
        show(options, timing.moeplan(f"optimize --slo 20tps {options} --json", 5))
    if aiconfigurator:
        same = "optimize --slo 20tps --ttft 5s --gpus 226 --gpu h100 --json"
        before = [timing.moeplan(same, 1) for _ in range(4)]  # on both sides, since a shared machine's pace drifts
        peer = timing.run(aiconfigurator.absolute(), *PEER.split())
        ours = sorted([*before, *(timing.moeplan(same, 1) for _ in range(5))])[4]
        show("H100", ours)
        show("H100, exhaustive", timing.moeplan(f"{same} --search exhaustive", 1))
        click.echo(f"aiconfigurator: {peer.seconds:.1f} s, {peer.peak_mb:.0f} MB; {peer.seconds / ours.seconds:.1f} x")
        click.echo("\n".join(line for line in peer.output.splitlines() if "Best" in line or "Per-" in line))


if __name__ == "__main__":
    main()
