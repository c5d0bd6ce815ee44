"""Kubernetes objects of any kind that holds pods: each container is started as its pod would start it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from moeplan.launch.reading import unknown
from moeplan.launch.reading.programs import start_container
from moeplan.launch.reading.shell import Shell
from moeplan.launch.reading.sources import Context, Source, Sources, role_in
from moeplan.launch.reading.words import interpolated

Table = dict[str, Any]
_SKIPPED = {"metadata", "status", "initContainers", "volumes", "workerGroupSpecs", "Worker"}


def table(value: Any, *keys: str) -> Table:
    """The object under these keys, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def tables(value: Any) -> list[Table]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def text(value: Any) -> str:
    if value is None:
        return ""
    return str(value).lower() if isinstance(value, bool) else str(value)


def objects(documents: list[Any]) -> Iterator[Table]:
    for document in tables(documents):
        if "items" in document:
            yield from objects(document["items"])
        elif "kind" in document:
            yield document


def add_config_maps(sources: Sources, documents: list[Any], path: Path) -> None:
    for manifest in objects(documents):
        if manifest["kind"] == "ConfigMap":
            name = text(table(manifest, "metadata").get("name"))
            data = table(manifest, "data").items()
            sources.config_maps[name] = {str(key): Source(Path(f"{path}, {key}"), text(value)) for key, value in data}


def read_manifests(sources: Sources, documents: list[Any], path: Path) -> None:
    found = list(objects(documents))
    names = {(text(manifest["kind"]), text(table(manifest, "metadata").get("name"))) for manifest in found}
    for manifest in found:
        metadata = table(manifest, "metadata")
        owners = {
            (text(owner.get("kind")), text(owner.get("name"))) for owner in tables(metadata.get("ownerReferences"))
        }
        if not owners & names:
            where = f"{path}, {manifest['kind']} {metadata.get('name', '')}".strip()
            context = Context(where, path.parent, names=(path.name,), copies_are_pods=True)
            _walk(sources, {"metadata": metadata, "spec": manifest.get("spec")}, context, [])


def _walk(sources: Sources, node: Table, context: Context, env: list[Table]) -> None:
    context = _within(sources, node, context)
    env = env + tables(node.get("envs"))
    if "leaderWorkerTemplate" in node or "leaderWorkerSet" in node or "multinode" in node:
        group = table(node, "leaderWorkerTemplate") or table(node, "leaderWorkerSet") or table(node, "multinode")
        size = sources.count(group.get("size", group.get("nodeCount")), "the size of a group", context.where)
        context = replace(context, copies_are_pods=False, group_pods=size)
        env = [{"name": "LWS_GROUP_SIZE", "value": size}, {"name": "LWS_WORKER_INDEX", "value": 0}, *env]
    for container in tables(node.get("containers")) + tables([node.get("mainContainer")]):
        _container(sources, container, node, context, env)
    for key, value in node.items():
        if key in _SKIPPED or key in ("containers", "mainContainer"):
            continue
        if key == "workerTemplate" and _starts_anything(node.get("leaderTemplate")):
            continue
        parts = [(text(item.get("name")), item) for item in tables(value)] if key in ("components", "roles") else []
        if key == "services":
            parts = list(table(value).items())
        for name, part in parts:
            inner = replace(context, where=f"{context.where}, {name}", names=(name, *context.names))
            _walk(sources, table(part), replace(inner, copies_are_pods=False), env)
        if not parts and key != "services":
            for child in tables(value if isinstance(value, list) else [value]):
                _walk(sources, child, context, env)


def _starts_anything(template: Any) -> bool:
    return bool(table(template, "spec").get("containers"))


def _within(sources: Sources, node: Table, context: Context) -> Context:
    metadata = table(node, "metadata")
    labels = [
        text(value) for key, value in table(metadata, "labels").items() if re.search(r"role$|component$", str(key))
    ]
    role = role_in(*labels, text(node.get("subComponentType")), text(node.get("type")), text(node.get("componentType")))
    return replace(
        context,
        role=role or context.role,
        names=(text(metadata.get("name")), *context.names),
        copies=context.copies * sources.count(node.get("replicas"), "replicas", context.where),
        pod_gpus=_gpus(node) or context.pod_gpus,
    )


def _gpus(node: Table) -> int | None:
    asked = table(node, "resources", "requests") | table(node, "resources", "limits")
    counts = (text(count) for name, count in asked.items() if str(name).rpartition("/")[2] == "gpu")
    return next((int(count) for count in counts if count.isdecimal()), None)


def _container(sources: Sources, container: Table, pod: Table, context: Context, inherited: list[Table]) -> None:
    env: dict[str, str] = {}
    for origin in tables(container.get("envFrom")):
        data = sources.config_maps.get(text(table(origin, "configMapRef").get("name")), {})
        env |= {text(origin.get("prefix")) + key: source.text for key, source in data.items()}
    for variable in inherited + tables(container.get("env")):
        name = text(variable.get("name"))
        reference = table(variable, "valueFrom", "configMapKeyRef")
        source = sources.config_maps.get(text(reference.get("name")), {}).get(text(reference.get("key")))
        if "valueFrom" not in variable:
            env[name] = interpolated(_expanded(text(variable.get("value")), sources, env), {**sources.variables, **env})
        else:
            env[name] = source.text if source else sources.variables.get(name, unknown.opaque(name))

    command = [_expanded(text(word), sources, env) for word in _words(container.get("command"))]
    arguments = [_expanded(text(word), sources, env) for word in _words(container.get("args"))]
    known = {**sources.variables, **env}
    if not any(re.search(r"(^|/)(ba|z|da)?sh$", word) for word in command):  # a template for `envsubst`
        arguments = [word if " " in word and not command else interpolated(word, known) for word in arguments]
    context = replace(
        context,
        image=interpolated(text(container.get("image")), sources.variables),
        names=(text(container.get("name")), *context.names),
        pod_gpus=_gpus(container) or context.pod_gpus,
    )
    shell = Shell(sources, context, {})
    shell.written = dict(_mounted(sources, container, pod))
    start_container(shell, command or None, arguments, env)


def _words(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _expanded(word: str, sources: Sources, env: dict[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        name = found[1]
        if not name:
            return "$"
        return env.get(name, sources.variables.get(name, unknown.opaque(name) if name.isupper() else found[0]))

    return re.sub(r"\$\$|\$\((\w+)\)", value, word)


def _mounted(sources: Sources, container: Table, pod: Table) -> Iterator[tuple[str, Source]]:
    volumes = {text(volume.get("name")): table(volume, "configMap") for volume in tables(pod.get("volumes"))}
    for mount in tables(container.get("volumeMounts")):
        volume = volumes.get(text(mount.get("name")), {})
        folder = text(mount.get("mountPath")).rstrip("/")
        paths = {text(item.get("key")): item.get("path") for item in tables(volume.get("items"))}
        for key, source in sources.config_maps.get(text(volume.get("name")), {}).items():
            path = paths.get(key, key)
            if mount.get("subPath") in (None, path):
                yield folder if mount.get("subPath") else f"{folder}/{path}", source
