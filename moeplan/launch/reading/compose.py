"""Docker Compose: each service is started as its container would be."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from costmodel.errors import InputError
from moeplan.launch.reading import unknown
from moeplan.launch.reading.manifests import Table, table, text
from moeplan.launch.reading.programs import start_container
from moeplan.launch.reading.shell import Shell
from moeplan.launch.reading.sources import Context, Source, Sources, env_file, role_in
from moeplan.launch.reading.words import interpolated


def read_compose(sources: Sources, document: Table, path: Path) -> None:
    dot_env = sources.find(".env", Context(str(path), path.parent), {})
    known = {**env_file(dot_env, sources.variables), **sources.variables}
    profiles = known.get("COMPOSE_PROFILES")
    for name in table(document, "services"):
        service = _service(document, name)
        where = f"{path}, service {name}"
        service_profiles = list(map(text, _list(service.get("profiles"))))
        if service_profiles and profiles is not None and not set(service_profiles) & set(profiles.split(",")):
            continue
        replicas = table(service, "deploy").get("replicas", service.get("scale", 1))
        labels = _pairs(service.get("labels"), known)
        mounts = list(_mounts(service, known))
        context = Context(
            where,
            path.parent,
            image=interpolated(text(service.get("image")), known),
            role=role_in(*(value for key, value in labels.items() if key.endswith("role"))),
            names=(str(name), text(service.get("container_name"))),
            copies=sources.count(interpolated(text(replicas), known), "replicas", where),
            mounts=tuple(mounts),
        )
        env: dict[str, str] = {}
        for file in _list(service.get("env_file")):
            env |= env_file(sources.find(text(table(file).get("path", file)), context, {}), known)
        env |= _pairs(service.get("environment"), known)
        shell = Shell(sources, context, {})
        found = len(sources.commands)
        for config in map(table, _list(service.get("configs"))):
            if content := table(document, "configs", text(config.get("source"))).get("content"):
                shell.written[text(config.get("target"))] = Source(Path(where), interpolated(text(content), known))
        entrypoint = _words(service["entrypoint"], known, where) if "entrypoint" in service else None
        start_container(shell, entrypoint, _words(service.get("command"), known, where), env)
        if service_profiles and profiles is None and len(sources.commands) > found:
            sources.notes.append(f"{where} has a profile, and was counted. Choose with --set COMPOSE_PROFILES=NAMES.")


def _service(document: Table, name: str) -> Table:
    """A service, with what it extends in the same file."""
    service = table(document, "services", name)
    base = table(document, "services", text(table(service, "extends").get("service", service.get("extends"))))
    return base | service


def _list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _pairs(value: Any, known: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(value, dict):
        parts = (text(item).partition("=") for item in _list(value))
        value = {name: given if has_value else None for name, has_value, given in parts}
    return {
        str(name): known.get(name, unknown.unset(name)) if given is None else interpolated(text(given), known)
        for name, given in value.items()
    }


def _mounts(service: Table, known: Mapping[str, str]) -> list[tuple[str, str]]:
    volumes = [
        f"{volume.get('source')}:{volume.get('target')}" if isinstance(volume, dict) else text(volume)
        for volume in _list(service.get("volumes"))
    ]
    parts = [interpolated(volume, known).split(":") for volume in volumes]
    return [(paths[1], paths[0]) for paths in parts if len(paths) > 1]


def _words(value: Any, known: Mapping[str, str], where: str) -> list[str]:
    if isinstance(value, list):
        return [interpolated(text(word), known) for word in value]
    try:
        words = shlex.split(interpolated(text(value), known))
    except ValueError:
        raise InputError(f"{where}: a quote in its command is not closed. Close it.") from None
    return [word.lstrip() for word in words if word.strip()]
