"""`export`: from a Plan to its launch files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from costmodel import catalog
from costmodel.errors import InputError
from moeplan.api.plan import Plan
from moeplan.files.output import write_files
from moeplan.launch.deployment import Deployment
from moeplan.launch.engines.launcher import Launcher
from moeplan.launch.engines.sglang import Sglang
from moeplan.launch.engines.trtllm import Trtllm
from moeplan.launch.engines.vllm import Vllm
from moeplan.launch.notes import notes
from moeplan.launch.render.readme import readme
from moeplan.launch.render.scripts import scripts

FOLDER = "launch"
LAUNCHERS: dict[str, type[Launcher]] = {"sglang": Sglang, "vllm": Vllm, "trtllm": Trtllm}


@dataclass(frozen=True)
class Export:
    launcher: Launcher
    files: dict[str, str]  # by their path in the output folder
    notes: list[str]

    def save(self, out: str | Path) -> None:
        write_files(Path(out), "export", self.files)

    def document(self) -> dict[str, Any]:
        """What `--json` prints."""
        deployment = self.launcher.deployment
        pools = [
            {
                "script": f"{FOLDER}/{service.name}.sh",
                "phase": service.pool.phase,
                "gpus": service.pool.gpus,
                "fixed_placement": service.placement is not None,
                "online_balancer": service.balanced_online,
                "instances": [instance._asdict() | {"port": instance.port} for instance in service.instances],
            }
            for service in deployment.services
        ]
        return {
            "format_version": 1,
            "engine": deployment.plan.problem.engine,
            "engine_version": self.launcher.version,
            "model_path": deployment.checkpoint,
            "nodes": deployment.nodes,
            "pools": pools,
            "files": list(self.files),
            "notes": self.notes,
        }


def launch_files(plan: Plan, engine_version: str | None = None, model_path: str | None = None) -> Export:
    """`model_path` is the checkpoint as the nodes will find it; it need not exist here."""
    engine = catalog.engine(plan.problem.engine)
    if engine.launcher is None:
        raise InputError(
            f"the engine {engine.name} has no public launcher that moeplan knows, so there is nothing to export. "
            f"Plan again with --engine {' or '.join(LAUNCHERS)}."
        )
    launcher = LAUNCHERS[engine.launcher](Deployment.of(plan, model_path, engine_version))
    warnings = notes(launcher)
    files = {"README.md": readme(launcher, warnings)} | scripts(launcher)
    return Export(launcher, {f"{FOLDER}/{name}": text for name, text in files.items()}, warnings)
