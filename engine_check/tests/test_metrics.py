"""Pages from SGLang's and vLLM's own collectors: as saved scrapes, and through a real Prometheus across a restart."""

import json
import subprocess
from pathlib import Path

import pytest
from pytest import approx

from engine_check.engines import ENVIRONMENT, SETTINGS
from moeplan.files.metrics.reader import observe
from tests.moeplan.files.metrics.mock_pages import QUEUED, RUNNING, TRAFFIC, traffic
from tests.moeplan.files.metrics.mock_prometheus import INTERVAL_S, ROOT, observed_by_prometheus

REQUESTS_PER_PAGE = 30


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    command = [ENVIRONMENT / "bin/python", Path(__file__).with_name("render_metrics.py")]
    env = SETTINGS | {"PYTHONPATH": str(ROOT), "HOME": str(folder)}
    engines = ("sglang", "vllm")
    return {engine: json.loads(subprocess.check_output([*command, engine], env=env, cwd=folder)) for engine in engines}


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_two_saved_scrapes_are_of_one_instance(pages, tmp_path, engine):
    (tmp_path / "a").write_text(pages[engine][5])
    (tmp_path / "b").write_text(pages[engine][1])
    seen = observe([str(tmp_path)], None, "1h", ["aggregated"])
    assert traffic(seen) == approx(TRAFFIC, rel=1e-4) and seen.accept_length == approx(3, rel=0.005)
    assert (seen.engine, seen.requests) == (engine, 4 * REQUESTS_PER_PAGE)
    pool = seen.pools["aggregated"]
    assert (pool.targets, pool.ranks, pool.running, pool.queued) == (1, 2, 2 * RUNNING, 2 * QUEUED)
    assert pool.cache_used == 0.5


def test_prometheus_recovers_the_traffic_across_a_restart(pages, tmp_path):
    mocks = [
        {"labels": {"job": engine}, "pages": [*engine_pages, None, *engine_pages]}
        for engine, engine_pages in pages.items()
    ]
    questions = {engine: {"phases": ["aggregated"], "labels": [f"job={engine}"]} for engine in pages}
    for seen in observed_by_prometheus(tmp_path, mocks, questions).values():
        assert {key: seen[key] for key in TRAFFIC} == approx(TRAFFIC, rel=0.02)
        assert seen["pools"]["aggregated"]["requests_per_s"] == approx(REQUESTS_PER_PAGE / INTERVAL_S, rel=0.02)
        assert "A restart" in " ".join(seen["notes"])
