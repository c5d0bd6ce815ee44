"""Finds the server that a command starts: its flags with those of its YAML, and what else it says of itself."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from costmodel import catalog
from costmodel.errors import InputError
from costmodel.specs import Gpu
from moeplan.launch.engines.flags import Flag, SglangFlag, TrtllmFlag, VllmFlag
from moeplan.launch.platforms import dynamo
from moeplan.launch.reading import unknown
from moeplan.launch.reading.dialects import DIALECTS
from moeplan.launch.reading.dialects.dialect import HARMLESS, Dialect
from moeplan.launch.reading.line import (
    AS_BEFORE,
    Given,
    Line,
    from_words,
    from_yaml,
    is_secret,
    key_of,
    keys_of,
    leaves,
    masked,
    without_secrets,
)
from moeplan.launch.reading.sources import Command, Source, Sources, is_file

_IMAGES = {"sglang": r"sglang", "vllm": r"vllm[\w-]*", "trtllm": r"tensorrt-llm/release"}
_TRANSFER_KEYS = {"kv_connector", "kv_role", "kv_connector_extra_config", "connectors", "cpu_bytes_to_use"}


@dataclass(frozen=True)
class Server:
    command: Command
    dialect: Dialect
    names: tuple[str, ...]  # the names that may tell its role
    placement: Path | None

    @property
    def line(self) -> Line:
        return self.dialect.line

    @property
    def version(self) -> str | None:
        engine = self.command.program
        context = self.command.context
        if context.image.endswith(f"-runtime:{dynamo.VERSION}"):
            return dynamo.BACKENDS[engine].version
        tagged = re.search(rf"{_IMAGES[engine]}(?<!-runtime):v?(\d+\.\d+(\.\d+)?(\.?(rc|post)\d+)?)", context.image)
        if tagged:
            return tagged[1]
        header_names_engine = context.version.lower().replace("tensorrt-", "trt").startswith(engine)
        return context.version.split()[1].lstrip("v") if header_names_engine else None

    def unread_flags(self) -> list[str]:
        pattern = re.compile(f"(no-)?({HARMLESS}|{self.dialect.accepted})")
        return [
            given.spelled
            for given in self.line.given
            if not (_is_read(given, self.line) or any(map(pattern.fullmatch, (given.key, given.key.partition(".")[0]))))
            or _tunes_compiler(given, self.line)
        ]

    def kept_line(self) -> Line:
        """The line with only the flags of the table, and with nothing in them that could be a secret."""
        table = self.line.table
        kept = []
        hidden = {"CONFIG", "OVERRIDES", "MODEL", "SERVED_NAME", "PORT", "PLACEMENT"}
        for given in self.line.given:
            flag = keys_of(table).get(given.key)
            is_transfer = given.key.startswith("kv-transfer-config")
            if is_transfer and not flag and given.key.rpartition(".")[2].replace("-", "_") not in _TRANSFER_KEYS:
                continue
            if _tunes_compiler(given, self.line) and not isinstance(given.value, dict):
                continue
            if _is_read(given, self.line) and not (flag and flag.name in hidden) and not is_secret(given.key):
                value = _transfer_keys(given.value) if is_transfer else masked(given.value)
                kept.append(given._replace(value=value))
        return replace(self.line, given=kept, notes=[])


def _is_read(given: Given, line: Line) -> bool:
    keys = keys_of(line.table)
    parts = given.key.removeprefix("no-").split(".")
    return any(".".join(parts[:end]) in keys for end in range(1, len(parts) + 1))


def _tunes_compiler(given: Given, line: Line) -> bool:
    """Whether it sets a key of vLLM's --compilation-config that is not read. Only those for CUDA graphs are."""
    keys = keys_of(line.table)
    if keys.get(given.key.partition(".")[0]) is not VllmFlag.COMPILATION:
        return False
    inner = (keys.get(key_of(path)) for path, _ in leaves({given.key: given.value}))
    return given.value != {} and any(flag in (None, VllmFlag.COMPILATION) for flag in inner)


def _transfer_keys(value: object) -> object:
    if isinstance(value, dict):
        return {key: _transfer_keys(inner) if key in _TRANSFER_KEYS else AS_BEFORE for key, inner in value.items()}
    return list(map(_transfer_keys, value)) if isinstance(value, list) else value


def server_of(command: Command, sources: Sources, gpu: Gpu) -> Server:
    kind = DIALECTS[command.program]
    context = command.context
    table = kind.table
    flags, loose = from_words(command.words, table)
    line = Line(table, command.module, context.where, flags, sources.notes)
    if loose and command.module and not line.has(table["MODEL"]):
        flags.insert(0, Given(table["MODEL"], loose.pop(0), "flag"))
    if missing := unknown.names("".join(word for word in loose if unknown.is_mark(word))):
        line.note(f"assumed no flags in {' and '.join(missing)}. Otherwise give --set {missing[0]}=VALUE.")

    names = context.names
    config = from_yaml(command.config or {})
    if line.has(table["CONFIG"]):
        source = _file(line, table["CONFIG"], command, sources)
        if not source:
            raise _not_found(line, table["CONFIG"])
        names = (source.path.name, *names)
        config = config + from_yaml(source.table())
    environment = [
        Given(name, value, "env")
        for name, value in command.env.items()
        if name.isupper() and any(name in flag.spellings for flag in table) and value and not unknown.is_unset(value)
    ]
    line.given = environment + (flags + config if table is TrtllmFlag else config + flags)
    placement = _trtllm_extras(line, command, sources) if table is TrtllmFlag else None
    if table is SglangFlag and line.raw(SglangFlag.PLACEMENT) not in (None, "trivial"):
        placement = _placement(line, SglangFlag.PLACEMENT, command, sources)
    return Server(command, kind(line, gpu), names, placement)


def _file(line: Line, flag: Flag, command: Command, sources: Sources) -> Source | None:
    return sources.find(str(line.raw(flag)), command.context, command.written)


def _not_found(line: Line, flag: Flag) -> InputError:
    name = re.sub(r".*/", "", without_secrets(str(line.raw(flag))))
    if not unknown.is_known(name):
        return unknown.needed(line.name(flag), name, line.where)
    return InputError(f"{line.where}: {line.name(flag)} names {name}, which is not among the files. Give it too.")


def _placement(line: Line, flag: Flag, command: Command, sources: Sources) -> Path | None:
    """The file of a fixed expert placement, if it is found. It is not read here, since it may not be text."""
    name = Path(str(line.raw(flag))).name
    found = [path for path in (command.context.folder / name, *sources.files) if path.name == name and is_file(path)]
    if not found:
        line.note("it loads a fixed expert placement, which is not among the files as one of its own.")
    return next(iter(found), None)


def _trtllm_extras(line: Line, command: Command, sources: Sources) -> Path | None:
    """Adds Dynamo's overrides and the balancer's own file, and returns that file if it holds a placement."""
    overrides = line.value(TrtllmFlag.OVERRIDES)
    if isinstance(overrides, dict):
        line.given += from_yaml(overrides)
    for flag in TrtllmFlag.TP, TrtllmFlag.EP, TrtllmFlag.PP, TrtllmFlag.REQUESTS, TrtllmFlag.TOKENS:
        if len({str(value) for _, _, value in line.find(flag)}) > 1:
            line.note(f"{flag} is given twice, with different values. Took the YAML's.")
    if not isinstance(line.raw(TrtllmFlag.BALANCING), str):
        return None
    source = _file(line, TrtllmFlag.BALANCING, command, sources)
    if not source:
        raise _not_found(line, TrtllmFlag.BALANCING)
    balancer = source.table()
    has_placement = balancer.pop("initial_global_assignments", None)
    line.given += [Given(path, value, "yaml") for path, value in leaves(balancer, f"{TrtllmFlag.BALANCING}.")]
    return source.path if has_placement and is_file(source.path) else None


def experts_of(model: str | None) -> int | None:
    """The experts in a layer, if a preset has the checkpoint's name, or that of its folder."""
    name = key_of((model or "").rstrip("/").rpartition("/")[2])
    for preset in map(catalog.model, catalog.names("models")):
        if name in (key_of(known.rpartition("/")[2]) for known in (preset.name, *preset.hf_ids)):
            return preset.experts
    return None
