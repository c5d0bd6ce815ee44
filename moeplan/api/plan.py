"""The Plan that programs get: plan.json's fields, and saving them with the files that are drawn from them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from costmodel.errors import InputError
from moeplan.api.arguments import known_keywords
from moeplan.api.results import html_table
from moeplan.documents.migrations import current_plan
from moeplan.documents.plan import PlanDocument
from moeplan.documents.versions import Document, read_document
from moeplan.documents.wording import fleet_text, headline, pool_text, speed_text
from moeplan.files.csv_output import csv_text
from moeplan.files.output import write_files
from moeplan.report import plan_report

FIRST_COLUMNS = (  # of a pool in front.csv; its other fields follow, so that a new one moves none of these
    *("phase", "instances", "gpus", "ep", "dp", "attention_tp", "redundant_experts", "node_limited", "all_to_all"),
    *("microbatches", "comm_sms", "draft_tokens", "accept_length", "batch_per_gpu", "tokens_per_gpu", "tok_s_per_gpu"),
    *("tpot_ms", "ttft_ms", "utilization", "packing", "imbalance", "memory_gib", "memory_limit_gib", "bottleneck"),
    "batch_limited_by",
)


class Plan(PlanDocument, Document):
    def save(self, out: str | Path) -> None:
        """Write plan.json, front.csv, the placements and report.html into a folder, all or none."""
        write_files(Path(out), "optimize", self.files(), self._inputs)

    def _brief(self) -> str:
        figures = f"{self.tok_s:,.0f} tok/s on {self.gpus.used:,} GPUs, {speed_text(self.tok_s_per_user)} per user"
        return f"{figures}; {fleet_text(self.pools)}"

    def _repr_html_(self) -> str:
        heading = ["Pool", "Instances", "GPUs each", "Layout", "Batch/GPU", "tok/s/GPU", "TPOT ms", "TTFT ms", "GiB"]
        rows = [
            [
                *(p.phase, f"{p.instances:,}", p.gpus, pool_text(p)),
                f"{p.batch_per_gpu:g} req" if p.batch_per_gpu else f"{p.tokens_per_gpu:g} tok",
                f"{p.tok_s_per_gpu:,.0f}",
                *(f"{figure:,.1f}" if figure else figure for figure in (p.tpot_ms, p.ttft_ms, p.memory_gib)),
            ]
            for p in self.pools
        ]
        figures = f"{self.tok_s:,.0f} tok/s (80% interval {self.tok_s_low:,.0f} to {self.tok_s_high:,.0f})"
        return html_table(f"{headline(self)}: {figures}", [heading, *rows])

    def files(self) -> dict[str, str]:
        files = {Path(pool.placement).name: self.placement(pool).to_json() for pool in self.pools}
        files |= {"front.csv": csv_text(self._front_rows()), "report.html": plan_report(self)}
        return files | {"plan.json": self.to_json()}

    def _front_rows(self) -> list[dict[str, Any]]:
        return [
            {"point": number}
            | point.model_dump(include={"tok_s", "tok_s_per_user", "tok_s_per_gpu"})
            | {f"pool_{name}": value for name, value in (dict.fromkeys(FIRST_COLUMNS) | pool.model_dump()).items()}
            for number, point in enumerate(self.points)
            for pool in point.pools
        ]


def as_plan(given: Plan | str | Path) -> Plan:
    if isinstance(given, str | os.PathLike):
        return load_plan(given)
    if not isinstance(given, Plan):
        raise InputError(f"the plan is {given!r:.60}. Give what `optimize` returned, or the path of a plan.json.")
    return given


@known_keywords()
def load_plan(path: str | Path) -> Plan:
    """Open a plan.json, or the one in a folder."""
    path = Path(path)
    plan = Plan.parse(current_plan(read_document(path, "plan.json", "pools")), str(path))
    plan._folder = (path if path.is_dir() else path.parent).absolute()
    for pool in plan.pools:  # now, since a later run may replace them; a fault is raised where one is needed
        with suppress(InputError):
            plan.placement(pool)
    return plan
