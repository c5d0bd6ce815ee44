"""What the check asks of an engine's process, and what comes back. Both environments import this file."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Device:
    """A GPU as the engines see it."""

    name: str
    capability: tuple[int, int]
    memory_bytes: int
    sms: int
    per_node: int
    in_rack: bool  # NVLink reaches other nodes


@dataclass(frozen=True)
class Demand:
    """The plan's mean request, and the plan's figures for the memory that only a GPU can measure."""

    prompt: int
    cached: int  # tokens of the prompt that this pool does not compute
    chunk: int  # prompt tokens in one pass of an attention rank; 0 in a decode pool
    contexts: list[int]  # spread over the request's output; none in a prefill pool
    activation_bytes: int
    resident_bytes: int  # the all-to-all's buffers, the CUDA context, collectives and graphs


class Room(NamedTuple):
    """One of the engine's pools of cache on one GPU, in bytes."""

    size: float
    fixed: float  # what requests cannot have: padding, and the prompt tokens in flight
    per_request: float

    @property
    def requests(self) -> int:
        return max(0, int((self.size - self.fixed) / self.per_request + 1e-9))


@dataclass(frozen=True)
class Question:
    arguments: list[str]  # after the program's own words
    env: dict[str, str]
    device: Device
    build: bool  # otherwise only the parser and the validators run
    down_proj: str  # the checkpoint's name for that weight of {expert} in {layer}; without {expert}, of all experts
    gpu_rank: int = 0  # within the last pipeline stage, which has the head and any draft
    demand: Demand | None = None  # without a plan, the caches are not sized


@dataclass
class Answer:
    stage: str = "start"  # the last that began
    failures: list[str] = field(default_factory=list)  # each as "stage: message"
    gpus: int = 0  # the GPUs of the instance, as the engine counts them
    layers: list[int] = field(default_factory=list)  # the layers of each pipeline stage
    weights: dict[str, int] = field(default_factory=dict)  # bytes on one GPU, by kind
    pairing: dict[str, Any] = field(default_factory=dict)  # what prefill and decode must have in common
    chosen: dict[str, Any] = field(default_factory=dict)  # the engine's choices, for people to read
    slots: dict[str, list[int]] = field(default_factory=dict)  # by layer, the expert that each local slot received
    unreached: list[str] = field(default_factory=list)
    rooms: dict[str, Room] = field(default_factory=dict)  # by what each holds
    cache_bytes: int = 0  # all that the engine allocates as it makes the pools
    max_requests: int = 0  # of an attention rank, by the engine's flag and its caps
    context_limit: int = 0  # prompt and output, by the flag, less the tokens that the engine reserves
    longest: int = 0  # the same, or less where the cache is too small

    def __post_init__(self) -> None:
        self.rooms = {name: Room(*room) for name, room in self.rooms.items()}  # JSON has lists
