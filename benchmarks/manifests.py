"""Exports many kinds of plan to every target, and checks the manifests' schemas, their GPUs and their arguments.

    python benchmarks/manifests.py SCHEMA_FOLDER

SCHEMA_FOLDER has a JSON Schema for each custom kind, named like leaderworkerset_v1.json. The built-in kinds are checked
with kubernetes-validate. Arguments are compared with those of the shell scripts, less what a target must change.
"""

import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from functools import cache
from pathlib import Path
from typing import Any

import click
import jsonschema
import kubernetes_validate
from flags import plans

import moeplan
from moeplan.api.export import TARGETS, launch_files
from moeplan.cli.common import table

sys.path.insert(0, str(Path(__file__).parents[1]))
from engine_check.manifests import differences, manifests, started

KUBERNETES = "1.33"  # the oldest release in which all fields that the manifests use are stable or on by default
OPTIONS = {
    "namespace": "serving",
    "weights_volume": "/models",
    "rdma": "rdma/ib=8",
    "image": "example.com/engine:1",
    "account": "ml",
}
COLUMNS = "Plans", "Refused", "Manifests", "Valid", "Exports", "Same GPUs", "Same arguments"


@cache
def validator(path: Path) -> jsonschema.Draft7Validator:
    if not path.is_file():
        raise click.UsageError(f"{path.parent} lacks {path.name}.")
    return jsonschema.Draft7Validator(json.loads(path.read_text()))


def is_valid(manifest: dict[str, Any], schemas: Path) -> bool:
    group, _, version = manifest["apiVersion"].rpartition("/")
    try:
        if "." in group and group != "networking.k8s.io":
            validator(schemas / f"{manifest['kind'].lower()}_{version}.json").validate(manifest)
        else:
            kubernetes_validate.validate(manifest, KUBERNETES, strict=True)
    except (jsonschema.ValidationError, kubernetes_validate.ValidationError) as error:
        click.echo(f"{manifest['kind']}: {error.message:.200}", err=True)
        return False
    return True


def has_the_gpus(plan: moeplan.Plan, folder: Path) -> bool:
    """A Slurm job takes whole nodes, so there it is the plan's nodes that must match."""
    job = folder / "job.sbatch"
    if not job.exists():
        return sum(process.gpus for process in started(folder)) == plan.gpus.used
    nodes = {node for pool in plan.pools for instance in pool.nodes for node in instance}
    return sum(map(int, re.findall(r"^#SBATCH --nodes=(\d+)", job.read_text(), re.MULTILINE))) == len(nodes)


def check(plan: moeplan.Plan, target: str, options: dict[str, str], schemas: Path, work: Path) -> Counter[str]:
    export = launch_files(plan, model_path="/models/m", target=target, **options)
    export.save(work / "target")
    launch_files(plan, export.launcher.version, "/models/m").save(work / "shell")
    folder = work / "target/launch"
    documents = [] if target == "slurm" else manifests(folder)
    if changed := differences(started(work / "shell/launch"), started(folder), target):
        click.echo(f"{target} changes {sorted(changed)}", err=True)
    valid = sum(is_valid(document, schemas) for document in documents)
    return Counter(
        dict(zip(COLUMNS[2:], [len(documents), valid, 1, has_the_gpus(plan, folder), not changed], strict=True))
    )


@click.command(help=__doc__)
@click.argument("schema_folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(schema_folder: Path) -> None:
    counts = defaultdict[str, Counter[str]](Counter)
    with tempfile.TemporaryDirectory() as work:
        for number, plan in enumerate(plans(Path(work))):
            for target in list(TARGETS)[1:]:
                options = {name: value for name, value in OPTIONS.items() if name in TARGETS[target].options}
                counts[target]["Plans"] += 1
                try:
                    counts[target].update(check(plan, target, options if number % 2 else {}, schema_folder, Path(work)))
                except moeplan.InputError as error:
                    counts[target]["Refused"] += 1
                    click.echo(f"Refused for {target}: {error}", err=True)
    counts["All"] = total = sum(counts.values(), Counter[str]())
    click.echo(table([("Target", *COLUMNS), *((name, *(count[c] for c in COLUMNS)) for name, count in counts.items())]))
    sys.exit(total["Valid"] < total["Manifests"] or min(total["Same GPUs"], total["Same arguments"]) < total["Exports"])


if __name__ == "__main__":
    main()
