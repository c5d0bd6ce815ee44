"""`tune`: the loop of benchmarks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import SkipValidation

from costmodel.errors import InputError, warn
from moeplan.api.arguments import checked, known_keywords
from moeplan.api.tuning.of_list import ListSubject
from moeplan.api.tuning.of_problem import ProblemSubject
from moeplan.api.tuning.outcome import Tuning
from moeplan.api.tuning.program import Program, check_program, ready_target
from moeplan.api.tuning.session import Session
from moeplan.api.tuning.setup import Config, Settings, setup_of, stored_setup
from moeplan.documents import tasks
from moeplan.documents.problem import Problem
from moeplan.documents.problem_file import config_files
from optimizer.progress import Progress
from optimizer.storage import open_study
from studies.tune.study import Worker

LOCK = ".moeplan-tune-lock"


@known_keywords(Settings.model_fields, Problem.model_fields)
@checked
def tune(
    config: SkipValidation[Config] = None,
    *,
    out: Path = Path("moeplan-out"),
    results: Path | Sequence[Path] = (),
    failed: str | None = None,
    run: SkipValidation[Program | None] = None,
    candidates: Path | None = None,
    progress: SkipValidation[Progress | None] = None,
    on_step: SkipValidation[Callable[[Tuning], None] | None] = None,
    **options: Any,
) -> Tuning:
    """Take a benchmark's results, plan again, and ask for the next. The options are those of `moeplan tune`.

    `config` is a Problem, a Plan or its file. `run` may also be a function of a benchmark's folder.
    `progress` is called with the benchmarks that are done and their limit, and `on_step` with each new outcome.
    """
    paths = [results] if isinstance(results, Path) else list(results)
    if paths and failed is not None:
        raise InputError("--failed stands in place of --results. Give one of them.")
    if run is not None:
        check_program(run)
        options["target"] = ready_target(run) or options.get("target")
    stored = stored_setup(out)
    if (paths or failed is not None) and not stored:
        raise InputError(f"nothing is being tuned in {out}. Give the --out of the call that asked for the benchmark.")
    setup, storage = setup_of(stored, out, config, candidates, options)

    with _alone_in(out):
        latest = stored_setup(out)
        if latest != stored:  # another call wrote it while this one waited
            stored = latest
            setup, storage = setup_of(stored, out, config, candidates, options)
        most_gpus = setup.settings.benchmark_gpus
        if run == "local":
            node = setup.problem.gpu_spec().gpus_per_node
            most_gpus = min(most_gpus or node, node)
        subject = (ListSubject if setup.candidates else ProblemSubject)(setup, most_gpus or math.inf)
        with open_study(storage, setup.study, [setup.fingerprint]) as study:
            worker = Worker(study, setup.worker, tasks.promise(setup.problem).slo)
            worker.recover()
            inputs = () if stored or not isinstance(config, str | Path) else config_files(config)
            session = Session(setup, stored, subject, worker, out.absolute(), most_gpus, inputs)
            if paths:
                session.take_results(paths)
            elif failed is not None:
                session.take_failure(failed.strip() or "no reason given")
            return _loop(session, run, progress, on_step)


def _loop(
    session: Session, run: Program | None, progress: Progress | None, on_step: Callable[[Tuning], None] | None
) -> Tuning:
    while True:
        outcome = session.step()
        if on_step:
            on_step(outcome)
        waiting = None if run is None else session.waiting
        if run is None or waiting is None:
            return outcome
        if progress:
            done = sum(benchmark.status != "waiting" for benchmark in outcome.benchmarks)
            progress(done, session.setup.settings.benchmarks)
        session.run(run, waiting)


@contextmanager
def _alone_in(out: Path) -> Iterator[None]:
    lock = FileLock(out / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        warn(f"another tune is at work in {out}, so this one waits. Each worker needs its own --out.")
        lock.acquire()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}. Choose another folder with --out.") from None
    try:
        yield
    finally:
        lock.release()
