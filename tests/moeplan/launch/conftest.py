import os
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import moeplan
from moeplan.api.export import launch_files

PROGRAMS = ("sglang", "vllm", "trtllm-serve", "srun", "sgl-router", "vllm-router", "python3")
STAND_IN = """#!/bin/sh
env -0 >"$CALLS/$$.env"
printf '%s\\0' "${0##*/}" "$@" >"$CALLS/$$.args"
exit "${STATUS:-0}"
"""
# No test asks the network. GETENT is what a host's name resolves to.
OFFLINE = {"curl": "#!/bin/sh\nexit 7\n", "getent": '#!/bin/sh\nprintf "${GETENT:-}"\n'}
SMALL = {"model": "qwen3-30b-a3b", "gpu": "h200"}


def pins(phase, **fields):
    return [f"{phase}.{name}={value}" for name, value in fields.items()]


def split(prefill=None, decode=None):
    """Two-node prefill and four-node decode instances, on nodes of 8 GPUs."""
    common = {"attention_tp": 1, "microbatches": 1}
    prefill = common | {"gpus": 16, "ep": 16, "redundant_experts": 16, "tokens_per_gpu": 4096} | (prefill or {})
    decode = common | {"gpus": 32, "ep": 32, "redundant_experts": 32, "batch_per_gpu": 24} | (decode or {})
    return pins("prefill", **prefill) + pins("decode", **{"draft_tokens": 0} | decode)


OVERLAPPED = split({"microbatches": 2, "comm_sms": 8}, {"microbatches": 2, "draft_tokens": 2})
TINY = pins("prefill", gpus=2, ep=2, attention_tp=1) + pins("decode", gpus=2, ep=1, attention_tp=2, batch_per_gpu=8)
PROBLEMS = {
    "wide": {"gpus": 48, "gpu": "h200", "pin": OVERLAPPED, "kv_dtype": "fp8"},
    "plain": {"gpus": 48, "gpu": "h200", "pin": split(decode={"draft_tokens": 1})},
    "attention tp": {"gpus": 48, **SMALL, "pin": split({"attention_tp": 2}, {"attention_tp": 4, "batch_per_gpu": 2.5})},
    "shared node": {"gpus": 8, **SMALL, "pin": TINY},
    "two gpu kinds": {
        "gpus": 2,
        **SMALL,
        "prefill_gpu": "mi300x",
        "prefill_gpus": 2,
        "pin": TINY,
        "allow_unconfirmed": True,
    },
    "rack": {"gpus": 48, **SMALL, "gpu": "gb200", "pin": split()},
    "aggregated rack": {"gpus": 12, "gpu": "gb300", "pin": pins("aggregated", gpus=12, attention_tp=4)},
    "rank per node": {"gpus": 16, **SMALL, "pin": pins("aggregated", gpus=16, ep=1, attention_tp=8)},
    "tp over nodes": {
        "gpus": 32,
        **SMALL,
        "input_len": 1000,
        "pin": pins("aggregated", gpus=16, ep=1, attention_tp=16, batch_per_gpu=2, tokens_per_gpu=128),
    },
}


@dataclass
class Call:
    argv: list[str]
    env: dict[str, str]

    def __getitem__(self, flag):
        """The value after a flag, as a number where it is one."""
        value = self.argv[self.argv.index(flag) + 1]
        return int(value) if value.isdigit() else value


@dataclass
class Fleet:
    """An exported plan, with stand-ins for the engines on PATH."""

    plan: moeplan.Plan
    notes: list[str]
    folder: Path
    root: Path

    def run(self, script, *args, status=0, **env):
        """The calls that a script made; or, where it is to fail, its message."""
        log = self.root / "calls"
        env = {"PATH": f"{self.root / 'bin'}:{os.environ['PATH']}", "CALLS": str(log)} | env
        command = [self.folder / script, *map(str, args)]
        done = subprocess.run(command, env=env, cwd=self.root, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        calls = []
        for path in log.glob("*.args"):
            argv, variables = (path.with_suffix(s).read_bytes().decode().split("\0")[:-1] for s in (".args", ".env"))
            calls.append(Call(argv, dict(variable.split("=", 1) for variable in variables)))
            path.unlink()
        return done.stderr if status else calls

    def call(self, script, *args, **env):
        (call,) = self.run(script, *args, **env)
        return call

    def clients(self, script="benchmark.sh", **env):
        """In the order in which they were started."""
        return sorted((call for call in self.run(script, **env) if "--seed" in call.argv), key=lambda c: c["--seed"])


@pytest.fixture(scope="session")
def planned(tmp_path_factory):
    loads = tmp_path_factory.mktemp("loads") / "loads.npy"

    @cache
    def plan(name, engine, recorded):
        problem = moeplan.Problem(slo="1tps", engine=engine, search="exhaustive", **PROBLEMS[name])
        if recorded:
            model = problem.model_spec()
            np.save(loads, np.random.default_rng(0).integers(100, 1000, (model.moe_layers, model.experts)))
            problem = problem.replace(loads=(loads,))
        return moeplan.optimize(problem)

    return lambda name, engine="sglang", recorded=False: plan(name, engine, recorded)


@pytest.fixture
def exported(tmp_path):
    """Node n is called `node{n}`."""
    for folder in ("bin", "calls"):
        (tmp_path / folder).mkdir()
    for program, text in (dict.fromkeys(PROGRAMS, STAND_IN) | OFFLINE).items():
        (tmp_path / "bin" / program).write_text(text)
        (tmp_path / "bin" / program).chmod(0o755)

    def export(plan, **options):
        result, out = launch_files(plan, **options), tmp_path / "out put"
        result.save(out)
        for hosts in ("launch/hosts.txt", "launch/trial/hosts.txt"):
            (out / hosts).write_text("".join(f"node{n}\n" for n in range(result.launcher.deployment.nodes)))
        return Fleet(plan, result.notes, out / "launch", tmp_path)

    return export
