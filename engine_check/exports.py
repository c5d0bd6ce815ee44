"""From a problem, a plan or a folder of launch files to the questions that the engines are asked."""

import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp

import moeplan
from costmodel.system import System
from engine_check import manifests
from engine_check.cases import Case
from engine_check.checking import Node, Result, ask
from engine_check.checkpoints import Checkpoint, NoCheckpoint, checkpoint
from engine_check.engines import WORK, Engines, NoEngine
from engine_check.manifests import Started
from moeplan.api.export import FOLDER, launch_files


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
        argv = []
        dropping = False
        for word in started.argv:
            if word.startswith("--"):
                dropping = word in self.dropped
            if not dropping:
                argv.append(word)
        return replace(started, argv=[*argv, *self.arguments], env=started.env | self.env)


# vLLM loads the tokenizer for a reasoning parser, and the check's checkpoints have none.
WITHOUT_TOKENIZER = Variant(dropped=("--reasoning-parser",))


@dataclass(frozen=True)
class Checker:
    engines: Engines
    work: Path  # must last until the answers have come
    configs: Path | None = None
    target: str = "shell"
    variant: Variant = field(default_factory=Variant)

    def case(self, case: Case) -> Result:
        try:
            with warnings.catch_warnings(action="ignore", category=moeplan.InputWarning):
                plan = moeplan.optimize(case.problem(Path(mkdtemp(dir=self.work))))
        except (moeplan.Infeasible, moeplan.InputError) as error:
            return Result(case.name, ended=("refused", " ".join(str(error).split())))
        return self.plan(case.name, plan)

    def plan(self, name: str, plan: moeplan.Plan, launch: Path | None = None) -> Result:
        """Checks the launch files in `launch`, or else a new export. Only a platform may refuse what was planned."""
        try:
            export = launch_files(plan, model_path=manifests.MODEL, target=self.target)
        except moeplan.InputError as error:
            return Result(name, ended=("failed" if self.target == "shell" else "refused", f"export: {error}"))
        if launch is None:
            launch = Path(mkdtemp(dir=self.work)) / FOLDER
            export.save(launch.parent)
        servers = manifests.started(launch)
        nodes = []
        try:
            for service in export.launcher.deployment.services:
                instance = [server for server in servers if (server.pool, server.instance) == (service.name, 0)]
                if not instance:
                    return Result(name, ended=("failed", f"export: nothing starts the pool {service.name}"))
                gpu = service.system.gpu
                model = self.checkpoint(service.system)
                first_and_last = [instance[0], instance[-1]] if len(instance) > 1 else instance
                for started in map(self.variant.of, first_and_last):
                    asked = WITHOUT_TOKENIZER.of(started) if export.target.engine == "vllm" else started
                    answer = ask(self.engines, asked, gpu, model, export.target.engine_version)
                    nodes.append(Node(started, service, answer, plan.max_context))
        except (NoCheckpoint, NoEngine) as error:
            return Result(name, ended=("unchecked", str(error)))
        return Result(name, nodes)

    def checkpoint(self, system: System) -> Checkpoint:
        return checkpoint(system.model, system.precision.experts, WORK / "checkpoints", self.configs)
