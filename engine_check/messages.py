"""What the check asks of an engine's process, and what comes back. Both environments import this file."""

from dataclasses import dataclass, field
from typing import Any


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
class Question:
    arguments: list[str]  # after the program's own words
    env: dict[str, str]
    device: Device
    build: bool  # otherwise only the parser and the validators run
    down_proj: str  # the checkpoint's name for that weight of {expert} in {layer}; without {expert}, of all experts
    gpu_rank: int = 0  # within the last pipeline stage, which has the head and any draft


@dataclass
class Answer:
    stage: str = "start"  # the last that began
    failures: list[str] = field(default_factory=list)  # each as "stage: message"
    gpus: int = 0  # of the instance, as the engine counts them
    layers: list[int] = field(default_factory=list)  # of each pipeline stage
    weights: dict[str, int] = field(default_factory=dict)  # bytes on one GPU, by kind
    pairing: dict[str, Any] = field(default_factory=dict)  # what prefill and decode must have in common
    chosen: dict[str, Any] = field(default_factory=dict)  # the engine's choices, for people to read
    slots: dict[str, list[int]] = field(default_factory=dict)  # by layer, the expert that each local slot received
    unreached: list[str] = field(default_factory=list)
