"""A running deployment's expert placements beside ours."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from costmodel.roles import Phase
from costmodel.specs import Spec
from moeplan.api.auditing.workbench import Variant, Workbench
from moeplan.api.place import place
from moeplan.documents.engine_placements import read_running
from moeplan.documents.placement import Placement
from moeplan.documents.problem import Problem
from moeplan.files.loads.counts import Loads
from moeplan.files.loads.reader import read_loads
from moeplan.files.loads.shapes import Known
from moeplan.launch.reading.running import RunningPool
from optimizer.placer import Effort
from optimizer.task import Task


class PlacementChange(Spec):
    """What our placement gains on the recorded loads, with the same redundant experts."""

    pool: Phase
    today: Literal["checkpoint order", "its placement file", "a greedy balancer"]
    imbalance_before: float
    imbalance: float
    tok_s_before: float | None  # of the deployment, within the SLOs
    tok_s: float | None
    experts_moved: int  # over all layers
    file: str  # our placement, with each move


def _loads(problem: Problem, phase: Phase) -> Loads:
    return read_loads(problem.loads_of(phase), Known(problem.model_spec()))


def with_running_placements(task: Task, problem: Problem, pools: Sequence[RunningPool]) -> Task:
    placers = dict(task.placers)
    for pool in pools:
        phase = pool.settings.phase
        if pool.placement and problem.loads_of(phase):
            placers[phase] = replace(
                placers[phase], running=read_running(pool.placement, _loads(problem, phase)).slots, _made={}
            )
    return replace(task, placers=placers)


def placement_changes(bench: Workbench, full: Variant) -> list[tuple[PlacementChange, Placement]]:
    found = []
    for option in full.fleet.options:
        phase = option.phase
        placer = option.space.placer
        topology = option.placing.topology
        if not placer.recorded or topology.gpus == 1:
            continue
        before = placer.packing(option.placing, Effort.QUICK)
        loads = _loads(bench.problem, phase)
        placement = place(
            loads,
            gpus=topology.gpus,
            gpu=option.space.system.gpu,
            nodes=topology.nodes,
            dispatch=topology.dispatch,
            start=before.slots,
            time_limit=0,
        )
        better = bench.with_placement(phase).today
        change = PlacementChange(
            pool=phase,
            today=_name(option.placing.balancing, placer.running is not None),
            imbalance_before=before.imbalance,
            imbalance=placement.imbalance,
            tok_s_before=bench.today.delivery.tok_s if bench.today else None,
            tok_s=better.delivery.tok_s if better else None,
            experts_moved=len(placement.moves or ()),
            file=f"new-placement-{phase}.json",
        )
        found.append((change, placement))
    return found


def _name(balancing: str, has_file: bool) -> Literal["checkpoint order", "its placement file", "a greedy balancer"]:
    if balancing != "none":
        return "a greedy balancer"
    return "its placement file" if has_file else "checkpoint order"
