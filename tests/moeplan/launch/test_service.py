"""Who can reach an export, and what its clients get: addresses, the API key, remote code, names and parsers."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from costmodel import catalog
from costmodel.errors import InputError
from engine_check.manifests import expand, manifests, started
from moeplan.api.export import launch_files
from moeplan.launch.chat_formats import UNKNOWN, chat_format

KEY = "-a key $(touch pwned)'"
ENGINES = [("sglang", None), ("sglang", "0.5.20"), ("vllm", None), ("trtllm", None)]


def with_model(plan, **fields):
    problem = plan.problem.replace(model=plan.problem.model_spec().replace(**fields))
    return plan.model_copy(update={"problem": problem})


def router_host(fleet, **env):
    call = fleet.call("router.sh", TMPDIR=str(fleet.root), **env)
    if "-c" in call.argv[1:3]:
        return yaml.safe_load(Path(call["-c"]).read_text())["hostname"]
    assert "--prometheus-host" not in call.argv or call["--prometheus-host"] == call["--host"]
    return call["--host"]


# Addresses


@pytest.mark.parametrize(("engine", "version"), ENGINES)
def test_one_node_stays_on_loopback_though_it_has_a_hosts_file(planned, exported, engine, version):
    fleet = exported(planned("shared node", engine), engine_version=version)
    assert router_host(fleet) == "127.0.0.1"
    for call in fleet.run("node.sh", 0):
        words = " ".join([*call.argv, *call.env.values()])
        assert (call["--host"], call.env["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")
        assert not any(address in words for address in ("0.0.0.0", "//*", "node0"))


def test_a_worker_binds_the_ip_address_of_its_name(planned, exported):
    fleet = exported(planned("wide"))
    call = fleet.call("node.sh", 1, GETENT=r"127.0.1.1 STREAM\n10.0.0.7 STREAM\n10.9.9.9 DGRAM\n")
    assert call["--host"] == call.env["SGLANG_HOST_IP"] == "10.0.0.7"
    events = json.loads(call["--kv-events-config"])
    assert (events["endpoint"], events["bind"]) == ("tcp://10.0.0.7:10000", True)
    assert "by their IP addresses" in fleet.run("node.sh", 1, GETENT=r"127.0.1.1 STREAM\n", status=2)
    call = exported(planned("wide", "vllm")).call("node.sh", 0, GETENT=r"10.0.0.7 STREAM\n")
    assert call["--host"] == call.env["VLLM_HOST_IP"] == call.env["VLLM_NIXL_SIDE_CHANNEL_HOST"] == "10.0.0.7"


@pytest.mark.parametrize(("engine", "version"), ENGINES)
def test_listen_moves_only_the_services_router(planned, exported, engine, version):
    fleet = exported(planned("shared node", engine), engine_version=version, listen="front.example")
    assert router_host(fleet, GETENT=r"10.1.2.3 STREAM\n") == "10.1.2.3"
    assert fleet.clients("benchmark-fleet.sh")[0]["--base-url"] == "http://front.example:8000"
    assert "front.example" not in (fleet.folder / "benchmark-router.sh").read_text()
    assert {call["--host"] for call in fleet.run("node.sh", 0)} == {"127.0.0.1"}


@pytest.mark.parametrize(
    "options",
    [
        *({"listen": text} for text in ("", "10.0.0.1:80", "10.0.0.256", "0", "a;b", "$(id)", "-x", "::")),
        *({"served_name": text} for text in ("", "-x", "a:b", "a b", "a\nb", 3)),
        {"trust_remote_code": "no"},
    ],
)
def test_bad_options_are_refused(planned, options):
    with pytest.raises(InputError, match="Give"):
        launch_files(planned("wide"), **options)


@pytest.mark.parametrize("target", ["lws", "dynamo", "llm-d"])
@pytest.mark.parametrize("folder", ["", "trial"])
def test_a_network_policy_lets_in_only_the_deployment_and_the_scraper(planned, exported, target, folder):
    documents = manifests(exported(planned("wide"), target=target, name="chat").folder / folder)
    (policy,) = (document["spec"] for document in documents if document["kind"] == "NetworkPolicy")
    labels = {"app.kubernetes.io/instance": "chat-trial" if folder else "chat"}
    assert all(document["metadata"]["labels"] == labels for document in documents)
    assert (policy["policyTypes"], policy["podSelector"]["matchLabels"]) == (["Ingress"], labels)
    assert policy["podSelector"]["matchExpressions"][0]["values"] == ["prefill", "decode"]
    (rule,) = policy["ingress"]
    scraper = {"moeplan/metrics-scraper": "true"}
    router = [{"moeplan/router-of": labels["app.kubernetes.io/instance"]}] if target == "llm-d" else []
    assert [peer["matchLabels"] for each in rule["from"] for peer in each.values()] == [
        labels,
        scraper,
        scraper,
        *router,
    ]


# The key


def test_the_key_reaches_each_program_that_takes_one(planned, exported):
    fleet = exported(planned("shared node"))
    assert all(f"--api-key={KEY}" in call.argv for call in fleet.run("node.sh", 0, API_KEY=KEY))
    assert f"--worker-api-key={KEY}" in fleet.call("router.sh", API_KEY=KEY).argv
    assert not any("key" in word for word in fleet.call("decode.sh", 0, 0, API_KEY="").argv[3:] if word[0] == "-")

    fleet = exported(planned("shared node", "vllm"))
    server, router = fleet.call("decode.sh", 0, 0, API_KEY=KEY), fleet.call("router.sh", API_KEY=KEY)
    client = fleet.clients(API_KEY=KEY)[0]
    assert server.env["VLLM_API_KEY"] == router.env["OPENAI_API_KEY"] == client.env["OPENAI_API_KEY"] == KEY
    assert KEY not in " ".join(server.argv + router.argv + client.argv)
    assert "VLLM_API_KEY" not in fleet.call("decode.sh", 0, 0).env
    assert not list(fleet.root.rglob("pwned"))


def test_an_older_sglang_gets_no_key_beside_several_tokenizer_workers(planned, exported):
    fleet = exported(planned("wide"), engine_version="0.5.20")
    call = fleet.call("decode.sh", 0, 0, API_KEY="k")
    assert call["--tokenizer-worker-num"] > 1 and "--api-key=k" not in call.argv
    assert "decode servers take no key" in (fleet.folder / "README.md").read_text()
    assert "--api-key=k" in exported(planned("wide")).call("decode.sh", 0, 0, API_KEY="k").argv


@pytest.mark.parametrize(("engine", "shown"), [("sglang", f"--worker-api-key={KEY}"), ("vllm", "api_key_validation")])
def test_a_pod_takes_the_key_from_a_secret_that_may_be_missing(planned, exported, engine, shown):
    fleet = exported(planned("wide", engine), target="lws")
    (router,) = (document for document in manifests(fleet.folder) if document["kind"] == "Deployment")
    (container,) = router["spec"]["template"]["spec"]["containers"]
    secret = {"secretKeyRef": {"name": "moeplan-api-key", "key": "API_KEY", "optional": True}}
    assert {"name": "API_KEY", "valueFrom": secret} in container["env"]
    command = [expand(word, {}) for word in container["command"] + container["args"]]
    for env in ({}, {"API_KEY": KEY}):
        paths = {"PATH": f"{fleet.root / 'bin'}:/usr/bin:/bin", "CALLS": fleet.root / "calls"}
        subprocess.run(command, env=env | paths, check=True)
        (record,) = (fleet.root / "calls").glob("*.args")
        assert (shown in record.read_text(), "http://moeplan-decode-0" in record.read_text()) == (bool(env), True)
        record.unlink()


# The model


@pytest.mark.parametrize("engine", ["sglang", "vllm", "trtllm"])
def test_only_kimi_and_those_who_ask_run_the_checkpoints_code(planned, engine):
    def trusts(plan, **options):
        files = launch_files(plan, **options).files
        return any(flag in text for text in files.values() for flag in ("--trust-remote-code ", "--trust_remote_code "))

    plan = planned("plain", engine)
    kimi = with_model(plan, vocab=catalog.model("kimi-k2").vocab)
    assert [trusts(plan), trusts(plan, trust_remote_code=True), trusts(kimi)] == [False, True, True]
    models = map(catalog.model, catalog.names("models"))
    assert {m.name for m in models if chat_format(m, [m.name]).has_custom_tokenizer} == {"kimi-k2", "kimi-k2.5"}


@pytest.mark.parametrize(
    ("model", "names", "sglang", "vllm"),
    [
        ("deepseek-v3", ["deepseek-ai/DeepSeek-V3"], "deepseekv3 None", "deepseek_v3 None"),
        ("deepseek-v3", ["/m/DeepSeek-V3.1", "deepseek-r1"], "deepseekv31 deepseek-v3", "deepseek_v31 deepseek_v3"),
        ("deepseek-v3", ["/m", "deepseek-ai/DeepSeek-R1"], "deepseekv3 deepseek-r1", "deepseek_v3 deepseek_r1"),
        ("deepseek-v3.2", ["mine"], "deepseekv32 deepseek-v3", "deepseek_v32 deepseek_v3"),
        ("glm-5", ["/v3.1/mine"], "glm47 glm45", "glm47 glm45"),
        ("kimi-k2", ["mine"], "kimi_k2 None", "kimi_k2 None"),
        ("qwen3-30b-a3b", ["mine"], "qwen qwen3", "hermes qwen3"),
        ("qwen3-30b-a3b", ["Qwen/Qwen3-Coder-30B-A3B-Instruct"], "qwen3_coder None", "qwen3_coder None"),
        ("qwen3.5-35b-a3b", ["mine"], "qwen3_coder qwen3", "qwen3_coder qwen3"),
    ],
)
def test_parsers_follow_the_checkpoints_name_or_else_its_shape(model, names, sglang, vllm):
    found = chat_format(catalog.model(model), names)
    assert [" ".join(map(str, found.parsers(engine))) for engine in ("sglang", "vllm")] == [sglang, vllm]


def test_every_preset_has_parsers_and_another_model_gets_a_note(planned):
    assert UNKNOWN not in [chat_format(model, [model.name]) for model in map(catalog.model, catalog.names("models"))]
    assert any("No tool-call" in note for note in launch_files(with_model(planned("shared node"), family="x")).notes)


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_servers_router_and_benchmark_share_the_served_name(planned, exported, engine):
    name = "my/$(model)'x'"
    fleet = exported(planned("wide", engine), served_name=name, model_path="/models/DeepSeek-R1")
    server, router = fleet.call("decode.sh", 0, 0), fleet.call("router.sh")
    assert server["--served-model-name"] == fleet.clients()[0]["--served-model-name"] == name
    assert server["--reasoning-parser"] in ("deepseek-r1", "deepseek_r1")
    assert {"sglang": "--enable-metrics", "vllm": "--enable-auto-tool-choice"}[engine] in server.argv
    assert engine == "vllm" or router["--model-id"] == name


def test_sgl_router_gets_a_folders_tokenizer_as_a_file(planned, exported):
    fleet = exported(planned("wide"))
    assert fleet.call("router.sh")["--tokenizer-path"] == "deepseek-ai/DeepSeek-V3"
    assert fleet.call("router.sh", MODEL="/my models/v3")["--tokenizer-path"] == "/my models/v3/tokenizer.json"
    assert "- /m/tokenizer.json\n" in launch_files(fleet.plan, None, "/m", "lws").files["launch/router.yaml"]
    assert exported(planned("tp over nodes")).call("router.sh")["--policy"] == "load_based"


def test_an_older_sglang_is_told_no_rank_between_prefill_and_decode(planned, exported):
    fleet = exported(planned("wide"), engine_version="0.5.20")
    assert "--dp-aware" not in fleet.call("router.sh").argv
    assert any("follows no prefix" in note for note in fleet.notes)


def test_a_long_context_limit_sizes_no_timeout_and_no_buffer(planned, exported):
    def with_context(engine, context, target="shell"):
        plan = planned("plain", engine)
        longer = plan.model_copy(update={"problem": plan.problem.replace(max_context=context)})
        return exported(longer, target=target)

    timeouts = [with_context("sglang", n).call("router.sh")["--stale-request-timeout-secs"] for n in (65_536, 131_072)]
    assert timeouts[0] == timeouts[1]
    server = started(with_context("trtllm", 131_072).folder)[0]
    assert server.settings["cache_transceiver_config"]["max_tokens_in_buffer"] < 8192 < server.settings["max_seq_len"]
