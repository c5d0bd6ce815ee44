"""Tuning over --candidates: each benchmark is one row, and the plan is that of the best row."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from costmodel.calibration.profile import Profile
from costmodel.errors import Infeasible, InputError, warn
from costmodel.layout import FIELDS
from moeplan.api.optimize import plan_for
from moeplan.api.plan import Plan
from moeplan.api.tuning.instance_results import check_run
from moeplan.api.tuning.listed import columns_of, parsed
from moeplan.api.tuning.results import Result, figures_in
from moeplan.api.tuning.setup import Setup
from moeplan.api.tuning.subject import Assessment, Best
from moeplan.documents import tasks
from moeplan.documents.problem import BUDGETS, Problem
from moeplan.files.csv_output import csv_text
from moeplan.files.results.reader import BenchResult
from studies.calibration.data import Row
from studies.fleets import FleetPoint
from studies.points import Point, usual_kv_dtype
from studies.pools import MeasuredPool, PlannedPool
from studies.tune.benchmark import Benchmark, Cells, Figures
from studies.tune.candidates import Candidate, CandidatePrior, best_measured

NEAR = 0.1  # by so much may a run's lengths differ from its row's
LEAST_IN_FLIGHT = 0.7  # of a row's concurrency, as the mean over a run that ramps up and drains
PREFILL_ROOM = 4  # times its own GPUs or a node: the budget of a plan around one decode instance
_FREE = {"source", "notes", "origin", "pair", "group", "accept_length", *Figures.model_fields}


class ListSubject:
    def __init__(self, setup: Setup, most_gpus: float) -> None:
        self.most_gpus = most_gpus
        self.setup = setup
        self.listed = setup.candidates or []
        self.columns = columns_of(self.listed[0].cells)
        self.candidates = []
        for listed, (id_, row) in zip(self.listed, parsed([listed.cells for listed in self.listed]), strict=True):
            if isinstance(row, str):
                raise InputError(f"candidate {id_}: {row}")
            self.candidates.append(Candidate(listed.cells, row))

    def row_of(self, columns: Cells) -> Row:
        return next(candidate.row for candidate in self.candidates if candidate.columns["id"] == columns["id"])

    def assess(self, profile: Profile, done: Sequence[Benchmark]) -> Assessment:
        slo = tasks.promise(self.setup.problem).slo
        prior = CandidatePrior(self.candidates, profile, slo, self.most_gpus)
        best, tok_s_per_gpu = best_measured(self.candidates, done, slo)
        if best is None:
            return Assessment(None, prior)
        return Assessment(self._plan(best, profile), prior, Best(best.columns["id"], tok_s_per_gpu))

    def _plan(self, best: Candidate, profile: Profile) -> Plan | None:
        """The plan of the best row, in the user's budget, or else on the row's GPUs."""
        row = best.row
        problem = self.setup.problem
        points = [row.prefill, row.decode] if isinstance(row, FleetPoint) else [row]
        decoder = points[-1]
        workload = points[0].workload
        options: dict[str, Any] = problem.model_dump(include={"slo", "ttft", "price", "seed", "loads"})
        options |= problem.model_dump(include=set(BUDGETS)) if self.setup.has_budget else {"gpus": best.gpus}
        options |= {name: getattr(decoder, name) for name in ("model", "gpu", "network", "a2a_library", "expert_dtype")}
        options |= {"engine": decoder.engine.name, "kv_dtype": usual_kv_dtype(decoder), "calibration": profile}
        options |= workload.model_dump(include={"input_len", "output_len", "cache_hit"})
        pins = {point.phase: _pins(point) for point in points}
        if isinstance(row, Point):
            pins[row.phase]["batch_per_gpu"] = row.batch_per_gpu
            if row.role.receives_cache and not self.setup.has_budget:  # with room for the prefill that it needs
                pins[row.phase]["instances"] = 1
                options["gpus"] = PREFILL_ROOM * max(row.gpus, row.gpu.gpus_per_node)
        else:  # no more requests than it was measured with
            ranks = row.decode_instances * row.decode.gpus / row.decode.tp_size
            pins["decode"]["batch_per_gpu"] = math.ceil(row.concurrency / ranks) / row.decode.tp_size
        if isinstance(row, FleetPoint) and not self.setup.has_budget:
            pins["prefill"]["instances"] = math.ceil(row.prefill_instances)
            pins["decode"]["instances"] = math.ceil(row.decode_instances)
        try:
            return plan_for(Problem(**options, pin=pins, allow_unconfirmed=True))
        except (Infeasible, InputError) as fault:
            warn(f"there is no plan.json, since the model cannot plan the best row, {best.columns['id']}: {fault}")
            return None

    def marked(self, plan: Plan, done: Sequence[Benchmark]) -> list[PlannedPool]:
        """The plan's pools, with the best row's measurement. A fleet's figures are of no single pool, and mark none."""
        best, _ = best_measured(self.candidates, done, tasks.promise(self.setup.problem).slo)
        if not (best and isinstance(best.row, Point)):
            return plan.pools
        row = best.row
        runs = (
            (benchmark.number, run) for benchmark in done for run in benchmark.trusted if run.columns["id"] == row.id
        )
        number, run = next(runs)
        figures = (run.measured or Figures()).model_dump(exclude={"output_tok_s"})
        loads = row.model_dump(include={"batch_per_gpu", "tokens_per_gpu"})
        measured = MeasuredPool(benchmark=number, covers_batch=True, **loads, **figures)
        return [pool.replace(measured=measured) if pool.phase == row.phase else pool for pool in plan.pools]

    def files(self, benchmark: Benchmark, plan: Plan | None, folder: Path) -> dict[str, str]:
        """The row as it was given, with what the options add to it."""
        listed = self.listed[benchmark.parameters["row"]]
        added = {name: value for name, value in listed.cells.items() if listed.as_given.get(name) is None}
        added.pop("cache_as_planned", None)  # the missing kv_dtype column says the same
        return {"points.csv": csv_text([listed.as_given | added])}

    def understood(self, benchmark: Benchmark, result: Result) -> tuple[Cells, Figures]:
        """What a result measured. Any other run than the row's is refused, since it is no candidate."""
        candidate = self.candidates[benchmark.parameters["row"]]
        asked = candidate.columns
        fix = f"Measure the row of points.csv, {candidate.columns['id']}."
        if isinstance(result, BenchResult):
            return asked, _of_run(candidate, result, fix)
        for name in sorted(asked.keys() & result.keys() - _FREE - {"model", "gpu"}, key=lambda name: name != "id"):
            value = result[name]
            wanted = asked[name]
            tolerance = NEAR if name in ("input_len", "output_len", "context") else 1e-3
            if value != wanted and not (isinstance(value, float) and abs(value - wanted) <= tolerance * wanted):
                raise InputError(f"the result has {name} {value}, and {wanted} was asked for. {fix}")
        [(_, measured_row)] = parsed([asked | {name: result[name] for name in ("model", "gpu") if name in result}])
        if measured_row != candidate.row:
            raise InputError(f"the result is of another model or GPU than was asked for. {fix}")
        return asked, figures_in(result)


def _pins(point: Point) -> dict[str, Any]:
    given = point.model_dump(include={name for name, declared in FIELDS.items() if point.role in declared.roles})
    sizes = {"ep": point.ep_size, "attention_tp": point.tp_size, "redundant_experts": point.redundant}
    usual = {"pp": 1, "cp": 1} | ({"draft_tokens": 0} if point.role.decodes else {})
    return usual | {name: value for name, value in given.items() if value and name != "batch_per_gpu"} | sizes


def _of_run(candidate: Candidate, run: BenchResult, fix: str) -> Figures:
    row = candidate.row
    if isinstance(row, Point):
        check_run(run, row.replace(ep=row.ep_size, attention_tp=row.tp_size, draft_tokens=row.draft_tokens or 0))
    workload = row.workload if isinstance(row, Point) else row.prefill.workload
    for name in ("input_len", "output_len"):
        if abs(getattr(run, name) / getattr(workload, name) - 1) > NEAR:
            raise InputError(
                f"{run.source} has {name} {getattr(run, name):,.0f}, not {getattr(workload, name):,.0f}. {fix}"
            )
    run = run.while_filled()
    if not LEAST_IN_FLIGHT <= run.concurrency / candidate.concurrency <= 1 + NEAR:
        raise InputError(
            f"{run.source} had {run.concurrency:,.0f} requests in flight, not {candidate.concurrency:,.0f}. {fix}"
        )
    times = {"tpot_ms": run.tpot_ms, "ttft_ms": run.ttft_ms}
    if isinstance(row, Point):
        return Figures(tok_s_per_gpu=run.output_tok_s / row.gpus, **times)
    return Figures(output_tok_s=run.output_tok_s, **times)
