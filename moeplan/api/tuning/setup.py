"""What a folder is being tuned for. It is stored there, so that later calls need only --out."""

import hashlib
import uuid
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from costmodel.errors import InputError
from costmodel.limits import MAX_GPUS
from costmodel.specs import Spec
from moeplan.api.export import site_of
from moeplan.api.plan import Plan
from moeplan.api.tuning.listed import ListedRow, read_list
from moeplan.documents import tasks
from moeplan.documents.problem import BUDGETS, Problem
from moeplan.documents.problem_file import config_files, merged_options
from moeplan.documents.versions import Document, read_document
from moeplan.files.output import write_files
from moeplan.launch.site import Site
from optimizer.storage import without_password

FILE = "tune-setup.json"
JOURNAL = "tune.journal"
Config = Problem | Plan | str | Path | None


class Settings(Spec):
    """What may change from one call to the next."""

    benchmarks: int = Field(4, ge=0, le=1000)
    benchmark_gpus: int | None = Field(None, gt=0, le=MAX_GPUS)
    target: Literal["shell", "slurm"] = "shell"
    model_path: str | None = None
    trust_remote_code: bool = False
    account: str | None = None
    partition: str | None = None
    prefill_partition: str | None = None
    time: str | None = None
    image: str | None = None
    weights_volume: str | None = None

    @property
    def site_options(self) -> dict[str, Any]:
        return self.model_dump(include={field.name for field in fields(Site)})


class Setup(Document):
    format_version: Literal[1] = 1
    fingerprint: str
    problem: Problem
    has_budget: bool  # else that of `problem` only stands in, and each candidate has its own
    candidates: list[ListedRow] | None
    settings: Settings = Settings()
    worker: str
    storage: str | None = None  # without its password
    study: str

    def save(self, out: Path) -> None:
        write_files(out, "tune setup", {FILE: self.to_json()})

    def _brief(self) -> str:
        return self.study


def stored_setup(out: Path) -> Setup | None:
    if not (out / FILE).exists():
        return None
    return Setup.parse(read_document(out / FILE, FILE, "fingerprint"), str(out / FILE))


def setup_of(
    stored: Setup | None, out: Path, config: Config, candidates: Path | None, options: Mapping[str, Any]
) -> tuple[Setup, str]:
    """The stored setup under these options, or else a new one; and the storage of its study."""
    given = {name: value for name, value in options.items() if value is not None and value != ()}
    settings = {name: given.pop(name) for name in Settings.model_fields if name in given}
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in settings.items()}
    storage = str(given.pop("storage")) if "storage" in given else None
    study = str(given.pop("study")) if "study" in given else None
    config = config.problem if isinstance(config, Plan) else config
    if stored and (out / "plan.json").resolve() in [path.resolve() for path in config_files(config)]:
        config = None  # it has been tuned since
    if config or candidates or given:
        setup = _new(stored, config, candidates, given)
        storage = storage or _storage_in(config)
    elif stored:
        setup = stored
    else:
        raise InputError(f"nothing is being tuned in {out}. Give --config PLAN, or the --out of an earlier call.")

    if stored and setup.fingerprint != stored.fingerprint:
        raise InputError(
            f"{out} is being tuned for another problem. Give another --out; "
            f"with --calibration {out / 'calibration.json'}, it starts from what was measured here."
        )
    if storage and "://" not in storage:
        storage = str(Path(storage).absolute())
    shown = storage and without_password(storage)
    if stored:
        if (shown or stored.storage) != stored.storage or (study or stored.study) != stored.study:
            raise InputError(f"{out} keeps its study elsewhere. Drop --storage and --study, or give another --out.")
        if not storage and "***" in (stored.storage or ""):
            raise InputError(f"the study is at {stored.storage}, and no password is stored. Give --storage again.")
        setup = stored.replace(problem=setup.problem)
    else:
        setup = setup.replace(storage=shown, study=study or setup.study)
    if settings.get("target") == "shell":  # the options that Slurm was given no longer apply
        settings = dict.fromkeys(setup.settings.site_options) | settings
    setup = setup.replace(settings=Settings.parse(setup.settings.model_dump() | settings, "the options"))
    site_of(setup.settings.target, setup.settings.site_options)  # raises now, and not once a benchmark is asked for
    return setup, storage or setup.storage or str(out / JOURNAL)


def _storage_in(config: Problem | str | Path | None) -> str | None:
    return merged_options(config, {"slo": "none"}).get("storage")


def _new(stored: Setup | None, config: Problem | str | Path | None, table: Path | None, given: dict[str, Any]) -> Setup:
    options = merged_options(config or (stored.problem if stored else None), given) | {"storage": None, "study": None}
    candidates = None
    if table:
        candidates = read_list(table, options)
    elif stored and not config:
        candidates = stored.candidates
    has_budget = any(options.get(name) for name in BUDGETS)
    unplanned = Problem(**options | ({"gpus": 1} if candidates and not has_budget else {}))
    problem = tasks.with_a_cache_that_runs(unplanned.resolved())
    if candidates:
        question = problem.model_dump_json(include={"slo", "ttft", "calibration"})
        rows = "".join(row.model_dump_json() for row in candidates)
        fingerprint = hashlib.sha256((question + rows).encode()).hexdigest()
    else:
        fingerprint = tasks.fingerprints(problem, tasks.task(problem, tasks.trace(problem)))[0]
    return Setup(
        fingerprint=f"tune-{fingerprint}",
        problem=problem,
        has_budget=has_budget,
        candidates=candidates,
        worker=uuid.uuid4().hex,
        study=f"moeplan-tune-{fingerprint[:12]}",
    )
