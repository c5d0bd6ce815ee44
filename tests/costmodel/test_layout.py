"""A searched field is declared in one place."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
NEW_FIELD = """\
    lanes: Count = declare(int, 1, 4, default=1, label="Lanes", help="Made up.", tried=lambda system: (1, 2))
    # fmt: on
"""


def test_one_declaration_reaches_pins_options_plans_tables_and_studies(tmp_path):
    source = tmp_path / "source"
    for package in ("moeplan", "studies", "optimizer", "constraints", "costmodel"):
        shutil.copytree(ROOT / package, source / package)
    table = source / "costmodel/layout.py"
    table.write_text(table.read_text("utf-8").replace("    # fmt: on\n", NEW_FIELD), "utf-8")

    def moeplan(arguments):
        command, env = [sys.executable, "-m", "moeplan", *arguments.split()], os.environ | {"PYTHONPATH": str(source)}
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    problem = "--slo 20tps --gpus 4 --model qwen3-30b-a3b --pin decode.lanes=3"
    assert "Lanes" in moeplan(f"optimize {problem} --storage study.journal --out . --verbose")
    pools = json.loads((tmp_path / "plan.json").read_text())["pools"]
    assert {pool["phase"]: pool["lanes"] for pool in pools} == {"prefill": 1, "decode": 3}
    assert (tmp_path / "front.csv").read_text().splitlines()[0].split(",").index("pool_lanes") > 28
    assert "Lanes" in (tmp_path / "report.html").read_text("utf-8")
    assert "prefill_lanes" in (tmp_path / "study.journal").read_text()

    assert json.loads(moeplan("estimate --gpus 8 --batch-per-gpu 1 --lanes 2 --json"))["instance"]["lanes"] == 2
    (tmp_path / "rows.csv").write_text("gpus,batch_per_gpu,lanes\n8,1,2\n8,1,9\n")
    assert ["error" in row for row in json.loads(moeplan("estimate --points rows.csv --json"))["rows"]] == [False, True]
    assert "Wrote" in moeplan(f"report {ROOT / 'tests/samples/plan-v1'} --out old")
