"""Tuning a problem: each benchmark is one instance of a layout that its plan might use."""

import json
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from costmodel.calibration.profile import Profile
from costmodel.errors import warn
from costmodel.roles import Phase
from moeplan.api.assemble import placement_of
from moeplan.api.export import lone_launch_files
from moeplan.api.optimize import Swept, finished, swept
from moeplan.api.plan import Plan
from moeplan.api.tuning import instance_results
from moeplan.api.tuning.instance_results import GPU_FILE, MODEL_FILE
from moeplan.api.tuning.results import Result
from moeplan.api.tuning.setup import Setup
from moeplan.api.tuning.subject import Assessment
from moeplan.documents import tasks
from moeplan.documents.hardware import hardware_text
from moeplan.files.csv_output import csv_text
from moeplan.files.models import AS_READ
from moeplan.files.points import POINTS
from moeplan.files.results.reader import BenchResult
from moeplan.launch.deployment import ExportedDeployment
from optimizer.budget import Supply
from optimizer.goal import Goal
from optimizer.placer import placings
from optimizer.task import Task
from studies.points import Point
from studies.pools import PlannedPool, PoolSummary
from studies.tune.benchmark import Benchmark, Cells, Figures
from studies.tune.contest import supported
from studies.tune.layouts import LayoutPrior
from studies.tune.record import measured_pool


class ProblemSubject:
    columns = POINTS._replace(means=(*POINTS.means, "concurrency"))

    def __init__(self, setup: Setup, most_gpus: float) -> None:
        self.most_gpus = most_gpus
        self.problem = setup.problem
        self.settings = setup.settings

    def row_of(self, columns: Cells) -> Point:
        problem = self.problem
        fields = {name: value for name, value in columns.items() if name in Point.model_fields}
        gpu = problem.gpu_spec(columns["phase"]).on(problem.network)
        specs = {"model": problem.model_spec(), "gpu": gpu, "engine": problem.engine_spec()}
        return Point.parse(fields | specs, f"row {columns.get('id')}")

    def assess(self, profile: Profile, done: Sequence[Benchmark]) -> Assessment:
        begun = swept(self.problem.replace(calibration=profile) if done else self.problem)
        plan = finished(begun, narrow=lambda search: supported(search, begun.goal, done))
        prior = LayoutPrior(begun.search, _in_budget(begun, plan), plan.workload, plan.pools, done, self.most_gpus)
        return Assessment(plan, prior)

    def marked(self, plan: Plan, done: Sequence[Benchmark]) -> list[PlannedPool]:
        return [pool.replace(measured=measured_pool(dict(pool), done)) for pool in plan.pools]

    def files(self, benchmark: Benchmark, plan: Plan | None, folder: Path) -> dict[str, str]:
        assert plan and benchmark.pool
        names, files = self._named_system(benchmark.pool.phase, folder)
        blank = dict.fromkeys(POINTS.measured)
        rows = [{"id": None} | names | _as_numbers(run.columns) | blank for run in benchmark.asked]
        return self._launch_files(benchmark, benchmark.pool, plan) | files | {"points.csv": csv_text(rows)}

    def _named_system(self, phase: Phase, folder: Path) -> tuple[Cells, dict[str, str]]:
        """The columns that name the system, and a file for a model or a GPU that is no preset."""
        problem = self.problem
        files = {}
        model = problem.model
        gpu = problem.prefill_gpu if phase == "prefill" and problem.prefill_gpu else problem.gpu
        if not isinstance(model, str):
            files[MODEL_FILE] = json.dumps({AS_READ: model.model_dump(mode="json")}, indent=1)
            model = str(folder / MODEL_FILE)
        if not isinstance(gpu, str):
            files[GPU_FILE] = hardware_text(gpu)
            gpu = str(folder / GPU_FILE)
        names = {"model": model, "gpu": gpu, "engine": problem.engine}
        return names | problem.model_dump(include={"draft_model", "network"}, exclude_none=True), files

    def _launch_files(self, benchmark: Benchmark, pool: PoolSummary, plan: Plan) -> dict[str, str]:
        problem = self.problem
        settings = self.settings
        if pool.expert_gpus or not problem.engine_spec().launcher:
            warn("moeplan knows no launcher for this instance, so a benchmark has only its points.csv.")
            return {}
        nodes = list(range(math.ceil(pool.gpus / problem.gpu_spec(pool.phase).gpus_per_node)))
        lone = PlannedPool(**dict(pool), placement="of the benchmark", nodes=[nodes], first_gpu=[0])
        if problem.loads_of(pool.phase):
            system = tasks.systems(problem, plan.workload)[pool.phase]
            [placing], _ = placings(system, pool.candidate(plan.workload))
            plan = plan.model_copy()
            plan._placements = {lone.placement: placement_of(self._task.placers[pool.phase], placing, system.model)}
        site = settings.site_options | {"prefill_partition": None}
        if pool.role.sends_cache and settings.prefill_partition:
            site["partition"] = settings.prefill_partition
        deployment = ExportedDeployment.alone(plan, lone, benchmark, settings.model_path)
        return lone_launch_files(deployment, settings.target, settings.trust_remote_code, **site).files

    @cached_property
    def _task(self) -> Task:
        return tasks.task(self.problem, tasks.trace(self.problem))

    def understood(self, benchmark: Benchmark, result: Result) -> tuple[Cells, Figures]:
        asked = self.row_of(benchmark.asked[0].columns)
        if isinstance(result, BenchResult):
            return instance_results.of_run(benchmark, asked, result)
        return instance_results.of_row(benchmark, asked, result)


def _in_budget(begun: Swept, plan: Plan) -> Goal:
    """The goal for the plan's budget. Under a demand, the budget is the nodes that the plan buys."""
    goal = begun.goal
    if goal.demand is None:
        return goal

    def gpus_in(supply: Supply) -> int:
        nodes = [
            node for pool in plan.pools if pool.phase in supply.phases for instance in pool.nodes for node in instance
        ]
        return (1 + max(nodes) - min(nodes)) * supply.node_gpus

    return Goal(goal.budget.resized(*map(gpus_in, goal.budget.supplies)), goal.preference)


def _as_numbers(columns: Cells) -> Cells:
    return {name: int(value) if isinstance(value, bool) else value for name, value in columns.items()}
