"""Processes as a renderer gets them, and their values in bash."""

import json
import subprocess

import pytest

from moeplan.api.export import launch_files
from moeplan.launch.process import NodeAddress, Port, StartRank, Text, Variable, pieces, placeholders
from moeplan.launch.render.bash import quote


@pytest.mark.parametrize(
    ("name", "engine", "ports", "files"),
    [
        ("wide", "sglang", ["http", "rendezvous", "bootstrap", "kv-events"], []),
        ("wide", "vllm", ["http", "rendezvous", "side-channel"], []),
        ("plain", "trtllm", ["http"], ["prefill.yaml"]),
    ],
)
def test_processes_list_their_ports_and_files_and_hold_no_bash(planned, name, engine, ports, files):
    launcher = launch_files(planned(name, engine)).launcher
    leader, router = launcher.leaders["prefill"], launcher.router()
    assert ([port.name for port in leader.ports], [file.name for file in leader.files]) == (ports, files)
    assert [port.number(first_gpu=4) for port in router.ports] == [8000]
    for process in (leader, launcher.worker(launcher.deployment.services[0]), router, launcher.client().process):
        values = [*process.program, *sum(process.arguments, ()), *process.env.values()]
        text = " ".join(piece for value in values for piece in pieces(value) if isinstance(piece, str))
        assert "$" not in text
        assert "srun" not in text


def test_a_vllm_worker_differs_from_its_leader_only_in_not_serving(planned):
    launcher = launch_files(planned("wide", "vllm")).launcher
    service = launcher.deployment.services[1]
    leader, worker = launcher.leader(service).arguments, launcher.worker(service).arguments
    assert [argument[0] for argument in leader if argument not in worker] == ["--host", "--port", "--api-server-count"]
    worker_only = [argument for argument in worker if argument not in leader]
    assert worker_only == [("--headless",), ("--data-parallel-start-rank", StartRank(8))]


def test_placeholders_inside_json_are_filled_in_and_the_rest_stays_text():
    text = """it's "$HOME" `id` \\"""
    value = {
        text: [Port("p", 100, stride=10), StartRank(8), Variable.NODE_RANK, None, {}],
        "url": Text((text, NodeAddress(1), ":", Port("p", 100))),
        "head": Variable.HEAD_ADDRESS,
    }
    assert len(placeholders(value)) == 6
    script = f"first_gpu=2 rank=3 head=a addresses=(a b); printf %s {quote(value)}"
    printed = json.loads(subprocess.check_output(["bash", "-uc", script]))
    assert printed == {text: [120, 24, 3, None, {}], "url": f"{text}b:102", "head": "a"}
