"""Slurm and Kubernetes start what the shell scripts start. `engine_check.manifests` plays the cluster."""

import json
import re
import subprocess
from functools import cache

import kubernetes_validate
import pytest
import yaml

import moeplan
from costmodel.errors import InputError
from engine_check import manifests as cluster
from engine_check.manifests import MODEL, differences, manifests
from moeplan.api.export import TARGETS, launch_files
from moeplan.cli.export import command
from moeplan.launch.render.kubernetes import target as kubernetes

processes, started = cache(cluster.processes), cache(cluster.started)  # no test writes a folder twice
HOSTILE = '/models/it\'s "v3" $(LWS_WORKER_INDEX) $$ $(touch pwned) `touch pwned` ${HOME}: *\\ #é\n- a\n#SBATCH -p b\n$'


@pytest.fixture(scope="session")
def written(planned, tmp_path_factory):
    """The launch folder of a plan."""

    @cache
    def write(name, engine, target, recorded=False, /, **options):
        out = tmp_path_factory.mktemp("out put")
        launch_files(planned(name, engine, recorded), target=target, **options).save(out)
        return out / "launch"

    return write


def one(folder, kind, suffix=""):
    (found,) = (m for m in manifests(folder) if m["kind"] == kind and m["metadata"]["name"].endswith(suffix))
    return found


def templates(document):
    """Every pod template in a manifest."""
    if isinstance(document, dict) and "containers" in document.get("spec", {}):
        return [document]
    if isinstance(document, dict):
        document = list(document.values())
    return [pod for child in document for pod in templates(child)] if isinstance(document, list) else []


def pods(folder, component):
    """Their specs, the leader's first."""
    found = templates(manifests(folder))
    return [pod["spec"] for pod in found if pod["metadata"]["labels"]["app.kubernetes.io/component"] == component]


def client(folder, name):
    (found,) = (process for process in processes(folder) if process.pool == name)
    return found


def header(folder):
    return re.findall(r"^#SBATCH (.*)", (folder / "job.sbatch").read_text(), re.MULTILINE)


CASES = [
    *((name, "sglang", t, name == "shared node") for name in ("wide", "shared node") for t in list(TARGETS)[1:]),
    *((name, "vllm", t, False) for name in ("wide", "tp over nodes") for t in ("lws", "dynamo", "llm-d")),
    *((name, "trtllm", t, False) for name in ("plain", "shared node") for t in ("slurm", "dynamo")),
    ("shared node", "trtllm", "lws", False),
    ("rank per node", "vllm", "llm-d", False),
]


@pytest.mark.parametrize(("name", "engine", "target", "recorded"), CASES)
def test_a_target_starts_the_scripts_servers_on_the_plans_gpus(planned, written, name, engine, target, recorded):
    plan = planned(name, engine, recorded)
    servers = started(written(name, engine, target, recorded))
    version = "0.5.20" if (target, engine) == ("dynamo", "sglang") else None
    assert (
        differences(started(written(name, engine, "shell", recorded, engine_version=version)), servers, target) == set()
    )
    if target != "slurm":
        assert sum(server.gpus for server in servers) == plan.gpus.used
    leaders = {(server.pool, server.instance): server.hosts[0] for server in servers if server.rank == 0}
    if (name, target) == ("shared node", "slurm"):
        leaders = dict.fromkeys(leaders, "127.0.0.1")
    for server in servers:
        for flag in {"--dist-init-addr", "--data-parallel-address", "--master-addr"} & server.settings.keys():
            assert server.settings[flag][0].split(":")[0] == leaders[server.pool, server.instance]
        assert server.env.get("VLLM_NIXL_SIDE_CHANNEL_HOST", server.hosts[0]) == server.hosts[0]


@pytest.mark.parametrize("target", ["lws", "dynamo", "llm-d"])
def test_pods_and_built_in_kinds_pass_kubernetes_schemas(written, target):
    documents = manifests(written("rack", "sglang", target, True, weights_volume="weights", rdma="rdma/ib"))
    built_in = [
        document for document in documents if "." not in document["apiVersion"].replace("networking.k8s.io", "")
    ]
    assert {"ConfigMap", "Job", "NetworkPolicy"} <= {document["kind"] for document in built_in}
    pods_in_custom_kinds = templates([document for document in documents if document not in built_in])
    pod = pods_in_custom_kinds[-1]
    built_in.append({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}, "template": pod})
    for document in built_in:
        assert kubernetes_validate.validate(document, "1.33", strict=True)


@pytest.mark.parametrize(
    ("engine", "version"), [("sglang", None), ("sglang", "0.5.20"), ("vllm", None), ("trtllm", None)]
)
def test_the_router_and_the_probes_call_each_leader_where_it_listens(written, engine, version):
    folder = written("shared node", engine, "lws", engine_version=version)
    servers, router = started(folder), client(folder, "router").argv
    told = (
        one(folder, "ConfigMap", pods(folder, "router")[0]["volumes"][0]["configMap"]["name"])
        if "-c" in router
        else router
    )
    listening = {f"{server.hosts[0]}:{server.settings['--port'][0]}" for server in servers}
    assert len(listening) == len(servers) > 2
    assert set(re.findall(r"moeplan-[\w.-]+:\d+", str(told))) == listening
    assert set(pods(folder, "router")[0]["initContainers"][0]["args"]) == {f"http://{a}/health" for a in listening}
    for server in servers:
        probed = pods(folder, server.pool)[0]["containers"][0]["startupProbe"]["httpGet"]["port"]
        assert [str(probed)] == server.settings["--port"]
        if server.pool == "prefill" and version:
            assert router[router.index(f"http://{server.hosts[0]}:30000") + 1] == "8998"
            assert server.settings["--disaggregation-bootstrap-port"] == ["8998"]


def test_a_node_without_a_server_has_no_probe(written):
    leader, worker = (pod["containers"][0] for pod in pods(written("wide", "vllm", "lws"), "decode"))
    assert {"startupProbe", "readinessProbe"} <= leader.keys() - worker.keys()


@pytest.mark.parametrize("target", ["lws", "dynamo"])
def test_the_benchmark_calls_the_routers_service_and_prints_only_its_result(written, target):
    folder = written("wide", "sglang", target)
    service, job, benchmark = one(folder, "Service"), one(folder, "Job"), client(folder, "benchmark").settings
    assert benchmark["--base-url"] == [f"http://{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"]
    selected = [
        p
        for p in templates(manifests(folder))
        if service["spec"]["selector"].items() <= p["metadata"]["labels"].items()
    ]
    assert [pod["spec"] for pod in selected] == pods(folder, "router")
    assert job["spec"]["suspend"] and benchmark["--seed"][0].isdigit()
    ((runner,), (printer,)) = (job["spec"]["template"]["spec"][key] for key in ("initContainers", "containers"))
    assert printer["command"] == ["cat", f"{runner['workingDir']}/benchmark.jsonl"]
    assert "result=benchmark.jsonl " in runner["command"][2]
    assert printer["volumeMounts"] == [m for m in runner["volumeMounts"] if m["mountPath"] == runner["workingDir"]]


def test_dynamo_gets_its_own_modules_and_flags(written):
    prefill = started(written("wide", "sglang", "dynamo"))[-1]
    assert prefill.argv[:3] == ["python3", "-m", "dynamo.sglang"]
    assert prefill.settings["--disaggregation-transfer-backend"] == ["nixl"]
    assert {"--enable-dp-attention", "--kv-events-config"} <= prefill.settings.keys()
    for server in started(written("wide", "vllm", "dynamo")):
        assert server.argv[server.argv.index("--disaggregation-mode") + 1] == server.pool
        assert not {"--host", "--port", "--api-server-count", "--headless"} & set(server.argv)
    assert client(written("wide", "vllm", "dynamo"), "router").settings["--router-mode"] == ["kv"]
    for trusted in (False, True):
        servers = started(written("plain", "trtllm", "dynamo", trust_remote_code=trusted))
        assert {"trust_remote_code" in server.settings for server in servers} == {trusted}
    assert "--dyn-tool-call-parser" in prefill.argv and "--tool-call-parser" not in prefill.argv
    parts = one(written("tp over nodes", "vllm", "dynamo"), "DynamoGraphDeployment")["spec"]["components"]
    assert [part["type"] for part in parts] == ["frontend", "worker"]


def test_llm_d_has_a_port_for_each_rank_and_a_sidecar_before_decode(written):
    folder = written("wide", "vllm", "llm-d")
    for server in started(folder):
        port = 8200 if server.pool == "decode" else 8000
        assert (server.settings["--port"], "--headless" in server.argv) == ([str(port)], False)
        assert server.settings["--data-parallel-supervisor-port"] == [str(port + 8)]
        assert (
            pods(folder, server.pool)[min(server.rank, 1)]["containers"][0]["readinessProbe"]["httpGet"]["port"]
            == port + 8
        )
    for pod in pods(folder, "decode"):
        assert {"--port=8000", "--data-parallel-size=8"} <= set(pod["initContainers"][0]["args"])
    assert not any("initContainers" in pod for pod in pods(folder, "prefill"))
    assert all(server.env["SGLANG_RUST_SERVER"] == "1" for server in started(written("wide", "sglang", "llm-d")))
    leader, worker = templates(one(written("tp over nodes", "vllm", "llm-d"), "LeaderWorkerSet"))
    assert leader["metadata"]["labels"].keys() - worker["metadata"]["labels"].keys() == {
        "llm-d.ai/guide",
        "llm-d.ai/role",
        "llm-d.ai/engine-type",
    }


def test_a_rack_has_a_compute_domain_and_keeps_each_instance(written):
    folder = written("rack", "sglang", "lws", True, weights_volume="weights", rdma="rdma/ib")
    channel = one(folder, "ComputeDomain")["spec"]["channel"]["resourceClaimTemplate"]["name"]
    for pod in pods(folder, "prefill") + pods(folder, "decode"):
        (claim,), resources = pod["resourceClaims"], pod["containers"][0]["resources"]
        assert (claim["resourceClaimTemplateName"], resources["claims"]) == (channel, [{"name": claim["name"]}])
        assert resources["limits"] == {"nvidia.com/gpu": "4", "rdma/ib": "1"}
        (rule,) = pod["affinity"]["podAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        assert rule["topologyKey"] == "nvidia.com/gpu.clique"
        assert "leaderworkerset.sigs.k8s.io/group-key" in rule["matchLabelKeys"]
    assert all(server.env["HF_HOME"] == "/models" for server in started(folder))
    assert "ComputeDomain" not in {m["kind"] for m in manifests(written("wide", "sglang", "lws"))}


def test_shared_memory_holds_the_experts_of_tensorrt_llms_balancer(written):
    def gib(engine, name):
        parts = one(written(name, engine, "dynamo"), "DynamoGraphDeployment")["spec"]["components"]
        return int(parts[-1]["sharedMemorySize"].removesuffix("Gi"))

    experts = 59 * 256 * 3 * 7168 * 2048 / 2**30  # DeepSeek-V3 in FP8, with its draft layer
    assert gib("trtllm", "plain") - gib("sglang", "wide") == pytest.approx(experts, abs=2)


def test_two_kinds_of_gpu_get_their_own_nodes(written):
    folder = written("two gpu kinds", "sglang", "lws", prefill_image="rocm:1")
    (prefill,), (decode,) = pods(folder, "prefill"), pods(folder, "decode")
    assert (prefill["nodeSelector"], decode["nodeSelector"]) == (
        {"moeplan/phase": "prefill"},
        {"moeplan/phase": "decode"},
    )
    assert prefill["containers"][0]["resources"]["limits"] == {"amd.com/gpu": "2"}
    assert prefill["containers"][0]["image"] == "rocm:1" != decode["containers"][0]["image"]
    folder = written(
        "two gpu kinds", "sglang", "lws", prefill_image="a", node_selector=("a=b",), prefill_node_selector="c.d/e=f"
    )
    assert [pods(folder, pool)[0]["nodeSelector"] for pool in ("decode", "prefill")] == [{"a": "b"}, {"c.d/e": "f"}]
    assert {"--gpus-per-node=mi300x:2", "hetjob", "--gpus-per-node=h200:2"} <= set(
        header(written("two gpu kinds", "sglang", "slurm"))
    )
    folder = written("two gpu kinds", "sglang", "slurm", partition="nvidia", prefill_partition="amd")
    parts = "\n".join(header(folder)).split("hetjob")
    for server in started(folder):
        part = int(re.findall(r"--het-group=(\d)", server.srun)[0])
        assert server.hosts == (f"part{part}-0",)
        assert f"--partition={'amd' if server.pool == 'prefill' else 'nvidia'}" in parts[part]


def test_slurm_asks_for_segments_and_gives_each_node_one_server(written):
    folder = written("rack", "sglang", "slurm", account="ml", time="1-00:00:00", image="a#b:1", weights_volume="/w $x")
    lines = header(folder)
    assert [line for line in lines if "nodes" in line or "segment" in line] == [
        "--nodes=4",
        "--segment=4",
        "--nodes=8",
        "--segment=8",
    ]
    assert lines.count("--account=ml") == lines.count("--time=1-00:00:00") == lines.count("--gpus-per-node=4") == 2
    assert len({server.hosts for server in started(folder)}) == 12
    everything = processes(folder)
    assert all("--container-image=a#b:1" in p.srun and ",/w $x:/w $x" in p.srun for p in everything)
    benchmark, router = everything[0], everything[-1]
    assert (benchmark.hosts, benchmark.settings["--base-url"]) == (router.hosts, ["http://127.0.0.1:8000"])


def test_slurm_starts_an_mpi_task_for_each_gpu(written):
    decode, prefill = started(written("plain", "trtllm", "slurm"))
    assert {"--ntasks=32", "--mpi=pmix", "--overlap"} <= set(decode.srun.split())
    assert (len(decode.hosts), len({*decode.hosts, *prefill.hosts})) == (4, 6)
    assert "--ntasks-per-node=8" in header(written("plain", "trtllm", "slurm"))
    assert all("--ntasks=2" in server.srun for server in started(written("shared node", "trtllm", "slurm")))


def test_a_slurm_job_says_why_it_ends(planned, exported):
    fleet = exported(planned("wide"), target="slurm")
    assert (
        "from the folder that holds it"
        in subprocess.run(["bash", fleet.folder / "job.sbatch"], cwd=fleet.root, capture_output=True, text=True).stderr
    )
    stand_ins = "scontrol() { seq $3; }; curl() { wait; }; sleep() { :; }; source job.sbatch"
    for nodes, message in ((5, "allocated 5 nodes where the plan needs 6"), (6, "a process stopped")):
        env = {"PATH": f"{fleet.root / 'bin'}:/usr/bin:/bin", "CALLS": fleet.root / "calls", "SLURM_JOB_ID": "1"}
        env["SLURM_JOB_NODELIST"] = str(nodes)
        done = subprocess.run(
            ["bash", "-c", stand_ins], cwd=fleet.folder, env=env, capture_output=True, text=True, timeout=20
        )
        assert (done.returncode, message in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("name", "target"), [("wide", "slurm"), ("wide", "lws"), ("wide", "llm-d"), ("shared node", "dynamo")]
)
def test_names_stay_text(planned, tmp_path, monkeypatch, name, target):
    monkeypatch.chdir(tmp_path)
    plan = planned(name, "vllm")
    image = "a/$(touch${IFS}pwned)'`id`<b>"
    problem = plan.problem.replace(model=plan.problem.model_spec().replace(name=f"{HOSTILE}<b>"))
    launch_files(plan.model_copy(update={"problem": problem}), None, HOSTILE, target, image=image).save(tmp_path)
    folder = tmp_path / "launch"
    assert all(HOSTILE in process.argv for process in processes(folder) if process.pool != "router")
    if target == "slurm":
        assert "-p b" not in header(folder)
        assert all(f"--container-image={image} " in server.srun for server in started(folder))
    else:
        assert pods(folder, "decode")[0]["containers"][0]["image"] == image
    assert "<b>" not in (folder / "README.md").read_text()
    assert not list(tmp_path.rglob("pwned"))


def test_words_that_kubernetes_would_read_as_other_types_are_quoted(written):
    text = (written("wide", "sglang", "dynamo", name="y", namespace="1e3") / "servers.yaml").read_text()
    assert '\n  name: "y"\n  namespace: "1e3"\n' in text


def test_without_a_checkpoint_the_pods_read_it_from_a_config_map(planned, tmp_path):
    plan = planned("wide")
    problem = plan.problem.replace(model=plan.problem.model_spec().replace(hf_ids=()))
    launch_files(plan.model_copy(update={"problem": problem}), target="lws").save(tmp_path)
    assert all(MODEL in process.argv for process in processes(tmp_path / "launch"))
    assert "create configmap moeplan-model" in (tmp_path / "launch/README.md").read_text()


def test_a_placement_must_fit_its_config_map(planned, written, monkeypatch):
    plan = planned("shared node", "sglang", True)
    maps = [m["data"] for m in manifests(written("shared node", "sglang", "lws", True)) if m["kind"] == "ConfigMap"]
    largest = max(len(name + text) for data in maps for name, text in data.items())
    monkeypatch.setattr(kubernetes, "MAX_CONFIG_MAP_BYTES", largest - 1)
    with pytest.raises(InputError, match=f"takes {largest:,} bytes.*--target slurm"):
        launch_files(plan, target="lws")


def test_switching_targets_leaves_no_stale_file_and_says_what_was_assumed(cli, planned, tmp_path):
    planned("shared node", "sglang", True).save("plan")
    assert list(next(option for option in command.params if option.name == "target").type.choices) == list(TARGETS)
    for target in [*TARGETS, "shell"]:
        result = cli("export", "plan", "--target", target, "--json")
        document, launch = json.loads(result.stdout), tmp_path / "moeplan-out/launch"
        assert document["target"] == target
        files = [path for path in launch.rglob("*") if path.is_file()]
        assert {f"launch/{path.relative_to(launch)}" for path in files} == set(document["files"])
        assert {pool["script"] for pool in document["pools"]} <= set(document["files"])
        readme = (launch / "README.md").read_text()
        assert "not launched" in readme
        assert ("Assumed" in result.stderr) == ("Assumed" in readme) == ("run on GPUs" in readme) == (target != "shell")
        assert all("kind" in each for path in launch.glob("*.yaml") for each in yaml.safe_load_all(path.read_text()))


@pytest.mark.parametrize(
    ("name", "engine", "options", "message"),
    [
        ("plain", "trtllm", "lws", "with MPI"),
        ("plain", "trtllm", "llm-d", "llm-d does not run TensorRT-LLM"),
        ("wide", "sglang", "llm-d --engine-version 0.5.20", "Use --engine-version 1.0"),
        ("wide", "sglang", "dynamo --engine-version 1.0", "comes with sglang 0.5.21"),
        ("wide", "sglang", "dynamo --model-path /a;b", "through a shell"),
        ("aggregated rack", "sglang", "dynamo", "runs with --engine-version 0.5.20"),
        ("two gpu kinds", "sglang", "dynamo", "not mi300x"),
        ("two gpu kinds", "sglang", "lws --prefill-image a --node-selector a=b", "Give both"),
        ("two gpu kinds", "sglang", "lws", "Give --prefill-image, such as"),
        ("wide", "sglang", "lws --listen 0.0.0.0", "use --target shell or slurm"),
        ("wide", "sglang", "shell --image a", "--image does not apply to --target shell"),
        ("wide", "sglang", "slurm --namespace a", "use --target lws or dynamo or llm-d"),
        ("wide", "sglang", "lws --time 10", "use --target slurm"),
        ("wide", "sglang", "lws --name My_Plan", "lower-case"),
        ("wide", "sglang", f"llm-d --name {'a' * 34}", "at most 33"),
        ("wide", "sglang", "lws --namespace a.b", "lower-case"),
        ("wide", "sglang", "lws --rdma nvidia.com/gpu=2", "rdma/ib"),
        ("wide", "sglang", "lws --node-selector a", "KEY=VALUE"),
        ("wide", "sglang", "lws --node-selector a=b --node-selector a=c", "twice"),
        ("wide", "sglang", "lws --weights-volume /a/../b", "CLAIM or /FOLDER"),
        ("wide", "sglang", "lws --weights-volume w --model-path /models2/m", "lies outside '/models'"),
        ("wide", "sglang", "slurm --account a\n#SBATCH", "#SBATCH line"),
        ("wide", "sglang", "slurm --time 4h", "HH:MM:SS"),
        ("wide", "sglang", "slurm --weights-volume /w", "Give --image too"),
        ("wide", "sglang", "slurm --image a --weights-volume w", "no volume claims"),
        ("wide", "sglang", "slurm --prefill-partition a", "made with --prefill-gpu"),
        ("tp over nodes", "vllm", "lws --prefill-image a", "aggregated"),
        ("tp over nodes", "vllm", "llm-d --router-image a", "sidecar"),
    ],
)
def test_what_a_target_cannot_run_writes_nothing(cli, planned, tmp_path, name, engine, options, message):
    (tmp_path / "plan.json").write_text(planned(name, engine, False).to_json())
    assert message in cli("export", "plan.json", "--target", *options.split(" "), status=2).stderr
    assert not (tmp_path / "moeplan-out").exists()


def test_a_plan_that_dynamos_release_would_slow_is_exported_only_when_asked(without_fronts):
    pins = ["prefill.gpus=8", "prefill.dp=8", "decode.gpus=8", "decode.dp=8"]
    plan = moeplan.optimize(moeplan.Problem(slo="20tps", gpus=16, gpu="h200", model="qwen3.5-397b-a17b", pin=pins))
    with pytest.raises(InputError, match=r"% slower.*--engine-version 0\.5\.20"):
        moeplan.export(plan, target="dynamo")
    assert any("too large" in note for note in moeplan.export(plan, target="dynamo", engine_version="0.5.20").notes)


def test_an_instance_larger_than_a_rack_is_for_slurm(planned):
    plan = planned("rack", "sglang", False)
    gpu = plan.problem.gpu_spec().replace(domain_gpus=24)
    plan = plan.model_copy(update={"problem": plan.problem.replace(gpu=gpu)})
    with pytest.raises(InputError, match="--max-instance-gpus 24"):
        launch_files(plan, target="lws")
    assert re.findall(r"--segment=(\d)", launch_files(plan, target="slurm").files["launch/job.sbatch"]) == [
        "4",
        "6",
        "2",
    ]


def test_pods_get_the_shell_scripts_steps_to_record_loads(planned):
    shell, lws = (
        launch_files(planned("plain"), target=target).files["launch/README.md"] for target in ("shell", "lws")
    )
    assert "kubectl port-forward" in lws
    assert shell.split("## Record expert loads")[1].strip() in lws


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"target": "slurm", "image": "a:1", "model_path": "/m"}, "the container has the checkpoint"),
        ({"model_path": "~/m"}, "The ~ in --model-path"),
    ],
)
def test_a_checkpoint_that_the_engine_may_not_find_gets_a_note(planned, options, note):
    assert any(note in text for text in launch_files(planned("plain"), **options).notes)
    assert not any(note in text for text in launch_files(planned("plain"), **options | {"model_path": "a/m"}).notes)


def test_another_library_that_is_as_fast_leaves_the_figures_standing(without_fronts):
    pins = ["prefill.gpus=8", "decode.gpus=16", "decode.attention_tp=1"]
    plan = moeplan.optimize(moeplan.Problem(slo="20tps", gpu="gb200", gpus=24, pin=pins, search="exhaustive"))
    notes = " ".join(moeplan.export(plan, target="dynamo").notes)
    assert "gets deepep, which is predicted to be as fast" in notes and "do not hold" not in notes
