"""`place`: from expert loads to a Placement."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from pydantic import NonNegativeInt, PositiveInt, SkipValidation

from costmodel import catalog
from costmodel.arrays import Ints
from costmodel.errors import InputError
from costmodel.limits import MAX_EXPERTS
from costmodel.specs import Gpu, Model
from moeplan.api.arguments import Seed, checked, known_keywords
from moeplan.api.placement_before import placement_before
from moeplan.documents.hardware import resolve_gpu
from moeplan.documents.placement import Before, Move, Placement
from moeplan.files.loads.counts import Loads, as_counts, moe_loads
from moeplan.files.loads.shapes import Known, ReadAs, by_expert
from optimizer.placement import Dispatch, Topology, default_effort, rebalance, solve
from optimizer.placement.validity import first_fault
from optimizer.progress import Progress

MAX_SLOTS = 2 * MAX_EXPERTS  # in one layer
MAX_TIME_LIMIT = 1_000_000


@known_keywords()
@checked
def place(
    loads: SkipValidation[ArrayLike | Loads],
    *,
    gpus: PositiveInt | None = None,
    redundant: NonNegativeInt | None = None,
    nodes: PositiveInt | None = None,
    groups: PositiveInt | None = None,
    dispatch: Dispatch = "even",
    time_limit: float | None = None,
    start: SkipValidation[Placement | ArrayLike | None] = None,
    max_moves: NonNegativeInt | None = None,
    model: Model | str | None = None,
    gpu: Gpu | Path | str = "h800",
    engine: str = "sglang",
    read_as: ReadAs | None = None,
    seed: Seed = 0,
    progress: SkipValidation[Progress | None] = None,
) -> Placement:
    """Balance `loads`, which are [layer, expert] or [window, layer, expert], over the GPUs.

    `redundant` defaults to the fewest that divide the slots evenly. `time_limit` is the solver's effort over all
    layers, in seconds of deterministic work; 0 skips it. From a running placement `start`, [MoE layer, slot], at most
    `max_moves` slots of each layer change. Without `gpus`, a Placement as `start` also gives its GPUs, nodes, groups
    and dispatch. `model` checks the shape of the loads and sizes the moves; it or `read_as` settles other shapes.
    With a model, the result has the throughput before and after, of a decode instance on `gpu` with `engine`.
    """
    gpu_spec = gpu if isinstance(gpu, Gpu) else resolve_gpu(str(gpu))
    engine_spec = catalog.engine(engine)
    if isinstance(model, str):
        from moeplan.files.models import resolve_model

        model = resolve_model(model)
    if not isinstance(loads, Loads):
        counts = by_expert(as_counts(loads, "loads"), Known(model, read_as, gpus), "loads")
        loads = moe_loads([("loads", counts)], model)
    _, layers, experts = loads.counts.shape
    running = None if start is None else _running_slots(start, loads)
    if redundant is None and running is not None:
        redundant = running.shape[1] - experts
    if isinstance(start, Placement) and gpus is None:
        gpus = start.gpus
        nodes = nodes or start.nodes
        groups = groups or start.groups
        dispatch = start.dispatch if dispatch == "even" else dispatch
    if gpus is None:
        raise InputError("the number of GPUs is missing. Give --gpus.")
    topology = _topology(experts, gpus, redundant, nodes, groups, dispatch)
    if time_limit is None:
        time_limit = default_effort(layers)
    if not 0 <= time_limit <= MAX_TIME_LIMIT:
        raise InputError(f"--time-limit is {time_limit!r}. Give a number of seconds, from 0 to {MAX_TIME_LIMIT:,}.")

    if running is None:
        if max_moves is not None:
            raise InputError("a limit on moves needs the running placement. Give it with --from (start= in Python).")
        packing = solve(loads.counts, topology, time_limit=time_limit, seed=seed, progress=progress)
    else:
        _check_running(running, loads, topology)
        limit = running.shape[1] if max_moves is None else max_moves
        packing = rebalance(loads.counts, running, topology, limit, time_limit=time_limit, seed=seed, progress=progress)
    placement = Placement.from_packing(packing, topology, loads.layers, "recorded", loads.total_layers)

    before = placement_before(loads, placement, running)
    placement = placement.replace(before=before)
    if running is not None:
        placement = _with_moves(placement, running, before)
    if loads.model:
        from moeplan.api.placement_throughput import placement_throughput

        throughput = placement_throughput(placement, before.imbalance, loads.model, gpu_spec, engine_spec)
        placement = placement.replace(throughput=throughput)
    return placement


def _topology(
    experts: int, gpus: int, redundant: int | None, nodes: int | None, groups: int | None, dispatch: Dispatch
) -> Topology:
    if nodes is None and (groups is not None or dispatch == "nearest"):
        raise InputError("groups and nearest dispatch depend on how the GPUs are spread. Give the number of --nodes.")
    topology = Topology(gpus, -experts % gpus if redundant is None else redundant, nodes or 1, groups, dispatch)
    topology.check(experts)
    if experts + topology.redundant > MAX_SLOTS:
        raise InputError(f"a layer would have more than {MAX_SLOTS:,} slots, the limit. Use fewer redundant experts.")
    return topology


def _running_slots(start: Placement | ArrayLike, loads: Loads) -> Ints:
    try:
        slots = start.slots if isinstance(start, Placement) else np.asarray(start)
    except ValueError:
        slots = np.empty(0)
    _, layers, experts = loads.counts.shape
    if slots.dtype.kind not in "iu" or slots.ndim != 2 or len(slots) != layers or slots.shape[1] < experts:
        raise InputError(
            f"the running placement must hold whole numbers: {layers} rows, one for each MoE layer of the loads, "
            f"each of {experts} slots or more. Check that both are of one model."
        )
    return slots.astype(np.int64)


def _check_running(running: Ints, loads: Loads, topology: Topology) -> None:
    experts = loads.counts.shape[2]
    if running.shape[1] != experts + topology.redundant:
        raise InputError(
            f"the running placement has {running.shape[1] - experts} redundant experts, not {topology.redundant}. "
            "Leave --redundant out, or place afresh without --from."
        )
    if fault := first_fault(running, experts, topology, allow_twice=True):
        raise InputError(
            f"in layer {loads.layers[fault[0]]} of the running placement, {fault[1]}. "
            "Check that it was made for these loads and groups, or place afresh without --from."
        )


def _with_moves(placement: Placement, running: Ints, before: Before) -> Placement:
    slots = placement.slots
    per_gpu = placement.slots_per_gpu
    moves = [
        Move(
            layer=placement.layers[row],
            slot=slot,
            gpu=slot // per_gpu,
            old_expert=int(running[row, slot]),
            new_expert=int(slots[row, slot]),
        )
        for row, slot in np.argwhere(slots != running).tolist()
    ]
    return placement.replace(moves=moves, moved_bytes=before.moved_bytes, imbalance_before=before.imbalance)
