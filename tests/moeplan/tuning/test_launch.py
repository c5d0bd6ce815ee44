"""A benchmark's launch files, and the ready programs, with stand-ins for the engines and for Slurm."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import moeplan
from engine_check.manifests import started

PINS = {"decode": ["decode.gpus=16", "decode.draft_tokens=2", "prefill.gpus=32"]}
PINS["prefill"] = ["decode.gpus=32", "decode.draft_tokens=2", "prefill.gpus=16", "prefill.tokens_per_gpu=2048"]
# It is up once its worker has written both their ids.
SERVER = 'sleep 600 &\necho $$ $! >"$STATE/pids"\nwait'
CURL = 'test -s "$STATE/pids"'


def lone(out, phase, **options):
    tuning = moeplan.tune(
        slo="20tps", gpus=48, search="exhaustive", gpu="h200", pin=PINS[phase], out=out, benchmark_gpus=16, **options
    )
    launch = Path(tuning.benchmarks[0].folder) / "launch"
    (launch / "hosts.txt").write_text("10.0.0.1\n10.0.0.2\n")
    servers = started(launch)
    assert {server.pool for server in servers} == {phase}
    return tuning.benchmarks[0].rows, servers[0], launch


def test_sglang_decodes_alone_at_the_planned_acceptance(out):
    rows, server, launch = lone(out, "decode")
    assert server.settings["--disaggregation-transfer-backend"] == ["fake"]
    assert float(server.env["SGLANG_SIMULATE_ACC_LEN"]) == pytest.approx(rows[0]["accept_length"], abs=1e-3)
    assert int(server.settings["--max-running-requests"][0]) == rows[-1]["concurrency"]
    assert "--fake-prefill" in (launch / "benchmark.sh").read_text() and not list(launch.glob("*router*"))


def test_sglang_prefills_alone_on_every_rank(out):
    rows, server, launch = lone(out, "prefill")
    assert server.settings["--load-balance-method"] == ["round_robin"] and "--speculative-algorithm" in server.settings
    assert (
        "SGLANG_SIMULATE_ACC_LEN" not in server.env and "--gsp-output-len 1 " in (launch / "benchmark.sh").read_text()
    )
    assert rows[0]["concurrency"] * 4383 * (1 - 0.563) >= 2 * 16 * rows[0]["tokens_per_gpu"]


def test_vllm_and_trtllm_decode_over_invented_caches(tmp_path):
    _, server, _ = lone(tmp_path / "vllm", "decode", engine="vllm")
    assert json.loads(server.settings["--kv-transfer-config"][0])["kv_connector"] == "DecodeBenchConnector"
    assert json.loads(server.settings["--speculative-config"][0])["rejection_sample_method"] == "synthetic"
    _, server, launch = lone(tmp_path / "trtllm", "decode", engine="trtllm")
    assert server.env["TRTLLM_DISAGG_BENCHMARK_GEN_ONLY"] == "1"
    assert "TRTLLM_DISAGG_BENCHMARK_GEN_ONLY=1" in (launch / "benchmark-router.sh").read_text()


@pytest.fixture
def ready(problem, out, tmp_path, isolated):
    """Starts a benchmark's run.sh, with these shell scripts as programs."""

    def start(target, **programs):
        launch = Path(moeplan.tune(problem.replace(gpus=2), out=out, target=target).benchmarks[0].folder) / "launch"
        folder = tmp_path / "bin"
        folder.mkdir()
        for name, text in programs.items():
            (folder / name).write_text(f"#!/bin/bash\n{text}\n")
            (folder / name).chmod(0o755)
        env = {"PATH": f"{folder}:/usr/bin:/bin", "STATE": str(tmp_path)}
        return isolated(launch / "run.sh", env=env, stderr=subprocess.PIPE)

    return start


def wait_for(path):
    deadline = time.monotonic() + 30
    while not (path.exists() and path.read_text()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return path.read_text().split()


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.parametrize(
    ("programs", "status", "message"),
    [
        ({"sglang": SERVER, "python3": "true"}, 0, ""),
        ({"sglang": SERVER, "python3": "false"}, 2, "the benchmark client failed"),
        ({"sglang": SERVER, "python3": 'rm "$STATE/pids"; false'}, 1, "stopped under load"),
        ({"sglang": "echo CUDA out of memory; false", "python3": "true"}, 1, "CUDA out of memory"),
        ({"python3": "true"}, 2, "sglang is not on the PATH"),
    ],
)
def test_the_local_program_tells_a_failed_instance_from_other_faults(ready, programs, status, message):
    program = ready("shell", curl=CURL, **programs)
    assert message in program.communicate()[1] and program.returncode == status


def test_the_local_program_stops_what_it_started(ready, tmp_path):
    program = ready("shell", curl=CURL, sglang=SERVER, python3='echo $$ >"$STATE/client"; exec sleep 600')
    pids = wait_for(tmp_path / "pids") + wait_for(tmp_path / "client")
    assert all(map(is_running, pids))
    program.send_signal(signal.SIGTERM)
    assert program.wait() == 2 and not any(map(is_running, pids))


@pytest.mark.parametrize(
    ("sbatch", "status"),
    [
        ("echo '7;cluster'", 0),
        ("echo 7; echo 'Error: a process stopped' >slurm-7.out; exit 2", 1),
        ("echo 7; echo 'Error: a process stopped' >slurm-7.out; echo 'sglang: not found' >slurm-7-a.out; exit 2", 2),
        ("echo 7; echo 'CANCELLED DUE TO TIME LIMIT' >slurm-7.out; exit 1", 2),
        ("echo 'invalid account' >&2; exit 1", 2),
    ],
)
def test_the_slurm_program_does_so_too(ready, sbatch, status):
    program = ready("slurm", sbatch=sbatch)
    program.communicate()
    assert program.returncode == status


def test_the_slurm_program_cancels_its_own_job(ready, tmp_path):
    scancel = 'echo "$@" >"$STATE/cancelled"; kill "$(cat "$STATE/waiting")"'
    program = ready("slurm", sbatch='echo 7; sleep 0.5; echo $$ >"$STATE/waiting"; exec sleep 600', scancel=scancel)
    wait_for(tmp_path / "waiting")
    program.send_signal(signal.SIGTERM)
    assert program.wait() == 2 and wait_for(tmp_path / "cancelled") == ["7"]


def test_a_fault_of_the_machine_is_not_held_against_the_layout(problem, out, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join(["/usr/bin", "/bin"]))
    with pytest.raises(moeplan.InputError, match="is not on the PATH"):
        moeplan.tune(problem, out=out, run="local")
    assert moeplan.tune(out=out).benchmarks[0].status == "waiting"


def test_a_program_ends_with_the_call_that_started_it(out, tmp_path):
    program = tmp_path / "program"
    program.write_text(f"#!/bin/sh\necho $$ >{tmp_path}/pid; exec sleep 600")
    program.chmod(0o755)
    options = ["--slo", "50tps", "--gpus", "1", "--model", "qwen3-30b-a3b", "--gpu", "h200", "--run", program]
    call = subprocess.Popen(
        [sys.executable, "-m", "moeplan", "tune", *options, "--out", out], stdout=subprocess.DEVNULL
    )
    [pid] = wait_for(tmp_path / "pid")
    call.kill()
    call.wait()
    deadline = time.monotonic() + 30
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(pid)
