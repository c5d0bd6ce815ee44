"""The scripts around the engines, and the command that writes them."""

import json

import pytest

from costmodel.errors import InputError
from moeplan.api.export import launch_files

HOSTILE = '/models/it\'s "v3" $(touch pwned) `touch pwned` ${HOME} *\\ #é\n; touch pwned\n'


def test_each_node_gets_its_rank_and_its_instances_head(planned, exported):
    fleet = exported(planned("rack"))
    for pool in fleet.plan.pools:
        for nodes in pool.nodes:
            for rank, node in enumerate(nodes):
                call = fleet.call("node.sh", node, "--log-level", "a b")
                assert (call["--disaggregation-mode"], call["--tp-size"]) == (pool.phase, pool.gpus)
                assert (call["--nnodes"], call["--node-rank"]) == (len(nodes), rank)
                assert call["--dist-init-addr"].startswith(f"node{nodes[0]}:")
                assert call.argv[-2:] == ["--log-level", "a b"]
                assert "CUDA_VISIBLE_DEVICES" not in call.env


def test_instances_on_one_node_share_no_gpu_and_no_port(planned, exported):
    fleet = exported(planned("shared node", recorded=True))
    (fleet.folder / "hosts.txt").unlink()  # one node needs none
    calls = fleet.run("node.sh", 0)
    gpus = [int(gpu) for call in calls for gpu in call.env["CUDA_VISIBLE_DEVICES"].split(",")]
    assert sorted(gpus) == list(range(fleet.plan.gpus.used))
    for flag in ("--port", "--dist-init-addr"):
        assert len({call[flag] for call in calls}) == len(calls) > 1
    assert len({json.loads(call["--kv-events-config"])["endpoint"] for call in calls}) == len(calls)
    urls = {word for word in fleet.call("router.sh").argv if word.startswith("http")}
    assert urls == {f"http://127.0.0.1:{call['--port']}" for call in calls}
    fleet.run("node.sh", 0, status=3, STATUS="3")


def test_the_router_is_told_each_prefill_instances_bootstrap_port(planned, exported):
    fleet = exported(planned("shared node", recorded=True), engine_version="0.5")
    words = " ".join(fleet.call("router.sh").argv)
    calls = fleet.run("node.sh", 0)
    assert {call["--disaggregation-mode"] for call in calls} == {"prefill", "decode"}
    for call in calls:
        phase = call["--disaggregation-mode"]
        bootstrap = f" {call['--disaggregation-bootstrap-port']}" if phase == "prefill" else ""
        assert f"--{phase} http://127.0.0.1:{call['--port']}{bootstrap} --" in words


@pytest.mark.parametrize(("name", "engine"), [("wide", "sglang"), ("wide", "vllm"), ("plain", "trtllm")])
def test_a_hostile_path_and_name_stay_text(planned, exported, name, engine):
    plan = planned(name, engine)
    problem = plan.problem.replace(model=plan.problem.model_spec().replace(name=HOSTILE))
    fleet = exported(plan.model_copy(update={"problem": problem}), model_path=HOSTILE)
    assert HOSTILE in fleet.call("decode.sh", 0, 0).argv
    assert fleet.clients()[0]["--model"] == HOSTILE
    assert HOSTILE * 2 in fleet.call("node.sh", 0, MODEL=HOSTILE * 2).argv
    assert not list(fleet.root.rglob("pwned"))


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("<b>[a](b) *c* `d` _e_ f_g\n# h", r"\<b\>\[a\](b) \*c\* \`d\` \_e\_ f_g \# h"),
        ("    - a", r"\- a"),
        ("1. a", r"1\. a"),
    ],
)
def test_a_name_stays_text_in_the_readme(planned, name, written):
    plan = planned("wide")
    problem = plan.problem.replace(model=plan.problem.model_spec().replace(name=name, hf_ids=()))
    readme = launch_files(plan.model_copy(update={"problem": problem})).files["launch/README.md"]
    assert f"\n{written} on 48 x h200" in readme
    assert "<b>" not in readme  # nor in the note that asks for a checkpoint


def test_scripts_name_what_is_wrong(planned, exported):
    fleet = exported(planned("wide"))
    hosts = fleet.folder / "hosts.txt"
    assert "Usage: decode.sh INSTANCE RANK" in fleet.run("decode.sh", status=2)
    assert "RANK must be 0 to 3" in fleet.run("decode.sh", 0, 4, status=2)
    assert "NODE must be 0 to 5" in fleet.run("node.sh", "first", status=2)
    hosts.write_bytes(b"# rack 1\r\n\r\n" + b"\r\n".join(b"10.0.0.%d slots=8" % n for n in range(6)))
    assert fleet.call("node.sh", 0)["--dist-init-addr"].startswith("10.0.0.0:")
    hosts.write_text("one\ntwo\n")
    assert "lists 2 nodes, and the plan needs 6" in fleet.run("router.sh", status=2)
    hosts.write_text("http://one\n")
    assert "no host name" in fleet.run("router.sh", status=2)
    hosts.unlink()
    assert "List the 6 nodes" in fleet.run("node.sh", 0, status=2)


@pytest.mark.parametrize("cause", ["other dtype", "no id"])
def test_without_a_fitting_checkpoint_the_user_names_one(planned, exported, cause):
    plan = planned("plain")
    nameless = plan.problem.model_spec().replace(hf_ids=())
    problem = plan.problem.replace(**{"expert_dtype": "bf16"} if cause == "other dtype" else {"model": nameless})
    fleet = exported(plan.model_copy(update={"problem": problem}))
    assert "--model-path" in fleet.notes[0]
    assert fleet.notes[0] in fleet.run("node.sh", 0, status=2)
    assert fleet.call("node.sh", 0, MODEL="/mine")["--model-path"] == "/mine"


def test_a_placement_of_another_plan_is_refused(planned):
    plan = planned("shared node", recorded=True)
    other = plan.pools[0].replace(redundant_experts=plan.pools[0].redundant_experts + 2)
    with pytest.raises(InputError, match="Run `moeplan optimize` again"):
        launch_files(plan.model_copy(update={"pools": [other, *plan.pools[1:]]}))


def test_the_command_lists_its_files_and_removes_stale_ones(cli, planned, tmp_path):
    planned("shared node", recorded=True).save("plan")
    document = json.loads(cli("export", "plan", "--json").stdout)
    launch = tmp_path / "moeplan-out/launch"
    files = [path for path in launch.rglob("*") if path.is_file()]
    assert {f"launch/{path.relative_to(launch)}" for path in files} == set(document["files"])
    assert document["model_path"] == "Qwen/Qwen3-30B-A3B"
    assert all("not launched" in path.read_text() for path in files if path.suffix != ".json")

    (launch / "hosts.txt").write_text("mine\n")
    (tmp_path / "plan.json").write_text(planned("tp over nodes").to_json())
    assert "aggregated.sh" in cli("export", "plan.json").stdout
    assert {path.name for path in launch.rglob("*") if "prefill" in path.name or "hosts" in path.name} == {"hosts.txt"}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"engine": "deepseek"}, [], "no public launcher"),
        ({"engine": "trtllm", "gpu": "mi300x"}, [], "does not run on mi300x"),
        ({}, ["--engine-version", "0.4"], "one of 0.5.10"),
        ({}, ["--engine-version", "latest"], "one of 0.5.10"),
        ({"engine": "vllm"}, ["--engine-version", "0.5"], "one of 0.35.0"),
        ({}, ["--model-path", ""], "Hugging Face id"),
    ],
)
def test_what_cannot_be_exported_writes_nothing(cli, planned, tmp_path, changes, options, message):
    plan = planned("wide")
    (tmp_path / "plan.json").write_text(plan.model_copy(update={"problem": plan.problem.replace(**changes)}).to_json())
    assert message in cli("export", "plan.json", *options, status=2).stderr
    assert not (tmp_path / "moeplan-out").exists()
