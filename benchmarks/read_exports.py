"""Exports generated plans for every engine and target, reads the files back, and counts those that give the plan.

python benchmarks/read_exports.py --first 0 --seeds 20

`export` lowers a batch that does not fit under the engine version of a target. Such an export counts as resized, and
must give back the pools that were written.
"""

import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click
from problems import ENGINES, flags, problem

import moeplan
from costmodel import catalog
from costmodel.errors import Infeasible, InputError
from costmodel.roles import ROLES
from moeplan.api.export import LAUNCHERS, TARGETS, launch_files
from moeplan.cli.common import table
from moeplan.launch.reading.reader import read_running
from studies.pools import PlannedPool

LAYOUT = "phase", "gpus", "ep", "attention_tp", "pp", "cp", "microbatches"
COLUMNS = "Plans", "Refused", "Exports", "Resized", "Same pools"


def fleet(pools: Iterable[tuple[Any, int, int]]) -> Counter[tuple[Any, ...]]:
    """Instances by their layout and limits. Each pool comes with its instances and its slots for experts."""
    counts = Counter[tuple[Any, ...]]()
    for pool, instances, slots in pools:
        role = ROLES[pool.phase]
        batch = round(pool.batch_per_gpu or 0, 6) if role.decodes else 0
        tokens = round(pool.tokens_per_gpu or 0, 6) if role.prefills else 0
        drafts = pool.draft_tokens if role.decodes else 0
        layout = (getattr(pool, name) for name in LAYOUT)
        counts[*layout, slots, drafts, batch, tokens] += instances
    return counts


def difference(plan: moeplan.Plan, written: list[PlannedPool], folder: Path) -> str | None:
    """How the files in a folder differ from the pools that were written. None if they agree."""
    experts = plan.problem.model_spec().experts
    try:
        running = read_running([folder], {}, catalog.gpu(str(plan.problem.gpu)))
    except InputError as error:
        return str(error)
    planned = fleet((pool, pool.instances, experts + pool.redundant_experts) for pool in written)
    read = fleet(
        (pool.settings, pool.instances, pool.expert_slots or experts + pool.settings.redundant_experts)
        for pool in running.pools
    )
    if running.unread_flags:
        return f"unread: {running.unread_flags}"
    return None if read == planned else f"planned {dict(planned - read)}, read {dict(read - planned)}"


@click.command(help=__doc__)
@click.option("--first", default=0, help="The first seed.")
@click.option("--seeds", default=20)
def main(first: int, seeds: int) -> None:
    warnings.simplefilter("ignore")
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for seed in range(first, first + seeds):
        with tempfile.TemporaryDirectory() as folder:
            options = problem(seed, Path(folder))
            for engine in ENGINES.get(options["gpu"], LAUNCHERS):
                try:
                    plan = moeplan.optimize(moeplan.Problem(**options | {"engine": engine}))
                except (InputError, Infeasible):
                    continue
                for target in TARGETS:
                    count = counts[engine, target]
                    out = Path(folder, engine, target)
                    count["Plans"] += 1
                    try:
                        launch = launch_files(plan, target=target)
                    except InputError:
                        count["Refused"] += 1
                        continue
                    launch.save(out)
                    written = [service.pool for service in launch.target.deployment.services]
                    fault = difference(plan, written, out)
                    before, after = (fleet((pool, 1, 0) for pool in pools) for pools in (plan.pools, written))
                    count.update({"Exports": 1, "Resized": before != after, "Same pools": fault is None})
                    if fault:
                        click.echo(f"{seed} {target} {flags(options | {'engine': engine})}: {fault}", err=True)
    rows = [[*key, *(str(count[column]) for column in COLUMNS)] for key, count in sorted(counts.items())]
    click.echo(table([["Engine", "Target", *COLUMNS], *rows], left=2))


if __name__ == "__main__":
    main()
