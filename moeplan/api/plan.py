"""The Plan that programs get: plan.json's fields, and saving them with the files that are drawn from them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from costmodel.errors import InputError
from moeplan.documents.plan import PlanDocument
from moeplan.documents.versions import read_document
from moeplan.files.output import write_files
from moeplan.files.tables import csv_text
from moeplan.report import plan_report
from studies.pools import FORMAT_1_FIELDS


class Plan(PlanDocument):
    _inputs: tuple[Path, ...] = PrivateAttr(())  # files that saving must not replace without keeping them

    def save(self, out: str | Path) -> None:
        """Write plan.json, front.csv, the placements and report.html into a folder, all or none."""
        write_files(Path(out), "optimize", self._files(), self._inputs)

    def _files(self) -> dict[str, str]:
        files = {Path(pool.placement).name: self.placement(pool).to_json() for pool in self.pools}
        files |= {"front.csv": csv_text(self._front_rows()), "report.html": plan_report(self)}
        return files | {"plan.json": self.to_json()}

    def _front_rows(self) -> list[dict[str, Any]]:
        return [
            {"point": number}
            | point.model_dump(include={"tok_s", "tok_s_per_user", "tok_s_per_gpu"})
            | {f"pool_{name}": value for name, value in (dict.fromkeys(FORMAT_1_FIELDS) | pool.model_dump()).items()}
            for number, point in enumerate(self.points)
            for pool in point.pools
        ]


def load_plan(path: str | Path) -> Plan:
    """Open a plan.json, or the one in a folder."""
    path = Path(path)
    plan = Plan.parse(read_document(path, "plan.json", "pools"), str(path))
    plan._folder = (path if path.is_dir() else path.parent).absolute()
    for pool in plan.pools:  # now, since a later run may replace them; a fault is raised where one is needed
        with suppress(InputError):
            plan.placement(pool)
    return plan
