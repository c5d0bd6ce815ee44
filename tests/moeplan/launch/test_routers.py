"""The real sglang-router and vllm-router, started by the exported router.sh before mock workers."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

import moeplan
from moeplan.api.export import launch_files

ROUTERS = Path(os.environ.get("ROUTERS_VENV") or Path(__file__).parents[3] / ".venv-routers").resolve()
KEY = "a-key_$(of)'ours"
PINS = {
    "disaggregated": ["prefill.gpus=2", "prefill.attention_tp=1", "decode.gpus=2", "decode.attention_tp=1"],
    "aggregated": ["aggregated.gpus=2", "aggregated.attention_tp=1"],
}
PROMPTS = [letter * 200 + str(turn) for turn in range(6) for letter in "abcd"]


@cache
def plan(engine, mode, cache_hit):
    """Four instances on one node; disaggregated, two of each phase."""
    problem = {"model": "qwen3-30b-a3b", "gpu": "h200", "gpus": 8, "input_len": 4000, "cache_hit": cache_hit}
    found = moeplan.optimize(moeplan.Problem(slo="1tps", engine=engine, pin=PINS[mode], search="exhaustive", **problem))
    if mode == "aggregated":
        return found
    places = zip(found.pools, ([0, 2], [4, 6]), strict=True)
    pools = [pool.replace(instances=2, nodes=[[0], [0]], first_gpu=first_gpu) for pool, first_gpu in places]
    return found.model_copy(update={"pools": pools})


@pytest.fixture
def routed(tmp_path, without_fronts):
    if not (ROUTERS / "bin/vllm-router").exists():
        pytest.skip("the routers are not installed; run `make routers`")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("there is no network namespace to keep the routers in (`unshare -rn`)")

    def run(engine, mode, cache_hit, **env):
        checkpoint = tmp_path / "checkpoint"
        checkpoint.mkdir()
        words = {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}
        (checkpoint / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": words}))
        version = "0.5.20" if engine == "sglang" else None
        export = launch_files(plan(engine, mode, cache_hit), version, str(checkpoint))
        export.save(tmp_path)
        roles = {i.port: s.pool.phase for s in export.launcher.deployment.services for i in s.instances}
        job = {"script": str(tmp_path / "launch/router.sh"), "roles": roles, "engine": engine, "prompts": PROMPTS}
        env |= {"PATH": f"{ROUTERS / 'bin'}:{os.environ['PATH']}", "HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        command = [
            sys.executable,
            Path(__file__).with_name("mock_fleet.py"),
            json.dumps(job | {"model": str(checkpoint)}),
        ]
        done = subprocess.run(["unshare", "-rn", *command], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout) | {"roles": roles, "log": done.stderr}

    return run


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize("mode", list(PINS))
@pytest.mark.parametrize(("cache_hit", "env"), [(0, {}), (0.5, {"API_KEY": KEY})])
def test_a_request_goes_through_the_workers_and_back(routed, engine, mode, cache_hit, env):
    report = routed(engine, mode, cache_hit, **env)
    homes = {}
    for prompt, first_line in zip(PROMPTS, report["first_lines"], strict=True):
        calls = {call["role"]: call for call in report["served"] if call["request"]["prompt"] == prompt}
        assert calls.keys() == set(report["roles"].values())
        first, last = calls.get("prefill") or calls["aggregated"], calls.get("decode") or calls["aggregated"]
        assert f"from {last['port']}" in first_line
        if first is not last and engine == "sglang":
            assert first["request"]["bootstrap_room"] == last["request"]["bootstrap_room"]
            assert last["request"]["bootstrap_port"] == 8998 + first["port"] - 30000
        elif first is not last:
            assert last["request"]["kv_transfer_params"]["remote_port"] == first["port"]
        homes.setdefault(prompt[0], set()).add(first["port"])
    follows_prefixes = cache_hit and (engine, mode) != ("sglang", "disaggregated")
    if follows_prefixes:
        assert [len(ports) for ports in homes.values()] == [1, 1, 1, 1]
    if not follows_prefixes or mode == "disaggregated":
        streams = Counter(call["port"] for call in report["served"])
        loads = [streams[port] for port, role in report["roles"].items() if role != "prefill"]
        by_pairs = (engine, mode) == ("vllm", "aggregated")  # power_of_two evens them only roughly
        assert max(loads) - min(loads) <= (7 if by_pairs else 1)
    assert report["listening"] == ["127.0.0.1"]
    if env:
        assert report["without_key"] == [401, 401, 401]
        assert KEY not in report["server_info"] + report["log"]
