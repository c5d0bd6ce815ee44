"""Exports many kinds of plan, runs the scripts against stand-in launchers, and checks every flag that arrives.

    python benchmarks/flags.py FOLDER [WHEEL...]

FOLDER has sglang-flags.txt, sglang-0.5.10-flags.txt and vllm-flags.txt: the servers' long flags, one to a line. The
flags of other versions, routers and benchmark clients, and environment variables, are looked up in the source of the
WHEELs: sglang, vllm, sglang-router and vllm-router. What neither covers is listed as unchecked.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

import moeplan
from moeplan.api.export import LAUNCHERS, LaunchFiles, launch_files
from moeplan.cli.common import table

LISTS = {
    "sglang serve 1.0.1": "sglang-flags.txt",
    "sglang serve 0.5.10": "sglang-0.5.10-flags.txt",
    "vllm serve 0.35.0": "vllm-flags.txt",
}
# By a pattern for the program and its version: the wheel, and the files in it that name the flags.
SOURCES = {
    r"sglang serve (.*)": (r"sglang-\1-", "server_args.py|arg_groups/fields/"),
    r"sglang (?:bench_serving|server_traffic) (.*)": (r"sglang-\1-", "bench_serving.py|sglang/benchmark/"),
    r"sglang variables (.*)": (r"sglang-\1-", "sglang/srt/"),
    r"sgl-router (.*)": (r"sglang-\1-", "disaggregation_fixture.py|agentx_common.py"),  # it ships only as Rust source
    r"sglang launch_router .*": ("sglang_router-", "router_args.py"),
    r"vllm-router .*": ("vllm_router-", "router_args.py"),
    r"vllm bench .*": ("vllm-", "vllm/benchmarks/"),
    r"vllm variables .*": ("vllm-", "vllm/envs.py"),
}
PROGRAMS = ("sglang", "vllm", "trtllm-serve", "srun", "sgl-router", "vllm-router", "python3")
STAND_IN = """#!/bin/sh
printf '%s\\n' "${0##*/}" "$@"
env | grep -oE '^(SGLANG|VLLM|TRTLLM)_[A-Z_]+' || true
"""
SMALL = {"model": "qwen3-30b-a3b", "gpu": "h200"}
LONG = {"gpu": "h200", "mode": "disaggregated", "input_len": 36_000, "output_len": 1000, "cache_hit": 0.8}
CASES: list[dict[str, Any]] = [
    {"gpus": 226},
    {"gpus": 72, "gpu": "gb200", "expert_dtype": "nvfp4", "kv_dtype": "fp8", "mode": "disaggregated"},
    {"gpus": 64, "gpu": "mi355x", "mode": "disaggregated"},
    {"gpus": 16, "gpu": "h200", "mode": "aggregated", "input_len": 1000, "output_len": 1000},
    {"gpus": 16, "gpu": "h200", "pin": ["aggregated.attention_tp=16"]},
    {"gpus": 16, "gpu": "gb300", "pin": ["aggregated.attention_tp=8", "aggregated.gpus=16"]},
    {"gpus": 64, "gpu": "b200", "model": "kimi-k2.5", "kv_dtype": "fp4"},
    {"gpus": 8, "gpu": "h100", "model": "gpt-oss-120b"},
    {"gpus": 32, "gpu": "h20", "model": "qwen3-235b-a22b-fp8", "prefill_gpu": "h800", "prefill_gpus": 16},
    {"gpus": 8, **SMALL, "mode": "disaggregated", "max_instance_gpus": 2, "loads": True},
    {"gpus": 16, **SMALL, "pin": ["aggregated.gpus=8", "aggregated.ep=2"]},
    {"gpus": 32, **SMALL, "pin": ["prefill.ep=8", "prefill.tokens_per_gpu=32768", "decode.ep=16"], "loads": True},
    {"gpus": 16, **SMALL, "pin": ["prefill.microbatches=2", "prefill.tokens_per_gpu=256", "decode.microbatches=2"]},
    {"gpus": 16, **SMALL, "pin": ["decode.microbatches=2", "decode.batch_per_gpu=8", "decode.attention_tp=2"]},
    {"gpus": 32, **LONG, "pin": ["prefill.gpus=16", "prefill.pp=2"], "max_context": 131_072},
    {"gpus": 16, **LONG, "model": "deepseek-v3.2", "gpu": "b200", "pin": ["prefill.cp=8"]},
    {"gpus": 16, **LONG, "gpu": "b200", "pin": ["decode.attention_tp=8", "decode.cp=8"]},
    {
        "gpus": 16,
        **LONG,
        **SMALL,
        "draft_model": "/models/eagle3",
        "conversations": 500,
        "pin": ["decode.draft_tokens=2"],
    },
]


def plans(work: Path) -> Iterator[moeplan.Plan]:
    """The plan of each case on each engine that can run it."""
    loads = work / "loads.npy"
    np.save(loads, np.random.default_rng(0).lognormal(5, 0.65, (48, 128)))
    for engine in LAUNCHERS:
        for case in CASES:
            options = case | {"loads": loads if case.get("loads") else None}
            try:
                yield moeplan.optimize(moeplan.Problem(slo="20tps", engine=engine, search="exhaustive", **options))
            except moeplan.Infeasible:
                continue


def exports(plan: moeplan.Plan) -> list[LaunchFiles]:
    try:
        return [launch_files(plan, version, "/model") for version in plan.problem.engine_spec().versions]
    except moeplan.InputError as error:
        click.echo(f"Not exported: {error}", err=True)
        return []


def calls(export: LaunchFiles, work: Path) -> Iterator[list[str]]:
    """The program, arguments and engine variables of each pool's first and last node, the router and the benchmark."""
    export.save(work)
    launcher = export.launcher
    folder = work / "launch"
    (folder / "hosts.txt").write_text("".join(f"node{n}\n" for n in range(launcher.deployment.nodes)))
    runs = [["router.sh"], ["benchmark-fleet.sh"]]
    for service in launcher.deployment.services:
        last = 0 if launcher.leaders[service.name].mpi_wrapper else service.nodes - 1
        runs += [[f"{service.name}.sh", "0", str(rank)] for rank in {0, last}]
    env = {"PATH": f"{work / 'bin'}:{os.environ['PATH']}", "TMPDIR": str(work), "API_KEY": "key"}
    for run in runs:
        yield subprocess.check_output(["bash", *run], cwd=folder, env=env, text=True).splitlines()


def program_of(words: list[str]) -> str:
    if words[:2] == ["python3", "-c"]:
        return "vllm-router"
    if words[0] == "python3":
        return f"sglang {words[2].rpartition('.')[2]}"
    return " ".join(words[:2]) if words[0] in ("sglang", "vllm") else words[0]


def in_wheel(program: str, wheels: tuple[Path, ...]) -> tuple[str, set[str]] | None:
    """The wheel's name, and the flags and variables that its source names. A server's flags may be made of fields."""
    for pattern, (prefix, files) in SOURCES.items():
        match = re.fullmatch(pattern, program)
        for wheel in (wheel for wheel in wheels if match and wheel.name.startswith(match.expand(prefix))):
            with zipfile.ZipFile(wheel) as archive:
                names = [name for name in archive.namelist() if name.endswith(".py") and re.search(files, name)]
                text = "".join(archive.read(name).decode() for name in names).replace("{prefix}", "")
            fields = re.findall(r'^    "?([a-z][\w-]*)(?:: A\[|",$)', text, re.MULTILINE)
            known = {*re.findall(r'"(--[\w-]+)"', text), *re.findall(r"\b(?:SGLANG|VLLM)_\w+", text)}
            return "-".join(wheel.name.split("-")[:2]), known | {f"--{field.replace('_', '-')}" for field in fields}
    return None


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("wheels", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(folder: Path, wheels: tuple[Path, ...]) -> None:
    if missing := [name for name in LISTS.values() if not (folder / name).is_file()]:
        raise click.UsageError(f"{folder} lacks {', '.join(missing)}.")
    lists = {program: (name, set((folder / name).read_text().split())) for program, name in LISTS.items()}
    used = defaultdict[str, set[str]](set)
    exported = []
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        (work / "bin").mkdir()
        for program in PROGRAMS:
            (work / "bin" / program).touch(0o755)
            (work / "bin" / program).write_text(STAND_IN)
        for program in ("curl", "getent"):  # so that nothing asks the network
            (work / "bin" / program).symlink_to(shutil.which("false") or "/bin/false")
        for plan in plans(work):
            exported.append(exports(plan))
            for export in exported[-1]:
                version = export.launcher.version
                for words in calls(export, work):
                    used[f"{program_of(words)} {version}"] |= {
                        word.partition("=")[0] for word in words if word.startswith("--")
                    }
                    used[f"{plan.problem.engine} variables {version}"] |= {w for w in words if re.match("[A-Z]+_", w)}

    rows = []
    checked = 0
    unknown = 0
    for program, flags in sorted(used.items()):
        source, known = lists.get(program) or in_wheel(program, wheels) or (None, set())
        rows.append((program, source or "unchecked", len(flags), " ".join(sorted(flags - known))))
        if source:
            checked += len(flags)
            unknown += len(flags - known)
    click.echo(table([("Program", "Checked against", "Flags", "Not found"), *rows], left=4))
    click.echo(f"\n{sum(map(bool, exported))} plans, {sum(map(len, exported))} exports.")
    click.echo(f"{checked} flags and variables checked, {unknown} unknown.")
    sys.exit(unknown > 0)


if __name__ == "__main__":
    main()
