"""Runs a command and measures it."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


def run(*command: str | Path) -> Run:
    """In an empty folder. Raises if the command fails."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return Run(seconds, usage.ru_maxrss * 1024 / 1e6, output.read())


def moeplan(arguments: str, repeats: int = 3) -> Run:
    """The median of some runs."""
    return sorted(run(sys.executable, "-m", "moeplan", *arguments.split()) for _ in range(repeats))[repeats // 2]
