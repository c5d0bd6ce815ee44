"""What a folder of launch files would start, for any target. It reads only the written files, and plays the cluster.

For manifests that means LeaderWorkerSet's variables, the flags that Dynamo's operator adds, and mounted ConfigMaps. For
scripts it means stand-ins for Slurm and for the engines. No engine runs, and nothing is sent anywhere.
"""

import atexit
import math
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

CLIENTS = "router", "benchmark"
MODEL = "/models/named-by-the-user"  # where the files leave the checkpoint open
PROGRAMS = "sglang", "vllm", "trtllm-serve", "sgl-router", "vllm-router", "python3"
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
RANK_SIZES = "--tensor-parallel-size", "--pipeline-parallel-size"  # what Dynamo's operator reads of vLLM's
BASH = shutil.which("bash")
# In a Slurm job the servers stay up, until the job ends them.
ENGINE = """#!/bin/sh
env -0 >"$CHECK_CALLS/$$.env"
printf '%s\\0' "${0##*/}" "$@" >"$CHECK_CALLS/$$.args"
: >"$CHECK_CALLS/$$.up"
case ${SLURM_JOB_ID:+job}$CHECK_SCRIPT in job*/benchmark*.sh) ;; job*) exec sleep 60 >/dev/null 2>&1 ;; esac
"""
STAND_INS = dict.fromkeys(PROGRAMS, ENGINE) | {
    "bash": f'#!/bin/sh\nexport CHECK_SCRIPT="$*"\nexec {BASH} "$@"\n',
    "curl": "#!/bin/sh\nexit 7\n",
    "getent": "#!/bin/sh\nexit 2\n",
    "trtllm-llmapi-launch": '#!/bin/sh\nexec "$@"\n',
    "scontrol": '#!/bin/sh\necho "$3" | tr , "\\n"\n',
    "srun": """#!/bin/sh
unset CUDA_VISIBLE_DEVICES
while :; do
  case $1 in
    --nodelist | --nodes | --ntasks | --ntasks-per-node | --output) CHECK_SRUN="$CHECK_SRUN $1=$2" && shift 2 ;;
    --*) CHECK_SRUN="$CHECK_SRUN $1" && shift ;;
    *) export CHECK_SRUN && exec "$@" ;;
  esac
done
""",
}
# Every server counts as healthy once all that the job started have come up or failed.
CURL = """curl() {
  local pid
  [[ $* == */health ]] || return 7
  for pid in $(jobs -p); do
    until [[ -e $CHECK_CALLS/$pid.up ]]; do kill -0 "$pid" || exit 3; sleep 0.01; done
  done
}
"""
# What may differ from the shell scripts: where a process listens and finds its peers, and what a platform asks for.
ADDRESSES = {"--dist-init-addr", "--data-parallel-address", "--master-addr", "VLLM_NIXL_SIDE_CHANNEL_HOST"}
ADDRESSES |= {"--host", "--kv-events-config", "SGLANG_HOST_IP", "VLLM_HOST_IP"}
IN_PODS = ADDRESSES | {
    *("--port", "--disaggregation-bootstrap-port", "--data-parallel-rpc-port", "--master-port"),
    *("VLLM_NIXL_SIDE_CHANNEL_PORT", "TRTLLM_EPLB_SHM_NAME", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    *("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"),
}
MAY_DIFFER = {
    "slurm": ADDRESSES,
    "lws": IN_PODS,
    "dynamo": IN_PODS
    | {"--headless", "--api-server-count", "--disaggregation-transfer-backend", "--trust_remote_code"}
    | {"--tool-call-parser", "--enable-auto-tool-choice", "--enable-scale-out", "--tool_parser", "--reasoning_parser"}
    | {"--served-model-name", "--served_model_name"}
    | {"trust_remote_code", "--data-parallel-hybrid-lb", "--distributed-executor-backend"},
    "llm-d": IN_PODS
    | {"--headless", "--api-server-count", "--load-balance-method"}
    | {"--data-parallel-multi-port-external-lb", "--data-parallel-supervisor-port"},
}


@dataclass(frozen=True)
class Started:
    pool: str  # or one of CLIENTS
    rank: int  # of the node in its instance. An MPI job is one record, of rank 0.
    argv: list[str]
    env: dict[str, str]
    instance: int = 0
    gpus: int | None = None  # that Kubernetes is asked for
    hosts: tuple[str, ...] = ()  # where Slurm or Kubernetes runs it
    srun: str = ""  # its options

    @property
    def engine_argv(self) -> list[str]:
        """The command line for the engine's own server, also where Dynamo's module stands in its place."""
        module = self.argv[2:3]
        args = _without(self.argv[3:], "--dyn-tool-call-parser", "--dyn-reasoning-parser")
        if module == ["dynamo.sglang"]:
            return ["sglang", "serve", *args]
        if module == ["dynamo.vllm"]:
            return ["vllm", "serve", _value(args, "--model"), *_without(args, "--model", "--disaggregation-mode")]
        if module == ["dynamo.trtllm"]:
            return ["trtllm-serve", _value(args, "--model-path"), "--config", _value(args, "--extra-engine-args")]
        return self.argv

    @property
    def settings(self) -> dict[str, Any]:
        """The engine's values by flag, with the content of each file in place of its path, and its YAML's keys."""
        found: dict[str, Any] = {"": []}
        for word in self.engine_argv:
            if word.startswith("--"):
                found[word if word not in found else f"{word} again"] = []
            else:
                is_file = word.endswith((".json", ".yaml")) and word.startswith("/")
                found[next(reversed(found))].append(Path(word).read_text() if is_file else word)
        config = found.pop("--config", ["{}"])[0]
        return found | yaml.load(config, LOADER)


def started(launch_folder: Path) -> list[Started]:
    """The engine's servers, by pool, instance and rank. The files that they name last until Python exits."""
    return [process for process in processes(launch_folder) if process.pool not in CLIENTS]


def processes(launch_folder: Path) -> list[Started]:
    """The servers, the router and the benchmark."""
    folder = launch_folder.resolve()
    work = Path(tempfile.mkdtemp(prefix="moeplan-started-"))
    atexit.register(shutil.rmtree, work, ignore_errors=True)
    machine = _Machine(work)
    if (folder / "job.sbatch").exists():
        found = _job(folder, machine)
    elif (folder / "node.sh").exists():
        found = _scripts(folder, machine)
    else:
        found = _pods(folder, machine)
    return sorted(found, key=lambda process: (process.pool, process.instance, process.rank))


def manifests(launch_folder: Path) -> list[dict[str, Any]]:
    return [
        document
        for path in sorted(launch_folder.glob("*.yaml"))
        for document in yaml.load_all(path.read_bytes(), LOADER)
    ]


def differences(scripts: list[Started], others: list[Started], target: str) -> set[str]:
    """The flags, keys and variables of the shell scripts' servers that a target changes without need."""
    if [(p.pool, p.instance, p.rank) for p in scripts] != [(p.pool, p.instance, p.rank) for p in others]:
        return {"the servers"}
    changed = set()
    for script, other in zip(scripts, others, strict=True):
        in_script, in_target = _ranked(script.settings), _ranked(other.settings)
        changed |= {name for name in in_script | in_target if in_script.get(name) != in_target.get(name)}
        changed |= {name for name, value in script.env.items() if other.env.get(name) != value}
    return changed - MAY_DIFFER[target]


def _ranked(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with the engines' defaults for one node, and one spelling for its first attention rank."""
    first = settings.pop("--data-parallel-rank", ["0"])
    local = settings.get("--data-parallel-size")
    defaults = {"--nnodes": ["1"], "--node-rank": ["0"], "--data-parallel-start-rank": first}
    return defaults | {"--data-parallel-size-local": local} | settings


class _Machine:
    """Runs bash with the stand-ins on its PATH."""

    def __init__(self, work: Path) -> None:
        self.work = work
        for folder in ("bin", "calls"):
            (work / folder).mkdir()
        for name, text in STAND_INS.items():
            (work / "bin" / name).touch(0o755)
            (work / "bin" / name).write_text(text)

    def calls(self, *args: str, env: dict[str, str], cwd: Path | None = None) -> list[tuple[list[str], dict[str, str]]]:
        """The arguments of each program that was started, and the variables that were set for it on the way."""
        calls = self.work / "calls"
        env = env | {
            "PATH": f"{self.work / 'bin'}:{os.environ['PATH']}",
            "CHECK_CALLS": str(calls),
            "TMPDIR": str(self.work),
        }
        done = subprocess.run([self.work / "bin/bash", *args], cwd=cwd, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{args[0]} exited with {done.returncode}: {done.stderr}")
        found = []
        inherited = {*env, "PWD", "OLDPWD", "SHLVL", "_", "HOSTS", "URL"}
        for path in list(calls.glob("*.up")):
            argv, pairs = (path.with_suffix(s).read_bytes().decode().split("\0")[:-1] for s in (".args", ".env"))
            found.append((argv, {k: v for k, v in (pair.split("=", 1) for pair in pairs) if k not in inherited}))
            path.unlink()
        return found


def _scripts(folder: Path, machine: _Machine) -> Iterator[Started]:
    nodes = int(re.findall(r"^node_count=(\d+)$", (folder / "common.sh").read_text(), re.MULTILINE)[0])
    hosts = machine.work / "hosts.txt"
    hosts.write_text("".join(f"node{node}\n" for node in range(nodes)))
    for script, *args in [*(("node.sh", str(node)) for node in range(nodes)), ("router.sh",), ("benchmark-fleet.sh",)]:
        if not (folder / script).exists():  # a trial has no fleet
            continue
        for call in machine.calls(
            str(folder / script), *args, env={"HOSTS": str(hosts)} | _model(folder), cwd=machine.work
        ):
            yield _from_script(*call)


def _job(folder: Path, machine: _Machine) -> Iterator[Started]:
    """Runs in a copy, since a job writes to its folder. Host N of the job's part P is called `partP-N`."""
    counts = re.findall(r"^#SBATCH --nodes=(\d+)$", (folder / "job.sbatch").read_text(), re.MULTILINE)
    lists = [",".join(f"part{part}-{node}" for node in range(int(count))) for part, count in enumerate(counts)]
    env = {f"SLURM_JOB_NODELIST_HET_GROUP_{part}": hosts for part, hosts in enumerate(lists) if len(lists) > 1}
    env |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": lists[0], "BASH_ENV": str(machine.work / "curl")}
    (machine.work / "curl").write_text(CURL)
    copy = shutil.copytree(folder, machine.work / "launch files")
    spooled = shutil.copy(folder / "job.sbatch", machine.work)
    calls = machine.calls(str(spooled), "benchmark", env=env | _model(folder), cwd=copy)
    return (_from_script(*call) for call in calls)


def _model(folder: Path) -> dict[str, str]:
    return {"MODEL": MODEL} if "[[ ${MODEL:-} ]] || fail" in (folder / "common.sh").read_text() else {}


def _from_script(argv: list[str], env: dict[str, str]) -> Started:
    script = env.pop("CHECK_SCRIPT")
    srun = env.pop("CHECK_SRUN", "")
    ((pool, instance, rank),) = re.findall(r"([^/]+)\.sh(?: (\d+) (\d+))?$", script)
    hosts = tuple(host for hosts in re.findall(r"--nodelist=(\S+)", srun) for host in hosts.split(","))
    pool = pool.removesuffix("-fleet")
    return Started(pool, int(rank or 0), argv, env, int(instance or 0), hosts=hosts, srun=srun.strip())


class _Set(NamedTuple):
    """Instances that are alike."""

    name: str
    replicas: int
    pods: list[dict[str, Any]]  # templates, by rank
    controller: str | None = None


def _sets(manifest: dict[str, Any]) -> Iterator[_Set]:
    name = manifest["metadata"]["name"]
    kind = manifest["kind"]
    spec = manifest.get("spec", {})
    if kind in ("Deployment", "Job"):
        yield _Set(name, spec.get("replicas", 1), [spec["template"]])
    elif kind == "LeaderWorkerSet":
        group = spec["leaderWorkerTemplate"]
        worker = group["workerTemplate"]
        yield _Set(
            name, spec["replicas"], [group.get("leaderTemplate", worker), *[worker] * (group["size"] - 1)], "lws"
        )
    elif kind == "DisaggregatedSet":
        for role in spec["roles"]:
            yield from _sets(role | {"kind": "LeaderWorkerSet", "metadata": {"name": f"{name}-{role['name']}"}})
    elif kind == "DynamoGraphDeployment":
        for part in spec["components"]:
            pods = [part["podTemplate"]] * part.get("multinode", {}).get("nodeCount", 1)
            yield _Set(f"{name}-{part['name']}", part["replicas"], pods, "dynamo")


def _pods(folder: Path, machine: _Machine) -> Iterator[Started]:
    documents = manifests(folder)
    for document in documents:
        if document["kind"] == "ConfigMap":
            (machine.work / document["metadata"]["name"]).mkdir()
            for name, text in document["data"].items():
                (machine.work / document["metadata"]["name"] / name).write_text(text)
    for group in (group for document in documents for group in _sets(document)):
        for instance in range(group.replicas):
            leader = f"{group.name}-{instance}.{group.name}"
            for rank in range(len(group.pods)):
                process = replace(_container(group, leader, rank, machine), instance=instance)
                if group.controller == "dynamo" and len(group.pods) > 1:
                    yield from _joined_by_dynamo(process, leader, len(group.pods))
                else:
                    yield process


def _container(group: _Set, leader: str, rank: int, machine: _Machine) -> Started:
    pod = group.pods[rank]
    host = leader.replace(".", f"-{rank}.") if rank else leader
    container = next(c for c in pod["spec"]["containers"] + pod["spec"].get("initContainers", []) if _is_program(c))
    given: dict[str, str] = {}
    if group.controller == "lws":
        given = {"LWS_LEADER_ADDRESS": leader, "LWS_GROUP_SIZE": str(len(group.pods)), "LWS_WORKER_INDEX": str(rank)}
    env: dict[str, str] = {}
    for variable in container.get("env", []):
        (source,) = variable.get("valueFrom", ["value"])
        if source == "secretKeyRef":  # the cluster has no Secret
            continue
        text = expand(variable.get("value", ""), given | env)
        env[variable["name"]] = {"value": text, "fieldRef": host, "configMapKeyRef": MODEL}[source]
    argv = [expand(word, given | env) for word in container["command"] + container["args"]]
    if argv[0] == "bash":
        (argv, _), *_ = machine.calls(*argv[1:], env=given | env, cwd=machine.work)  # a benchmark has many clients
    maps = {v["name"]: v["configMap"]["name"] for v in pod["spec"].get("volumes", []) if "configMap" in v}
    for mount in container.get("volumeMounts", []):
        if mount["name"] in maps:
            inside = f"{mount['mountPath']}/"
            here = machine.work / maps[mount["name"]]
            argv = [str(here / word.removeprefix(inside)) if word.startswith(inside) else word for word in argv]
    limits = container.get("resources", {}).get("limits", {})
    gpus = sum(int(count) for name, count in limits.items() if name.endswith(".com/gpu"))
    return Started(pod["metadata"]["labels"]["app.kubernetes.io/component"], rank, argv, env, gpus=gpus, hosts=(host,))


def _is_program(container: dict[str, Any]) -> bool:
    return container["name"] in ("main", "client")


def expand(text: str, env: dict[str, str]) -> str:
    """Expands variables as the kubelet does: `$$` is `$`, and an unknown `$(NAME)` stays as it is."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda match: "$" if match[0] == "$$" else env.get(match[1], match[0]), text)


def _joined_by_dynamo(process: Started, leader: str, nodes: int) -> Iterator[Started]:
    """The operator appends its flags whether or not they are there already."""
    argv = process.argv
    rank = process.rank
    env = process.env
    gpus = process.gpus or 0
    if argv[2] == "dynamo.trtllm":  # mpirun on the leader, and sshd on the others
        if rank == 0:
            yield replace(process, gpus=gpus * nodes)
        return
    ranks = f"--nnodes {nodes} --node-rank {rank}"
    if argv[2] == "dynamo.sglang":
        added = f"--dist-init-addr {leader}:29500 {ranks}"
    elif (tp := math.prod(int(_value(argv, flag)) for flag in RANK_SIZES if flag in argv)) > gpus:
        added = f"--distributed-executor-backend mp {ranks} --master-addr {leader} --master-port 29500"
        if rank > 0:
            added += " --headless"
    else:
        added = (
            f"--data-parallel-hybrid-lb --data-parallel-size-local {gpus // tp} --data-parallel-address {leader} "
            f"--data-parallel-start-rank {rank * (gpus // tp)} --data-parallel-rpc-port 13445"
        )
        env = env | {"VLLM_NIXL_SIDE_CHANNEL_HOST": process.hosts[0]}
    yield replace(process, argv=argv + added.split(), env=env)


def _value(args: list[str], flag: str) -> str:
    return args[args.index(flag) + 1]


def _without(args: list[str], *flags: str) -> list[str]:
    return [word for word, before in zip(args, ["", *args], strict=False) if word not in flags and before not in flags]
