"""The engines' processes: one for each engine and GPU generation. Equal questions are asked once."""

import hashlib
import json
import os
import re
import subprocess
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Self

from costmodel.errors import InputError
from costmodel.specs import Gpu
from engine_check.messages import Answer, Device, Question

HERE = Path(__file__).parent
ENVIRONMENT = Path(os.environ.get("ENGINES_VENV", HERE.parent / ".venv-engines")).absolute()
WORK = ENVIRONMENT / "check"  # checkpoints, logs and remembered answers
OLDER = ENVIRONMENT / "older"  # a folder ENGINE-VERSION for each release that gets as far as the validators
ENGINES = dict(re.findall(r"^(sglang|vllm)==(.+)$", (HERE / "requirements.txt").read_text(), re.MULTILINE))
CAPABILITIES = {"ampere": (8, 0), "hopper": (9, 0), "blackwell": (10, 0), "blackwell-ultra": (10, 3)}
SETTINGS = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "TORCHDYNAMO_DISABLE"), "1"),
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    **dict.fromkeys(("SGLANG_HOST_IP", "VLLM_HOST_IP"), "127.0.0.1"),
    "VLLM_PLUGINS": "",
    "HOME": str(WORK / "home"),
    "PATH": os.defpath,
}


class NoEngine(Exception):
    """The check lacks this engine or release, or a stand-in for this GPU."""


def device(gpu: Gpu) -> Device:
    generation = gpu.kernels.removesuffix("-lite")
    if generation not in CAPABILITIES:
        raise NoEngine(f"the check stands in for NVIDIA GPUs only, not for {gpu.name}")
    name = f"NVIDIA {gpu.name.upper()}"
    in_rack = gpu.domain_gpus > gpu.gpus_per_node
    return Device(name, CAPABILITIES[generation], int(gpu.memory_bytes), gpu.sms, gpu.gpus_per_node, in_rack)


class Process:
    """An engine's process, which starts with its first question."""

    def __init__(self, engine: str, older: Path | None, log: Path | None) -> None:
        self.engine = engine
        self.older = older
        self.log = log
        self.queue = ThreadPoolExecutor(1)
        self.child: subprocess.Popen[str] | None = None

    def ask(self, question: Question) -> str:
        self.child = self.child or self._start()
        assert self.child.stdin and self.child.stdout
        print(json.dumps(asdict(question)), file=self.child.stdin, flush=True)
        if line := self.child.stdout.readline():
            return line
        raise RuntimeError(f"{self.engine} could not be imported:\n{self.log.read_text()[-3000:] if self.log else ''}")

    def _start(self) -> "subprocess.Popen[str]":
        module = f"{self.engine}_arguments" if self.older else f"{self.engine}_start"
        command = [str(ENVIRONMENT / "bin/python"), "-m", "engine_check.inside", module]
        env = SETTINGS | {"PYTHONPATH": os.pathsep.join(str(path) for path in (HERE.parent, self.older) if path)}
        log = self.log.open("w") if self.log else None
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=env, cwd=WORK, text=True)

    def stop(self) -> None:
        self.queue.shutdown(cancel_futures=True)
        if self.child:
            self.child.communicate()


class Engines:
    """Answers are kept on disk, under a digest of the question, its files, the pins and the code that answers."""

    def __init__(self, jobs: int = 2, fresh: bool = False, verbose: bool = False) -> None:
        if not (ENVIRONMENT / "bin/python").exists():
            raise InputError(f"{ENVIRONMENT} has no engines. Run `make engines`.")
        (WORK / "answers").mkdir(parents=True, exist_ok=True)
        self.fresh = fresh or verbose
        self.verbose = verbose
        self.turns = threading.Semaphore(jobs)
        self.processes: dict[str, Process] = {}
        self.asked: dict[str, Future[Answer]] = {}
        sources = [HERE / "requirements.txt", HERE / "messages.py", *sorted((HERE / "inside").glob("*.py"))]
        self.code = b"".join(path.read_bytes() for path in sources)

    def ask(self, engine: str, version: str | None, question: Question) -> Future[Answer]:
        release = f"{engine}-{version or ENGINES[engine]}"
        older = None if version in (None, ENGINES[engine]) else OLDER / release
        if older and not (older / engine).is_dir():
            raise NoEngine(f"{release} is not installed. Run `make older-engines`")
        key = self._digest(release, question)
        if key not in self.asked:
            name = "{}-sm{}{}".format(release, *question.device.capability)
            if question.device.in_rack:
                name += "-rack"
            if name not in self.processes:
                self.processes[name] = Process(engine, older, None if self.verbose else WORK / f"{name}.log")
            process = self.processes[name]
            self.asked[key] = process.queue.submit(self._answer, process, question, WORK / "answers" / key)
        return self.asked[key]

    def _answer(self, process: Process, question: Question, kept: Path) -> Answer:
        if kept.exists() and not self.fresh:
            return Answer(**json.loads(kept.read_text()))
        with self.turns:
            text = process.ask(question)
        answer = Answer(**json.loads(text))
        if answer.stage != "start":  # otherwise the process died
            kept.write_text(text)
        return answer

    def _digest(self, release: str, question: Question) -> str:
        """A file counts by its content. A checkpoint's folder is named after its content."""
        words = [Path(word).read_text() if os.path.isfile(word) else word for word in question.arguments]  # noqa: PTH113
        return hashlib.sha256(
            self.code + json.dumps([release, asdict(question) | {"arguments": words}]).encode()
        ).hexdigest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.stop()
