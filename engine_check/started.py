"""What an export would start, found by running its scripts against stand-in programs."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from moeplan.launch.deployment import Deployment

PROGRAMS = ("sglang", "vllm", "python3")
STAND_IN = """#!/bin/sh
printf '%s\\0' "${0##*/}" "$@" >"$0.argv"
env -0 >"$0.env"
"""
SHELL_VARIABLES = {"PATH", "PWD", "OLDPWD", "SHLVL", "_", "HOSTS", "MODEL"}


@dataclass(frozen=True)
class Started:
    """One node's server. Arguments that name files name real ones."""

    pool: str
    rank: int
    argv: list[str]
    env: dict[str, str]


def from_scripts(launch: Path, deployment: Deployment, checkpoint: Path) -> list[Started]:
    """The first and the last node of each pool's first instance."""
    return [
        _run(launch, service.name, rank, deployment.nodes, checkpoint)
        for service in deployment.services
        for rank in sorted({0, service.nodes - 1})
    ]


def _run(launch: Path, pool: str, rank: int, nodes: int, checkpoint: Path) -> Started:
    with TemporaryDirectory() as temporary:
        work = Path(temporary)
        for program in PROGRAMS:
            (work / program).write_text(STAND_IN)
            (work / program).chmod(0o755)
        (work / "hosts").write_text("".join(f"127.0.{node // 250}.{node % 250 + 1}\n" for node in range(nodes)))
        env = {"PATH": f"{work}:{os.environ['PATH']}", "HOSTS": str(work / "hosts"), "MODEL": str(checkpoint)}
        subprocess.run(["bash", launch / f"{pool}.sh", "0", str(rank)], env=env, check=True)
        (called,) = work.glob("*.argv")
        argv, variables = (called.with_suffix(suffix).read_text().split("\0")[:-1] for suffix in (".argv", ".env"))
    pairs = (variable.split("=", 1) for variable in variables)
    return Started(pool, rank, argv, {name: value for name, value in pairs if name not in SHELL_VARIABLES})
