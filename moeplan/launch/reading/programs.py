"""Finds the servers and routers behind whatever starts them: wrappers, shells, other scripts and containers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from moeplan.launch.reading import unknown
from moeplan.launch.reading.sources import Command, Source, env_file
from moeplan.launch.reading.words import array

if TYPE_CHECKING:
    from moeplan.launch.reading.shell import Shell

PROGRAMS = {  # by the words that start each; `-m` stands for Python with a module
    "trtllm-serve disaggregated": "router",
    "-m sglang_router.launch_router": "router",
    "-m sglang.srt.disaggregation.mini_lb": "router",
    "-m vllm_router.launch_router": "router",
    "sgl-router": "router",
    "sglang-router": "router",
    "vllm-router": "router",
    "sglang serve": "sglang",
    "-m sglang.launch_server": "sglang",
    "-m sglang_router.launch_server": "sglang",
    "-m dynamo.sglang": "sglang",
    "vllm serve": "vllm",
    "-m vllm.entrypoints.openai.api_server": "vllm",
    "-m vllm.entrypoints.cli.main serve": "vllm",
    "-m dynamo.vllm": "vllm",
    "trtllm-serve serve": "trtllm",
    "trtllm-serve": "trtllm",
    "-m tensorrt_llm.commands.serve": "trtllm",
    "-m dynamo.trtllm": "trtllm",
}
MENTION = re.compile(r"sglang[ .](serve|launch_server)|vllm[ .](serve|entrypoints)|trtllm-serve|dynamo\.(sg|vl|tr)")
_WRAPPER = re.compile(
    r"python[\d.]*|nohup|env|exec|sudo|time|timeout|setsid|stdbuf|nice|numactl|taskset|nsys|srun|salloc|sbatch|mpirun"
    r"|mpiexec|uvx?|conda|micromamba|poetry|pixi|apptainer|singularity|enroot|docker|podman|kubectl|torchrun|tini"
    r"|dumb-init|trtllm-llmapi-launch|nvidia_entrypoint\.sh|ssh|pdsh|tmux|screen|su"
)
_TAKES_SCRIPT = {"ssh", "pdsh", "tmux", "screen", "su", "sbatch"}
_SHELLS = {"bash", "sh", "zsh", "dash"}
_CONTAINERS = {"docker", "podman", "nerdctl"}
_SCRIPT = re.compile(r".*\.(sh|bash|sbatch|slurm)|\./[\w-]+")
_LAYOUT_FLAG = re.compile(r"--(tp|tp.size|tensor.parallel.size)(=|$)")
_DOCKER_SWITCH = re.compile(r"-[ditP]+|--(rm|detach|interactive|tty|privileged|init|read-only|no-healthcheck|replace)")


def is_per_node(depends_on: str) -> bool:
    """Whether a condition tells nodes apart, so that each of its branches runs somewhere."""
    names = unknown.names(depends_on)
    return bool(names) and all(re.search(r"(?i)node|rank|host|procid|index|(\b|_)ip(\b|_)", name) for name in names)


def environment(shell: Shell) -> dict[str, str]:
    return {name: values["0"] for name, values in shell.variables.items() if "0" in values and name != "@"}


def start(shell: Shell, words: list[str]) -> None:
    first = PurePosixPath(words[0]).name
    is_wrapped = bool(_WRAPPER.fullmatch(first)) or not unknown.is_known(first)
    with shell.subshell():
        for index, word in enumerate(words if is_wrapped else words[:1]):
            name = word.rpartition("/")[2]
            rest = words[index + 1 :]
            is_script = _SCRIPT.fullmatch(word) and (index == 0 or "." in name) and not _WRAPPER.fullmatch(name)
            if first in _TAKES_SCRIPT and " " in word:
                remote_words = rest if first == "ssh" else []
                shell.run_text(" ".join([word.removeprefix("--wrap="), *remote_words]))
            elif assignment := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word, re.DOTALL):
                shell.words.set(assignment[1], assignment[2])
                continue
            elif name in _SHELLS or is_script:
                _shell(shell, words[index:] if is_script else rest)
            elif name in _CONTAINERS and "run" in rest[:2]:
                _docker_run(shell, rest[rest.index("run") + 1 :])
            elif not _record(shell, [name, *rest]):
                continue
            return
        if any(map(_LAYOUT_FLAG.match, words)):
            shell.sources.notes.append(
                f"{shell.context.where} was skipped: it has an engine's flags, but an unknown program."
            )
        if first == "ssh" and shell.input:
            _shell(shell, [])


def _record(shell: Shell, words: list[str]) -> bool:
    for opening, program in PROGRAMS.items():
        if words[: len(opening.split())] == opening.split():
            rest = tuple(words[len(opening.split()) :])
            if not {"--help", "-h", "--version"} & set(rest):
                module = opening.removeprefix("-m ")
                shell.sources.commands.append(
                    Command(program, module, rest, environment(shell), shell.context, shell.written)
                )
            return True
    return False


def script_named(shell: Shell, name: str) -> Source | None:
    source = shell.sources.find(name, shell.context, shell.written, nearby=True)
    base = re.search(r"(?:^|/)([\w.-]*\.(?:sh|env))$", name)
    if not source and base:
        shell.sources.notes.append(f"{base[1]} is not among the files, so what it sets or starts is not counted.")
    return source


def _shell(shell: Shell, words: list[str]) -> None:
    is_text = False
    while words and words[0].startswith("-"):
        is_text |= re.fullmatch(r"-[a-z]*c[a-z]*", words[0]) is not None
        words = words[2 if re.fullmatch(r"-[a-z]*o", words[0]) else 1 :]
    text = shell.input
    shell.input = None
    shell.variables["@"] = array(words[2:] if is_text else words[1:])
    if is_text or not words:
        shell.run_text(words[0] if words else text or "")
    elif source := script_named(shell, words[0]):
        shell.run_file(source)


def _docker_run(shell: Shell, words: list[str]) -> None:
    options = []
    while words and (words[0].startswith("-") or _holds_options(words)):
        option, has_value, value = words[0].partition("=")
        takes_next = option.startswith("-") and not has_value and not _DOCKER_SWITCH.fullmatch(option)
        options.append((option, "".join(words[1:2]) if takes_next else value))
        words = words[2:] if takes_next else words[1:]
    outer = environment(shell)
    env: dict[str, str] = {}
    mounts, names = [], []
    entrypoint = None
    for option, value in options:
        if option in ("-e", "--env"):
            name, has_value, given = value.partition("=")
            env[name] = given if has_value else outer.get(name, unknown.unset(name))
        elif option == "--env-file":
            env |= env_file(shell.sources.find(value, shell.context, shell.written), {})
        elif option in ("-v", "--volume") and ":" in value:
            mounts.append((value.split(":")[1], value.split(":")[0]))
        elif option == "--name":
            names.append(value)
        elif option == "--entrypoint":
            entrypoint = [value] if value else []
    if words:
        with shell.within(image=words[0], mounts=tuple(mounts), names=(*names, *shell.context.names)):
            start_container(shell, entrypoint, words[1:], env)


def _holds_options(words: list[str]) -> bool:
    """Whether the first word is a variable without a value that stands before the image, and so holds options."""
    return unknown.is_mark(words[0]) and not re.search(r"(?i)im(a)?g|container|tag", words[0])


def start_container(shell: Shell, entrypoint: list[str] | None, arguments: list[str], env: Mapping[str, str]) -> None:
    """Starts a container. vLLM's images start the server themselves; the others start what they are given."""
    words = (entrypoint or []) + arguments
    image = shell.context.image
    if not words:
        return
    with shell.subshell({**shell.sources.variables, **env}):
        is_vllm = "vllm" in image.lower() or (not unknown.is_known(image) and "--model" in words)
        first = words[0].rpartition("/")[2]
        is_program = _WRAPPER.fullmatch(first) or _SCRIPT.fullmatch(first) or first in {*_SHELLS, "vllm", "vllm-router"}
        if entrypoint is None and " " in words[0].strip() and not words[0].startswith("-"):
            shell.run_text(" ".join(words))
        elif entrypoint is None and is_vllm and "router" not in image and not is_program and _has_model(words):
            start(shell, ["vllm", "serve", *(words[1:] if words[0] == "serve" else words)])
        else:
            start(shell, words)


def _has_model(words: list[str]) -> bool:
    return words[0] == "serve" or words[0].startswith("-") or "/" in words[0] or "".join(words[1:2]).startswith("--")
