"""`export`: from a Plan to its launch files."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, PrivateAttr

from costmodel import catalog
from costmodel.delivery import Delivery, predict
from costmodel.deployment import Deployment
from costmodel.errors import InputError, unknown
from costmodel.traffic import Traffic
from moeplan.api.arguments import known_keywords
from moeplan.api.plan import Plan, as_plan
from moeplan.api.results import frame
from moeplan.documents.versions import Document
from moeplan.files.output import write_files
from moeplan.launch.deployment import ExportedDeployment
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.engines.sglang import Sglang
from moeplan.launch.engines.trtllm import Trtllm
from moeplan.launch.engines.vllm import Vllm
from moeplan.launch.notes import notes, one_line
from moeplan.launch.render.kubernetes.dynamo import Dynamo
from moeplan.launch.render.kubernetes.llm_d import LlmD
from moeplan.launch.render.kubernetes.lws import Lws
from moeplan.launch.render.slurm import Slurm
from moeplan.launch.render.target import Shell, Target
from moeplan.launch.runnable import SAME_FIGURE
from moeplan.launch.site import Site, option

if TYPE_CHECKING:
    import polars as pl

FOLDER = "launch"
LAUNCHERS: dict[str, type[Launcher]] = {"sglang": Sglang, "vllm": Vllm, "trtllm": Trtllm}
TARGETS: dict[str, type[Target]] = {"shell": Shell, "slurm": Slurm, "lws": Lws, "dynamo": Dynamo, "llm-d": LlmD}


@dataclass(frozen=True)
class LaunchFiles:
    target: Target
    files: dict[str, str]  # by their path in the output folder
    notes: list[str]

    @property
    def launcher(self) -> Launcher:
        return self.target.launcher

    def save(self, out: str | Path) -> None:
        write_files(Path(out), "export", self.files)


class Export(Document):
    format_version: Literal[1] = 1
    target: str
    engine: str
    engine_version: str | None
    model_path: str | None  # None if the scripts ask for it
    nodes: int
    pool_rows: list[dict[str, Any]] = Field(alias="pools")
    files: list[str]
    notes: list[str]

    _launch: LaunchFiles = PrivateAttr()

    @property
    def pools(self) -> pl.DataFrame:
        return frame(self.pool_rows)

    def save(self, out: str | Path) -> None:
        """Write the files into a folder, all or none."""
        self._launch.save(out)

    def _brief(self) -> str:
        return (
            f"{len(self.files)} {self.target} files for {self.engine} on {self.nodes:,} nodes, {len(self.notes)} notes"
        )


@known_keywords(field.name for field in fields(Site))
def export(
    plan: Plan | str | Path,
    *,
    target: str = "shell",
    engine_version: str | None = None,
    model_path: str | Path | None = None,
    served_name: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> Export:
    """The files that launch a plan. The arguments are the options of `moeplan export`."""
    version = None if engine_version is None else str(engine_version)
    path = None if model_path is None else str(model_path)
    launch = launch_files(as_plan(plan), version, path, target, served_name, trust_remote_code, **options)
    chosen = launch.target
    deployment = chosen.deployment
    pools = [
        {
            "script": f"{FOLDER}/{chosen.file_of(service)}",
            "phase": service.pool.phase,
            "gpus": service.pool.gpus,
            "fixed_placement": service.placement is not None,
            "online_balancer": service.balanced_online,
            "instances": [instance._asdict() | {"port": chosen.port(instance)} for instance in service.instances],
        }
        for service in deployment.services
    ]
    result = Export(
        target=target,
        engine=deployment.plan.problem.engine,
        engine_version=chosen.engine_version,
        model_path=deployment.checkpoint,
        nodes=deployment.nodes,
        pools=pools,
        files=list(launch.files),
        notes=launch.notes,
    )
    result._launch = launch
    return result


def launch_files(
    plan: Plan,
    engine_version: str | None = None,
    model_path: str | None = None,
    target: str = "shell",
    served_name: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> LaunchFiles:
    """`model_path` is the checkpoint as the nodes will find it; it need not exist here. `options` are a `Site`'s."""
    engine = catalog.engine(plan.problem.engine)
    site = site_of(target, options)
    if engine.launcher is None:
        raise InputError(
            f"the engine {engine.name} has no public launcher that moeplan knows, so there is nothing to export. "
            f"Plan again with --engine {' or '.join(LAUNCHERS)}."
        )
    if not isinstance(served_name, str | None):
        raise InputError(f"--served-name is {served_name!r:.60}. Give it as text.")
    if not isinstance(trust_remote_code, bool):
        raise InputError(f"trust_remote_code is {trust_remote_code!r:.60}. Give True or False.")
    version = TARGETS[target].dialect(engine.launcher, engine_version)
    try:
        deployment = ExportedDeployment.of(plan, model_path, version)
    except InputError as error:
        if version == engine_version:
            raise
        ExportedDeployment.of(plan, model_path)  # raises what is wrong under the plan's own version too
        raise InputError(f"{error} --target {target} needs a plan that runs with --engine-version {version}.") from None
    if version != engine_version:
        _check_speed(deployment, ExportedDeployment.of(plan, model_path), target, version)
    return _rendered(deployment.serving(served_name, trust_remote_code), target, site)


def _check_speed(exported: ExportedDeployment, planned: ExportedDeployment, target: str, version: str | None) -> None:
    """A target that brings its own release of the engine may not make the plan slower, unless that is asked for."""
    before, after = map(_delivery, (planned, exported))
    loss = max(1 - after.tok_s / before.tok_s, 1 - max(before.tpot_s, exported.plan.problem.tpot_s) / after.tpot_s)
    if loss > SAME_FIGURE:
        raise InputError(
            f"--target {target} runs an older {exported.plan.problem.engine}, on which this plan is {loss:.0%} slower. "
            f"Plan for it with `moeplan optimize --config PLAN --engine-version {version}`, or export with "
            f"--target lws. To export it as it is, add --engine-version {version}."
        )


def _delivery(deployment: ExportedDeployment) -> Delivery:
    pools = (service.pool.pool(service.system) for service in deployment.services)
    return predict(Deployment(tuple(pools)), Traffic(deployment.plan.workload))


def lone_launch_files(
    deployment: ExportedDeployment, target: str, trust_remote_code: bool, **options: Any
) -> LaunchFiles:
    """The launch files of one instance that `tune` measures."""
    return _rendered(deployment.serving(None, trust_remote_code), target, site_of(target, options))


def _rendered(deployment: ExportedDeployment, target: str, site: Site) -> LaunchFiles:
    launcher = LAUNCHERS[str(deployment.services[0].system.engine.launcher)](deployment)
    chosen = TARGETS[target](launcher, site)
    files = chosen.all_files()
    warnings = [*notes(launcher), *map(one_line, chosen.notes())]
    files = {"README.md": chosen.readme(warnings)} | files
    return LaunchFiles(chosen, {f"{FOLDER}/{name}": text for name, text in files.items()}, warnings)


def site_of(target: str, options: dict[str, Any]) -> Site:
    if target not in TARGETS:
        raise unknown("target", target, TARGETS)
    for name, value in options.items():
        if not isinstance(value, str | list | tuple | None):
            raise InputError(f"{option(name)} is {value!r:.60}. Give it as text.")
    site = Site(**options)
    for field, _ in site.given():
        if field not in TARGETS[target].options:
            takers = " or ".join(name for name, kind in TARGETS.items() if field in kind.options)
            raise InputError(f"{option(field)} does not apply to --target {target}. Drop it, or use --target {takers}.")
    return site
