"""Asks the engines about an export, and judges their answers against the plan."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal

from costmodel.arrays import one
from costmodel.groups import stage_layers
from costmodel.memory import memory
from costmodel.specs import GIB, Gpu
from engine_check.batch import Batch, demand
from engine_check.checkpoints import Checkpoint
from engine_check.engines import ENGINES, Engines, NoEngine, device
from engine_check.manifests import Started
from engine_check.messages import Answer, Demand, Question
from moeplan.launch.service import Service

TOLERANCE = 0.02

Verdict = Literal["passed", "refused", "unchecked", "failed"]
Asking = Callable[[Demand | None], Future[Answer]]


class Node:
    """One node's server, with the engine's answer to come. `max_context` is the longest request that the plan takes."""

    def __init__(self, started: Started, service: Service | None, asking: Asking, max_context: int | None = None):
        self.started = started
        self.service = service  # None without a plan
        self.max_context = max_context
        self.future = asking(demand(service) if service and started.rank == 0 else None)

    @property
    def answer(self) -> Answer:
        return self.future.result()

    @property
    def planned_bytes(self) -> tuple[float, float]:
        """The planned bytes of the experts, and those of the other weights."""
        assert self.service
        system = self.service.system
        if self.service.role.sends_cache and not self.service.drafts:  # its room for a draft layer then stays empty
            system = system.replace(model=system.model.replace(mtp_layers=0, draft_model=None))
        used = memory(system, self.service.pool.candidate(self.service.workload))
        return one(used.expert_weights), one(used.other_weights)

    @property
    def gap(self) -> float | None:
        """The planned weights over the built ones, less 1. None unless all of them were built."""
        built = self.answer.weights
        if not (self.service and built) or (self.service.drafts and "draft rest" not in built):
            return None
        return sum(self.planned_bytes) / sum(built.values()) - 1

    @property
    def batch(self) -> Batch | None:
        """The engine's batch beside the plan's. None unless the engine sized its caches."""
        return Batch(self.service, self.answer, self.max_context) if self.service and self.answer.rooms else None

    @property
    def _lighter_last_stage(self) -> float:
        """How much heavier the fullest stage is than the last. The last is built, and the plan is for the fullest."""
        return max(self.answer.layers) / self.answer.layers[-1] - 1

    def failures(self) -> Iterator[str]:
        answer = self.answer
        yield from answer.failures
        if self.service and answer.gpus and answer.gpus != self.service.pool.gpus:
            yield f"layout: the engine takes {answer.gpus} GPUs, and the plan has {self.service.pool.gpus}"
        layers = stage_layers(self.service.system, self.service.pool.pp) if self.service else None
        if layers and answer.layers and answer.layers != layers:
            yield f"layout: the engine's stages have {answer.layers} layers, and the plan's have {layers}"
        if self.gap is not None and not -TOLERANCE <= self.gap <= TOLERANCE + self._lighter_last_stage:
            planned, built = sum(self.planned_bytes) / GIB, sum(answer.weights.values()) / GIB
            yield f"weights: planned {planned:.2f} GiB, built {built:.2f} ({self.gap:+.1%})"
        if self.batch:
            yield from self.batch.failures()


@dataclass(frozen=True)
class Result:
    name: str
    nodes: list[Node] = field(default_factory=list)
    ended: tuple[Verdict, str] | None = None  # where it never reached an engine, with the reason

    @property
    def done(self) -> bool:
        return all(node.future.done() for node in self.nodes)

    @property
    def leaders(self) -> list[Node]:
        return [node for node in self.nodes if node.started.rank == 0]

    @property
    def verdict(self) -> Verdict:
        if self.ended:
            return self.ended[0]
        return "failed" if self.reasons else "passed"

    @property
    def reasons(self) -> list[str]:
        if self.ended:
            return [self.ended[1]]
        failures = (f"{node.started.pool}, {failure}" for node in self.nodes for failure in node.failures())
        return list(dict.fromkeys([*failures, *self._mismatches()]))

    def _mismatches(self) -> Iterator[str]:
        senders = [node for node in self.leaders if node.service and node.service.role.sends_cache]
        receivers = [node for node in self.leaders if node.service and node.service.role.receives_cache]
        for sender, receiver in product(senders, receivers):
            sent, received = sender.answer.pairing, receiver.answer.pairing
            for name in sent:
                if name in received and sent[name] != received[name]:
                    pools = sender.started.pool, receiver.started.pool
                    yield f"pairing: {name} is {sent[name]} in {pools[0]} and {received[name]} in {pools[1]}"


def ask(
    engines: Engines, started: Started, gpu: Gpu, checkpoint: Checkpoint, version: str | None = None, gpu_rank: int = 0
) -> Asking:
    """Asks once it is given the demand. The model is built on an instance's first node; the others only validate."""
    engine, *words = started.engine_argv
    if engine not in ENGINES or words[:1] != ["serve"]:
        raise NoEngine(f"the check runs `sglang serve` and `vllm serve`, not {engine}")
    arguments = words[1:]
    named = arguments.index("--model-path") + 1 if "--model-path" in arguments else 0
    arguments[named : named + 1] = [str(checkpoint.folder)]
    for name, folder in checkpoint.drafts.items():
        arguments = [word.replace(name, str(folder)) for word in arguments]
    question = Question(arguments, started.env, device(gpu), started.rank == 0, checkpoint.down_proj, gpu_rank)
    return lambda demand: engines.ask(engine, version, replace(question, demand=demand))
