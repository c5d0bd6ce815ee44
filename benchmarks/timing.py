"""Runs a command and measures it."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


# Linux starts a child's peak memory at its parent's, so a small interpreter stands between us and the command.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stderr=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


def run(*command: str | Path) -> Run:
    """In an empty folder. Raises if the command fails."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [sys.executable, "-c", MEASURE, *command]
        done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, check=True)
    seconds, peak_kib = map(float, done.stderr.split())
    return Run(seconds, peak_kib * 1024 / 1e6, done.stdout)


def moeplan(arguments: str, repeats: int = 3) -> Run:
    """The median of some runs."""
    return sorted(run(sys.executable, "-m", "moeplan", *arguments.split()) for _ in range(repeats))[repeats // 2]
