"""Expert placement beside EPLB, on recorded DeepSeek-V3 loads. Prints the tables of docs/benchmarks.md.

    pip install torch && pip download --no-deps sglang==1.0.1
    python benchmarks/placement.py DATA/loads sglang-1.0.1-*.whl [PART...]

EPLB and SGLang's dispatch rule are run from the wheel. Times are CPU seconds, summed over threads.
"""

import argparse
import ast
import random
import resource
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from costmodel.arrays import Floats, Ints
from optimizer.placement import Packing, Topology, default_effort, imbalance, rebalance, solve

ROWS = [
    Topology(16, 0),
    Topology(32, 32),
    Topology(32, 32, nodes=4, groups=8),
    Topology(64, 64),
    Topology(72, 32),
    Topology(144, 32),
]
GPUS_PER_NODE = 8
Table = Iterator[list[object]]


class Sglang:
    """The parts of the wheel that need nothing but numpy and torch."""

    def __init__(self, wheel: Path) -> None:
        self.wheel = wheel

    def _run(self, file: str, wanted: Callable[[ast.stmt], bool]) -> dict[str, Any]:
        with zipfile.ZipFile(self.wheel) as archive:
            module = ast.parse(archive.read(f"sglang/srt/eplb/{file}"))
        module.body = [statement for statement in module.body if wanted(statement)]
        names: dict[str, Any] = {}
        exec("import random\nfrom typing import *", names)
        exec(compile(module, file, "exec"), names)
        return names

    @cached_property
    def _eplb(self) -> dict[str, Any]:
        return self._run("eplb_algorithms/deepseek.py", lambda _: True)

    @cached_property
    def _dispatch(self) -> dict[str, Any]:
        wanted = ("_find_nearest_expert", "_fair_choices", "_compute_gpu_id_of", "_compute_node_id_of")
        return self._run("expert_location.py", lambda statement: getattr(statement, "name", "").startswith(wanted))

    def eplb(self, load: Floats, topology: Topology) -> Ints:
        """[layer, expert] -> [layer, slot]."""
        slots = load.shape[1] + topology.redundant
        groups = topology.groups
        weight = self._eplb["torch"].from_numpy(load)
        return self._eplb["rebalance_experts"](
            weight, slots, groups or 1, topology.nodes, topology.gpus, groups is not None
        )[0].numpy()

    def routed_imbalance(self, load: Floats, slots: Ints, topology: Topology) -> float:
        """The imbalance when SGLang's own code gives each sending GPU its one replica, with that code's rounding."""
        per_gpu = topology.slots_per_gpu(load.shape[1])
        per_node = topology.gpus_per_node
        nearest = self._dispatch["_find_nearest_expert"]
        deal = self._dispatch["_fair_choices"]
        rng = random.Random(42)
        tokens = np.zeros((len(load), topology.gpus))
        for (layer, expert), count in np.ndenumerate(load):
            held = np.flatnonzero(slots[layer] == expert).tolist()
            targets = [nearest(held, per_gpu, gpu, per_node, per_node * per_gpu) for gpu in range(topology.gpus)]
            targets = [slot for slot in targets if slot >= 0] + deal(held, targets.count(-1), rng)
            np.add.at(tokens[layer], np.array(targets) // per_gpu, count)
        return float((tokens.max(axis=1) / tokens.mean(axis=1)).mean())


def label(topology: Topology) -> str:
    limits = f", {topology.nodes} nodes, {topology.groups} groups" if topology.groups else ""
    return f"{topology.gpus} + {topology.redundant}{limits}"


def timed(loads: Floats, topology: Topology, time_limit: float | None = None) -> tuple[Packing, float]:
    start = time.process_time()
    packing = solve(loads, topology, time_limit=default_effort(loads.shape[1]) if time_limit is None else time_limit)
    return packing, time.process_time() - start


def scaling(loads: Floats, _sglang: Sglang) -> Table:
    """Ten times the layers, at 144 + 32. Runs first, since the peak memory is that of the whole process."""
    yield ["Layers", "Imbalance", "Seconds", "Peak MiB"]
    for copies in 1, 10:
        packing, seconds = timed(np.tile(loads[1:2], (1, copies, 1)), Topology(144, 32))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        yield [len(packing.slots), packing.imbalance, f"{seconds:.1f}", peak]


def one_window(loads: Floats, sglang: Sglang) -> Table:
    """Planned and scored on window 1."""
    yield ["GPUs + redundant", "EPLB", "No solver", "Seconds", "Default", "Seconds"]
    for topology in ROWS:
        eplb = imbalance(loads[1:2], sglang.eplb(loads[1], topology), topology)
        fast, fast_s = timed(loads[1:2], topology, 0)
        usual, usual_s = timed(loads[1:2], topology)
        yield [label(topology), eplb, fast.imbalance, f"{fast_s:.2f}", usual.imbalance, f"{usual_s:.1f}"]


def proof(loads: Floats, _sglang: Sglang) -> Table:
    """Window 1 with a time limit of 120."""
    yield ["GPUs + redundant", "Imbalance", "Lower bound", "Gap", "Seconds"]
    for topology in ROWS:
        packing, seconds = timed(loads[1:2], topology, 120)
        gap = packing.imbalance / packing.lower_bound - 1
        yield [label(topology), packing.imbalance, packing.lower_bound, f"{gap:.2%}", f"{seconds:.0f}"]


def left_out(loads: Floats, sglang: Sglang) -> Table:
    """Planned on all windows but one and scored on that one, averaged over every choice."""
    yield ["GPUs + redundant", "EPLB", "No solver", "Seconds", "Default", "Seconds"]
    for topology in ROWS:
        scores = []
        seconds = []
        for window in range(len(loads)):
            known = np.delete(loads, window, axis=0)
            mixes = known.sum(axis=0), (known / known.sum(axis=2, keepdims=True)).mean(axis=0)
            runs = timed(known, topology, 0), timed(known, topology)
            placements = [sglang.eplb(mix, topology) for mix in mixes] + [packing.slots for packing, _ in runs]
            scores.append([imbalance(loads[window : window + 1], slots, topology) for slots in placements])
            seconds.append([taken for _, taken in runs])
        on_sum, on_mean, fast, usual = np.mean(scores, axis=0)
        fast_s, usual_s = np.max(seconds, axis=0)
        yield [label(topology), min(on_sum, on_mean), fast, f"{fast_s:.2f}", usual, f"{usual_s:.1f}"]


def nearest(loads: Floats, sglang: Sglang) -> Table:
    """Window 1 under nearest dispatch, with 8 GPUs to a node."""
    yield ["GPUs + redundant", "EPLB", "Default", "Seconds", "EPLB, rounded", "Default, rounded"]
    for topology in Topology(32, 32), Topology(64, 64), Topology(72, 32):
        topology = replace(topology, nodes=topology.gpus // GPUS_PER_NODE, dispatch="nearest")
        eplb = sglang.eplb(loads[1], topology)
        packing, seconds = timed(loads[1:2], topology)
        rounded = [sglang.routed_imbalance(loads[1], slots, topology) for slots in (eplb, packing.slots)]
        yield [label(topology), imbalance(loads[1:2], eplb, topology), packing.imbalance, f"{seconds:.1f}", *rounded]


def moves(loads: Floats, sglang: Sglang) -> Table:
    """From a placement for window 0 to window 3, at 72 + 32. A move puts an expert on a GPU that lacked it."""
    topology = Topology(72, 32)
    layers = loads.shape[1]

    def copies(before: Ints, after: Ints) -> str:
        pairs = zip(*(slots.reshape(layers * topology.gpus, -1).tolist() for slots in (before, after)), strict=True)
        return f"{sum(len(set(new) - set(old)) for old, new in pairs) / layers:.1f}"

    yield ["Limit on moves", "Moves per layer", "Imbalance", "Seconds"]
    running = timed(loads[:1], topology)[0].slots
    for limit in 0, 2, 4, 8, 16, 32, 64, 128:
        start = time.process_time()
        packing = rebalance(loads[3:], running, topology, limit, time_limit=default_effort(layers))
        yield [limit, copies(running, packing.slots), packing.imbalance, f"{time.process_time() - start:.1f}"]
    before, after = sglang.eplb(loads[0], topology), sglang.eplb(loads[3], topology)
    yield ["EPLB, run again", copies(before, after), imbalance(loads[3:], after, topology), ""]


def main() -> None:
    parts = {part.__name__: part for part in (scaling, one_window, left_out, nearest, moves, proof)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with dsv3_decode.npy")
    parser.add_argument("wheel", type=Path, help="the sglang wheel")
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART", help=", ".join(parts))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"unknown parts {sorted(unknown)}; valid: {', '.join(parts)}")
    loads = np.load(arguments.data / "dsv3_decode.npy").astype(float)
    sglang = Sglang(arguments.wheel)
    for name in [name for name in parts if name in arguments.parts]:
        print(f"\n{parts[name].__doc__}\n")
        for index, row in enumerate(parts[name](loads, sglang)):
            print(
                "|",
                " | ".join(f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row),
                "|",
                flush=True,
            )
            if index == 0:
                print("|---|" + "--:|" * (len(row) - 1))


if __name__ == "__main__":
    main()
