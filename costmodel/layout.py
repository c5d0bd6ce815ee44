"""The layout of one instance: every field that the search chooses, declared once.

Candidates, a plan's pools, pins, the options and columns of `estimate`, the tables that show a plan, the search space
and Optuna's parameters all follow from this table. Stored plans and studies use the fields' names, so never rename one.
`--help` reads it too, so it imports nothing heavy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from costmodel.limits import MAX_EXPERTS, MAX_INSTANCE_GPUS, MAX_TOKENS
from costmodel.roles import AGGREGATED, DECODE, PREFILL, Role

if TYPE_CHECKING:
    from costmodel.system import System

# Plain numbers in a pool, arrays in candidates.
Count = TypeVar("Count")
Switch = TypeVar("Switch")
Size = TypeVar("Size")


@dataclass(frozen=True)
class LayoutField:
    type: type[int] | type[bool] | type[float]
    least: float
    most: float
    help: str
    default: float | None = None  # turns the feature off; also its value in plans that were stored before it existed
    label: str | None = None  # its column in the tables of a plan, if it has one to itself
    roles: tuple[Role, ...] = (PREFILL, DECODE, AGGREGATED)
    tried: Callable[[System], Iterable[int]] | None = None  # None where optimizer/space.py derives it from the others


def declare(*arguments: Any, **options: Any) -> Any:
    declared = LayoutField(*arguments, **options)
    return field(default=MISSING if declared.default is None else declared.default, metadata={"declared": declared})


@dataclass(frozen=True)
class Layout(Generic[Count, Switch, Size]):
    # fmt: off
    gpus: Count = declare(int, 1, MAX_INSTANCE_GPUS,
        help="GPUs of the instance, in all its pipeline stages.")
    ep: Count = declare(int, 1, MAX_INSTANCE_GPUS,
        help="Expert parallelism. Below a stage's GPUs, TP splits each expert too.  [default: a stage's GPUs]")
    attention_tp: Count = declare(int, 1, MAX_INSTANCE_GPUS, default=1,
        help="Tensor parallelism of attention. DP attention takes the rest of a stage's GPUs.  [default: 1]")
    redundant_experts: Count = declare(int, 0, MAX_EXPERTS, default=0, label="Redundant experts",
        help="Extra copies of experts in each layer.  [default: the fewest that divide evenly]")
    node_limited: Switch = declare(bool, 0, 1, default=False,
        help="Each routing group lives on one node.",
        tried=lambda system: (0, 1))
    microbatches: Count = declare(int, 1, 4, default=1, label="Two-batch overlap",
        help="2 means two-batch overlap; with --expert-gpus, up to 4.",
        tried=lambda system: (1, 2))
    comm_sms: Count = declare(int, 0, 512, default=0, label="Communication SMs",
        help="SMs for prefill's all-to-all.",
        tried=lambda system: system.engine.comm_sm_choices(system.role))
    draft_tokens: Count = declare(int, 0, 16, default=0, label="MTP tokens", roles=(DECODE, AGGREGATED),
        help="MTP or EAGLE-3 draft tokens per step.  [default: 0]",
        tried=lambda system: range(1 + system.engine.max_drafts if system.model.mtp_layers else 1))
    batch_per_gpu: Size = declare(float, 1 / MAX_INSTANCE_GPUS, MAX_TOKENS, default=0.0, roles=(DECODE, AGGREGATED),
        help="Running requests per GPU. Decode and aggregated instances need it.")
    tokens_per_gpu: Size = declare(float, 1, MAX_TOKENS, default=0.0, roles=(PREFILL, AGGREGATED),
        help="New prompt tokens per GPU in one prefill step of one stage.")
    pp: Count = declare(int, 1, 64, default=1,
        help="Pipeline stages.  [default: 1]")
    cp: Count = declare(int, 1, MAX_INSTANCE_GPUS, default=1,
        help="Context parallelism. In prefill it multiplies a rank's GPUs; else it divides --attention-tp.")
    expert_gpus: Count = declare(int, 0, MAX_INSTANCE_GPUS, default=0, roles=(DECODE,),
        help="Of --gpus, those that run only the routed experts; the others then run none.  [default: 0]")
    # fmt: on


FIELDS: dict[str, LayoutField] = {f.name: f.metadata["declared"] for f in fields(Layout)}
BATCH_FIELDS = tuple(name for name, f in FIELDS.items() if f.type is float)  # solved for, not enumerated
SWITCHES = tuple(name for name, f in FIELDS.items() if f.type is bool)
LABELS = {name: f.label for name, f in FIELDS.items() if f.label}
