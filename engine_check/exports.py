"""From a problem, a plan or a folder of launch files to the questions that the engines are asked."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp

import moeplan
from costmodel.system import System
from engine_check.cases import Case
from engine_check.checking import Result, nodes
from engine_check.checkpoints import Checkpoint, NoCheckpoint, checkpoint
from engine_check.engines import WORK, Engines
from engine_check.started import Started, from_scripts
from moeplan.api.export import FOLDER, launch_files
from moeplan.launch.deployment import Deployment


@dataclass(frozen=True)
class Variant:
    """Changes to the exported commands, for one pool or for all."""

    pool: str | None = None
    arguments: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    def of(self, started: Started) -> Started:
        if self.pool not in (None, started.pool):
            return started
        argv, dropping = [], False
        for word in started.argv:
            dropping = word in self.dropped if word.startswith("--") else dropping
            argv += [] if dropping else [word]
        return replace(started, argv=[*argv, *self.arguments], env=started.env | self.env)


@dataclass(frozen=True)
class Checker:
    engines: Engines
    work: Path  # must last until the answers have come
    configs: Path | None = None
    variant: Variant = field(default_factory=Variant)

    def case(self, case: Case) -> Result:
        out = Path(mkdtemp(dir=self.work))
        try:
            with warnings.catch_warnings(action="ignore", category=moeplan.InputWarning):
                plan = moeplan.optimize(case.problem(out))
        except (moeplan.Infeasible, moeplan.InputError) as error:
            return Result(case.name, ended=("refused", " ".join(str(error).split())))
        return self.plan(case.name, plan)

    def plan(self, name: str, plan: moeplan.Plan, launch: Path | None = None) -> Result:
        """Of the launch files in `launch`, or else of a new export."""
        try:
            deployment = Deployment.of(plan)
            model = self.checkpoint(deployment.services[0].system)
            if launch is None:
                launch = Path(mkdtemp(dir=self.work)) / FOLDER
                launch_files(plan, model_path=str(model.folder)).save(launch.parent)
        except NoCheckpoint as error:
            return Result(name, ended=("unchecked", str(error)))
        except moeplan.InputError as error:
            return Result(name, ended=("failed", f"export: {error}"))
        started = [self.variant.of(own) for own in from_scripts(launch, deployment, model.folder)]
        return Result(name, nodes(self.engines, started, deployment.services, model))

    def checkpoint(self, system: System) -> Checkpoint:
        return checkpoint(system.model, system.precision.experts, WORK / "checkpoints", self.configs)
