"""What to change in a user's own launch line so that it runs with other settings."""

import json
import math
import shlex
from copy import deepcopy
from dataclasses import replace
from typing import Any

from costmodel.roles import ROLES
from costmodel.specs import Gpu
from costmodel.specs.network import LIBRARIES
from moeplan.launch.engines.flags import Flag, TrtllmFlag
from moeplan.launch.reading import unknown
from moeplan.launch.reading.dialects import DIALECTS
from moeplan.launch.reading.dialects.dialect import LAYOUT, Dialect, per_rank, rank_gpus
from moeplan.launch.reading.line import AS_BEFORE, Given, Line, from_yaml, key_of
from moeplan.launch.reading.running import FlagChanges, RunningPool, Settings
from moeplan.launch.reading.servers import experts_of

# The settings that decide how large a step's graphs and buffers must be.
SIZING = f"phase {LAYOUT} a2a_library microbatches draft_tokens batch_per_gpu tokens_per_gpu cuda_graphs".split()


def flag_changes(pool: RunningPool, wanted: Settings, gpu: Gpu, experts: int | None = None) -> FlagChanges:
    """The flags to add, change and remove.

    `experts` is their number in a layer. TensorRT-LLM's balancer needs it, if no preset has the model.
    """
    before = pool.line or Line(DIALECTS[pool.engine].table, "", pool.where, [])
    line = replace(before, given=deepcopy(before.given), notes=[])
    dialect = DIALECTS[pool.engine](line, gpu)
    wanted = _as_flags_give(wanted)
    experts = experts or experts_of(pool.model)
    notes: list[str] = []

    def missed() -> list[str]:
        return _differences(_reading(dialect, pool, wanted, experts), wanted)

    changed = set(missed())
    for names, edits in dialect.steps(wanted, pool.engine_version, experts):
        remarks = line.notes
        line.notes = []
        if set(names.split()) & set(missed()):
            notes += [remark.removeprefix(f"{line.where}: ") for remark in remarks if "version" in remark]
            for flag, value in edits.items():
                _edit(line, flag, value)
    if changed.difference(missed()).intersection(SIZING):
        for flag, value in dialect.buffers(wanted, changed).items():
            _edit(line, flag, value)

    old = {given.spelled: given for given in before.given}
    new = {given.spelled: given for given in line.given}
    added = [given for name, given in new.items() if name not in old]
    adds_yaml = any(given.style == "yaml" for given in added)
    if before.module and adds_yaml and all(given.style != "yaml" for given in before.given):
        notes.append("Put the keys into a YAML file, and give it with --config, or --extra-engine-args under Dynamo.")
    if max(wanted.gpus, pool.settings.gpus) > gpu.gpus_per_node and wanted.gpus != pool.settings.gpus:
        notes.append(f"An instance then takes {wanted.gpus} GPUs, so its nodes and their ranks change too.")
    add = list(map(_written, added))
    change = [_written(given) for name, given in new.items() if name in old and given != old[name]]
    if any(AS_BEFORE in text for text in add + change):
        notes.append(f"Keep your own value where a flag says {AS_BEFORE}.")
    return FlagChanges(
        add=add,
        change=change,
        remove=list(dict.fromkeys(_removed(name, new) for name in old if name not in new)),
        unmet=missed(),
        notes=notes,
    )


def _as_flags_give(wanted: Settings) -> Settings:
    """The settings as flags can give them: limits are whole for an attention rank, and only those of the role."""
    role = ROLES[wanted.phase]
    library = wanted.a2a_library
    return wanted.replace(
        batch_per_gpu=_whole(wanted, wanted.batch_per_gpu) if role.decodes else None,
        tokens_per_gpu=_whole(wanted, wanted.tokens_per_gpu) if role.prefills else None,
        cuda_graphs=wanted.cuda_graphs or not role.decodes,
        comm_sms=wanted.comm_sms or None,
        a2a_library=(LIBRARIES[library].interface or library) if library else None,
    )


def _whole(settings: Settings, per_gpu: float | None) -> float | None:
    return per_rank(settings, per_gpu) / rank_gpus(settings) or None


def _reading(dialect: Dialect, pool: RunningPool, wanted: Settings, experts: int | None) -> Settings:
    """The settings that the line gives now. A role that only a label gave stays, as long as the line may have one."""
    phase = dialect.role()
    line = dialect.line
    was_labelled = pool.line and type(dialect)(pool.line, dialect.gpu).role() is None
    if not phase:
        is_untouched = pool.line and pool.line.given == line.given
        phase = pool.settings.phase if was_labelled and (is_untouched or wanted.phase != "aggregated") else "aggregated"
    settings = dialect.settings(phase)
    slots = line.number(TrtllmFlag.SLOTS, 0) if line.table is TrtllmFlag else 0
    if slots:
        redundant = max(0, slots - experts) if experts else pool.settings.redundant_experts
        settings = settings.replace(redundant_experts=redundant)
    line.notes.clear()
    return settings


def _differences(settings: Settings, wanted: Settings) -> list[str]:
    def differs(name: str) -> bool:
        value, target = getattr(settings, name), getattr(wanted, name)
        if name in ("batch_per_gpu", "tokens_per_gpu") and value and target:
            is_same_limit = per_rank(settings, value) == per_rank(wanted, target)
            return not is_same_limit or rank_gpus(settings) != rank_gpus(wanted)
        if name == "host_cache_gib" and value and target:
            return not math.isclose(value, target, abs_tol=4)  # SGLang takes whole GB for each GPU
        return value != target

    def is_left_to_engine(name: str) -> bool:
        if name == "node_limited":  # only SGLang's balancer has a flag for the groups
            return settings.node_limited is None and wanted.node_limited is False and not wanted.balancer
        return name == "a2a_library" and wanted.a2a_library is None and settings.a2a_library == "none"

    return [name for name in Settings.model_fields if differs(name) and not is_left_to_engine(name)]


def _edit(line: Line, flag: Flag, value: Any) -> None:
    places = list(line.find(flag))
    if value is None or isinstance(value, dict):  # the whole object goes
        line.given = [given for given in line.given if not given.key.startswith(key_of(flag) + ".")]
    for given, path, old in places:
        if given not in line.given or (value is not None and str(old).lower() == str(value).lower()):
            continue
        index = line.given.index(given)
        if path:
            _put(given.value, path, value)
            if not given.value:
                del line.given[index]
        elif value is None or (isinstance(value, bool) and given.style == "flag"):
            del line.given[index]
        else:
            line.given[index] = given._replace(value=value)
    is_default = value is False and flag.name != "PREFIX_CACHE"
    if value is not None and not is_default and not line.has(flag):
        _add(line, flag, value)


def _put(table: dict[str, Any], path: list[str], value: Any) -> None:
    for key in path[:-1]:
        table = table[key]
    if value is None:
        table.pop(path[-1], None)
    else:
        table[path[-1]] = value


def _add(line: Line, flag: Flag, value: Any) -> None:
    """Adds a flag to the line, in the style of its neighbours."""
    styles = [given.style for given in line.given if given.style != "env" and given.value is not True]
    head, _, inner = flag.partition(".")
    parents = [given for outer in line.table if outer == head for given, _, _ in line.find(outer)]
    siblings = [given for given in line.given if inner and given.key.startswith(key_of(head) + ".")]
    as_flag = next((spelling for spelling in flag.spellings if spelling.startswith("--")), None)
    if line.table is TrtllmFlag and line.module.startswith("dynamo"):
        as_flag = flag.spellings[-1] if flag is TrtllmFlag.ROLE else None
    in_yaml = not as_flag or not line.module or (not flag.startswith("-") and "yaml" in styles)
    if flag.isupper():
        line.given.append(Given(str(flag), value, "env"))
    elif inner and parents and isinstance(parents[-1].value, dict):
        parents[-1].value[inner] = value
    elif siblings:
        prefix = siblings[-1].spelled.partition(".")[0]
        line.given.append(Given(f"{prefix}.{inner}", value, siblings[-1].style))
    elif in_yaml or not as_flag:
        line.given += from_yaml({flag.lstrip("-"): value})
    elif value is False:
        line.given.append(Given(f"--no-{as_flag[2:]}", True, "flag"))
    else:
        has_equals = value is not True and styles.count("equals") > styles.count("flag")
        name, value = (head, {inner: value}) if inner else (as_flag, value)
        line.given.append(Given(name, value, "equals" if has_equals else "flag"))


def _removed(name: str, left: dict[str, Given]) -> str:
    """The outermost object that nothing is left of."""
    parts = name.split(".")
    objects = [".".join(parts[:end]) for end in range(1, len(parts))]
    is_whole = ("speculative-config", "moe-config.load-balancer")
    emptied = (path for path in objects if key_of(path) in is_whole and not any(key.startswith(path) for key in left))
    return name if name.startswith("-") else next(emptied, name)


def _written(given: Given) -> str:
    as_json = json.dumps(given.value, separators=(",", ":"), default=str, ensure_ascii=False)
    text = unknown.shown(given.value if isinstance(given.value, str) else as_json)
    if given.style == "yaml":
        return f"{given.spelled}: {text}"
    if isinstance(given.value, list) and "." not in given.spelled:  # a flag that takes several words
        return " ".join([given.spelled, *(shlex.quote(unknown.shown(str(word))) for word in given.value)])
    if given.value is True and given.style == "flag":
        return given.spelled
    return f"{given.spelled}{' ' if given.style == 'flag' else '='}{shlex.quote(text)}"
