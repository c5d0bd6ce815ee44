"""Groups servers into pools: which role each has, which are nodes of one instance, and how many instances there are."""

import math
import re
from dataclasses import replace

from costmodel.roles import ROLES, Phase
from costmodel.specs import Gpu
from moeplan.launch.engines.flags import TrtllmFlag, VllmFlag
from moeplan.launch.reading import unknown
from moeplan.launch.reading.programs import is_per_node
from moeplan.launch.reading.routers import Listed, roles_on
from moeplan.launch.reading.running import RunningPool
from moeplan.launch.reading.servers import Server, experts_of
from moeplan.launch.reading.sources import role_in


def pools_of(servers: list[Server], routers: list[Listed], gpu: Gpu) -> list[RunningPool]:
    placed = list(zip(servers, _phases(servers, routers), strict=True))
    leaders = [(server, phase) for server, phase in placed if not server.dialect.is_follower()]
    for server, phase in placed:
        if not any(leader_phase == phase or not server.dialect.role() for _, leader_phase in leaders):
            server.line.note("this is not its instance's first node. Assumed that the first has the same flags.")
            leaders.append((server, phase))

    pools: dict[object, RunningPool] = {}
    counted: list[tuple[Server, RunningPool]] = []
    for server, phase in leaders:
        pool = _pool(server, phase, gpu)
        if pool.instances and not any(_is_alternative(server, pool, *other) for other in counted):
            counted.append((server, pool))
            key = pool.engine, pool.settings, pool.model, pool.expert_slots, pool.placement
            first = pools.get(key, replace(pool, instances=0))
            pools[key] = replace(first, instances=first.instances + pool.instances)
    routed = [_as_routed(pool, list(pools.values()), routers, gpu, servers[0].line.notes) for pool in pools.values()]
    return sorted(routed, key=lambda pool: not ROLES[pool.settings.phase].prefills)


def _phases(servers: list[Server], routers: list[Listed]) -> list[Phase]:
    """Each server's phase. A label alone makes no decode pool: llm-d gives that one to aggregated servers too."""
    stated = [server.dialect.role() or _hinted(server, routers) for server in servers]
    phases: list[Phase] = []
    for server, phase in zip(servers, stated, strict=True):
        dialect = server.dialect
        has_no_role_flag = server.dialect.role() is None
        if has_no_role_flag and phase == "decode" and not dialect.transfers() and "prefill" not in stated:
            server.line.note("it is marked as decode, but nothing sends it caches. Took it as aggregated.")
            phase = "aggregated"
        elif not phase and "prefill" in stated and (dialect.transfers() or server.command.module.startswith("dynamo")):
            phase = dialect.likely_role() if dialect.transfers() else None
            phase = phase or "decode"
            server.line.note(f"nothing gives its role. Took it as {phase}.")
        elif not phase and dialect.transfers() and not dialect.is_follower():
            has_partner = len({other.dialect.likely_role() for other in servers if other.dialect.transfers()}) > 1
            phase = dialect.likely_role() if has_partner else "aggregated"
            server.line.note(f"it can transfer caches, but nothing gives its role. Took it as {phase}.")
        phases.append(phase or "aggregated")
    return phases


def _hinted(server: Server, routers: list[Listed]) -> Phase | None:
    routed = set(roles_on(server.line.hint(server.line.table["PORT"]), routers)) - {"aggregated"}
    if server.command.context.role:
        return ROLES[server.command.context.role].phase
    if len(routed) == 1:
        return routed.pop()
    may_transfer = server.dialect.transfers() or server.command.module.startswith("dynamo")
    role = role_in(*server.names)
    return ROLES[role].phase if may_transfer and role else None


def _pool(server: Server, phase: Phase, gpu: Gpu) -> RunningPool:
    line = server.line
    settings = server.dialect.settings(phase)
    model = line.label(line.table["MODEL"])
    slots = (line.number(TrtllmFlag.SLOTS, 0) or None) if line.table is TrtllmFlag else None
    experts = experts_of(model) if slots else None
    if slots and experts:
        settings = settings.replace(redundant_experts=max(0, slots - experts))
    return RunningPool(
        engine=server.command.program,
        settings=settings,
        instances=_instances(server, settings.gpus * server.dialect.replicas(), gpu) * server.dialect.replicas(),
        where=line.where,
        model=model,
        served_name=line.label(line.table["SERVED_NAME"]),
        draft_model=line.label(line.table["DRAFT_MODEL"]) if settings.draft_tokens else None,
        engine_version=server.version,
        placement=server.placement,
        expert_slots=slots,
        line=server.kept_line(),
    )


def _instances(server: Server, gpus: int, gpu: Gpu) -> int:
    """How many instances the copies of one command make up, where the command takes this many GPUs."""
    context = server.command.context
    line = server.line
    nodes = math.ceil(gpus / (context.pod_gpus or gpu.gpus_per_node))
    if "NODES" in line.table.__members__:
        nodes = line.hint(line.table["NODES"]) or nodes
    if context.repeats:
        names = unknown.names(context.repeats)
        if names and nodes == 1 and not all(re.search(r"(?i)host|nodelist|ips|addr", name) for name in names):
            raise unknown.needed("the number of instances", context.repeats, line.where)
        line.note("it is started in a loop whose length the files do not give, and was counted once.")
    devices = server.command.env.get("CUDA_VISIBLE_DEVICES", "")
    if nodes == 1 and re.fullmatch(r"\d+(,\d+)*", devices) and len(devices.split(",")) < gpus:
        line.note(f"its flags take {gpus} GPUs, but CUDA_VISIBLE_DEVICES lists fewer. Took the flags.")
    if context.copies_are_pods:
        is_first_node = any(line.hint(flag) == 0 for flag in line.table if flag.name in ("NODE_RANK", "START_RANK"))
        return context.copies if is_first_node and context.copies < nodes else math.ceil(context.copies / nodes)
    if context.pod_gpus and context.pod_gpus * context.group_pods != gpus:
        line.note(f"its flags take {gpus} GPUs, and its pods have {context.pod_gpus * context.group_pods}.")
    return context.copies


def _is_alternative(server: Server, pool: RunningPool, other: Server, counted: RunningPool) -> bool:
    """Whether it is started in the other's place. Branches that start different roles both count."""
    phases = {pool.settings.phase, counted.settings.phase}
    if len(phases) > 1 and "aggregated" not in phases:
        return False
    for choice, other_choice in zip(server.command.context.choices, other.command.context.choices, strict=False):
        if choice.condition != other_choice.condition:
            break
        if choice.branch == other_choice.branch:
            continue
        if is_per_node(choice.depends_on):  # each runs somewhere, but one of unknown rank is then a further node
            return pool.settings == counted.settings and (_has_unknown_rank(server) or _has_unknown_rank(other))
        if (pool.settings, pool.engine) != (counted.settings, counted.engine):
            raise unknown.needed("which server starts", choice.depends_on, pool.where)
        return True
    return False


def _has_unknown_rank(server: Server) -> bool:
    line = server.line
    return any(line.has(flag) and line.hint(flag) is None for flag in line.table if flag.name.endswith("_RANK"))


def _as_routed(
    pool: RunningPool, pools: list[RunningPool], routers: list[Listed], gpu: Gpu, notes: list[str]
) -> RunningPool:
    """The pool with as many instances as a router lists, since one script often serves for all of them."""
    phase = pool.settings.phase
    listed = max((len(router.get(phase, ())) for router in routers), default=0)
    if listed <= pool.instances or sum(other.settings.phase == phase for other in pools) > 1:
        return pool
    if pool.line and pool.line.table is VllmFlag and pool.settings.gpus > gpu.gpus_per_node:  # each node may listen
        notes.append(f"A router lists {listed} {phase} addresses, which may be nodes. Counted {pool.instances}.")
        return pool
    notes.append(f"The files start {pool.instances} of the {listed} {phase} instances that a router lists. Took all.")
    return replace(pool, instances=listed)
