"""`tune --run local` with SGLang's real benchmark client, against a mock server, with no network but loopback."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from engine_check.engines import ENVIRONMENT

ROOT = Path(__file__).parents[2]
STEP_S = 0.006
# Brings loopback up, which is all that a new network namespace has, and runs its arguments.
INSIDE = """
import fcntl, os, socket, struct, sys
assert [name for _, name in socket.if_nameindex()] == ["lo"]
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
PROBLEM = "--model qwen3-30b-a3b --gpu h200 --gpus 2 --slo 5tps --input-len 64 --output-len 16"
PINS = "--pin prefill.tokens_per_gpu=256 --pin decode.batch_per_gpu=8"  # loads that a mock keeps up with


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def test_the_whole_loop_measures_what_the_server_did(tmp_path):
    if subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("there is no network namespace to keep the client in (`unshare -rn`)")
    programs = tmp_path / "bin"
    checkpoint = tmp_path / "check point"
    for folder in (programs, checkpoint):
        folder.mkdir()
    python = ENVIRONMENT / "bin/python"
    commands = {"sglang": Path(__file__).with_name("mock_server.py"), "python3": "-m engine_check.inside.client"}
    for name, command in commands.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {python} {command} "$@"\n')
        (programs / name).chmod(0o755)
    words = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(200)}, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": words, "pre_tokenizer": {"type": "Whitespace"}}
    (checkpoint / "tokenizer.json").write_text(json.dumps(tokenizer))
    (checkpoint / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    env |= {"HF_HUB_OFFLINE": "1", "STEP_S": str(STEP_S), "STARTED": str(tmp_path / "started")}

    options = [*PROBLEM.split(), *PINS.split(), "--model-path", checkpoint, "--benchmarks", "2"]
    tune = ["-m", "moeplan", "tune", *options, "--run", "local", "--out", "tuned", "--json"]
    command = ["unshare", "-rn", sys.executable, "-c", INSIDE, *tune]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    logs = "".join(path.read_text()[-3000:] for path in tmp_path.glob("tuned/*/run.log"))
    assert done.returncode == 0, done.stderr + logs

    tuning = json.loads(done.stdout)
    servers = [json.loads(line) for line in (tmp_path / "started").read_text().splitlines()]
    assert tuning["done"] and [benchmark["status"] for benchmark in tuning["benchmarks"]] == ["measured"] * 2, logs
    for benchmark, server in zip(tuning["benchmarks"], servers, strict=True):
        assert not any(map(is_running, server["pids"]))
        for row in benchmark["rows"]:
            assert (row["phase"], row["input_len"]) == (server["disaggregation_mode"], 64)
            if row["phase"] == "decode":
                assert server["disaggregation_transfer_backend"] == "fake"
                assert row["output_len"] == 16 and row["measured"]["tpot_ms"] > 0.8e3 * STEP_S
            else:
                assert row["output_len"] == 1
                assert 0 < row["measured"]["tok_s_per_gpu"] < 64 / (2 * STEP_S)
    assert json.loads((tmp_path / "tuned/calibration.json").read_text())["own"]
