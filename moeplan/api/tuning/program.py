"""Runs a benchmark with the program of --run."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from costmodel.errors import InputError
from studies.tune.benchmark import OUT_OF_MEMORY

Program = str | Path | Callable[[Path], int | None]  # a function returns what a program exits with
READY = {"local": "shell", "slurm": "slurm"}  # each is launch/run.sh, as it is written for that target
LOG = "run.log"
LOG_TAIL_BYTES = 2**16
SET_PARENT_DEATH_SIGNAL = 1  # an option of Linux's prctl


def ready_target(program: Program | None) -> str | None:
    return READY.get(program) if isinstance(program, str) else None


def check_program(program: Program) -> None:
    if callable(program) or ready_target(program):
        return
    if not shutil.which(_path(program)):
        fix = "Make it executable" if os.path.lexists(program) else "Give one program without arguments"
        raise InputError(f"--run {program} is no program that can be started. {fix}, or give {' or '.join(READY)}.")


def _path(program: str | Path) -> str:
    """A file here wins over a program on the PATH."""
    return str(Path(program).absolute()) if Path(program).is_file() else str(program)


def _end_with_us() -> None:
    """Runs in the program's process, so that it ends if we are killed, and frees its GPUs for the next call."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


def failure_of(program: Program, folder: Path) -> str | None:
    """Runs the program to its end, and says why the layout failed, if it did."""
    if callable(program):
        status = program(folder)
        return f"exit status {status}" if status else None
    is_ready = ready_target(program) is not None
    if is_ready and not (folder / "launch/run.sh").exists():
        raise InputError(
            f"--run {program} needs launch files, and this benchmark has none. Give a program of your own."
        )
    command = ["bash", str(folder / "launch/run.sh")] if is_ready else [_path(program), str(folder)]
    try:
        with (folder / LOG).open("w+b") as log:
            status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=_end_with_us)
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            tail = log.read().decode(errors="replace")
    except OSError as error:
        raise InputError(f"cannot run {command[0]}: {error.strerror}. A script needs a #! line.") from None
    if is_ready and status not in (0, 1):  # something else failed than the instance
        last_line = tail.strip().rpartition("\n")[2].removeprefix("Error: ")
        raise InputError(f"{folder.name} could not be run: {last_line} See {folder / LOG}, and then tune again.")
    if not status:
        return None
    return f"exit status {status}" + (", out of memory" if OUT_OF_MEMORY.search(tail) else "")
