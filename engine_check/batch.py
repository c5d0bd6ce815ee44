"""The requests that an engine would run at once, against those that the plan counts on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from costmodel.arrays import one
from costmodel.memory import Memory, memory
from engine_check.messages import Answer, Demand
from moeplan.launch.service import Service

TOLERANCE = 0.05
CONTEXTS = 32  # at which a request is measured, since its last page is as often nearly empty as nearly full
GOLDEN_RATIO = (1 + 5**0.5) / 2  # spaces them unevenly, so that they do not keep step with the pages


def _planned_memory(service: Service) -> Memory:
    return memory(service.system, service.pool.candidate(service.workload))


def demand(service: Service) -> Demand:
    workload = service.workload
    role = service.role
    used = _planned_memory(service)
    prompt = round(workload.input_len)
    mean = workload.decode_context
    span = min(workload.output_len, mean)
    shares = [(i + i * GOLDEN_RATIO % 1) / CONTEXTS for i in range(CONTEXTS)]
    contexts = [math.ceil(mean + span * (share - 0.5)) for share in shares]
    computed = max(1, round(workload.new_len)) if role.prefills else 1
    return Demand(
        prompt=prompt,
        cached=prompt - computed,
        chunk=service.pool.chunk if role.prefills else 0,
        contexts=contexts if role.decodes else [],
        activation_bytes=round(one(used.activations)),
        resident_bytes=round(one(used.buffers + used.reserve)),
    )


@dataclass(frozen=True)
class Batch:
    """Requests are those of one attention rank, and bytes those of one GPU."""

    service: Service
    answer: Answer
    max_context: int | None  # the plan's; without it, the engine's flag counts

    @property
    def planned(self) -> int:
        """A prefill pool holds the prompts of the passes in its stages, and as many that are still being sent."""
        pool = self.service.pool
        workload = self.service.workload
        if self.service.role.decodes:
            return math.ceil(round(one(pool.candidate(workload).rank_requests), 6)) * pool.pp
        return math.floor(2 * max(1, pool.pp * pool.chunk / workload.new_len))

    @property
    def held(self) -> int:
        """The requests that the engine's memory holds, whatever its flags allow."""
        return min(room.requests for room in self.answer.rooms.values())

    @property
    def limit(self) -> int:
        return min(self.held, self.answer.max_requests)

    @property
    def planned_bytes(self) -> float:
        return one(_planned_memory(self.service).kv_cache)

    @property
    def other_bytes(self) -> float:
        """The bytes allocated with the pools, such as each request's page table and the states of draft tokens."""
        return max(0, self.answer.cache_bytes - sum(room.size for room in self.answer.rooms.values()))

    @property
    def needed_bytes(self) -> float:
        """The bytes that the planned requests take, if each pool had just the right size."""
        return self.other_bytes + sum(
            room.fixed + self.planned * room.per_request for room in self.answer.rooms.values()
        )

    @property
    def spare_bytes(self) -> float:
        used = _planned_memory(self.service)
        working = one(used.activations + used.buffers + used.reserve)
        return (
            self.service.system.gpu.memory_bytes - sum(self.answer.weights.values()) - self.answer.cache_bytes - working
        )

    def failures(self) -> Iterator[str]:
        gap = self.limit / self.planned - 1
        answer = self.answer
        if self.service.role.decodes and abs(gap) > TOLERANCE:
            yield f"batch: the engine runs {self.limit} requests a rank, and the plan {self.planned} ({self._cause})"
        if not self.service.role.decodes and gap < -TOLERANCE:
            yield f"batch: the engine holds {self.limit} prompts, and its passes take {self.planned} ({self._cause})"
        promised = self.max_context or answer.context_limit
        if answer.longest < promised:
            yield f"batch: the longest request has {answer.longest} tokens, and the context limit is {promised}"

    @property
    def _cause(self) -> str:
        full = [name for name, room in self.answer.rooms.items() if room.requests == self.limit]
        return f"limited by its pool of {full[0]}" if full else "limited by its flag"
