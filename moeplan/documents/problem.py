"""What a user asks of `optimize`. The fields are the options' names."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from costmodel import catalog
from costmodel.calibration.profile import Profile
from costmodel.errors import InputError, unknown
from costmodel.limits import MAX_GPUS, MAX_TOKENS
from costmodel.roles import AGGREGATED, DECODE, MODES, PREFILL, ROLES, Phase
from costmodel.specs import (
    DEFAULT_WORKLOAD,
    Engine,
    Gpu,
    KvDtype,
    LibraryName,
    Model,
    Network,
    Spec,
    WeightDtype,
)
from moeplan.documents.hardware import resolve_gpu
from moeplan.documents.profile import resolve_profile
from moeplan.documents.units import NO_SLO, milliseconds, parse_pins, pin_texts, tpot_ms
from moeplan.files.models import resolve_model

Count = Annotated[int, Field(gt=0, le=MAX_GPUS)]
Length = Annotated[float, Field(ge=1, le=MAX_TOKENS)]
Chance = Annotated[float, Field(ge=0, le=1)]
Price = Annotated[float, Field(gt=0, le=1e12)]

T = TypeVar("T", bound=Spec)
Named = TypeVar("Named", Model, Gpu)

BUDGETS = ("gpus", "nodes", "demand")
DTYPES = ("expert_dtype", "kv_dtype", "combine_dtype")
LENGTHS = ("input_len", "output_len", "cache_hit")
TRACE_OPTIONS = ("trace_block_size", "trace_clock", "trace_columns")


class Problem(Spec):
    """A serving problem. Bad values raise InputError; files and presets are looked up by `optimize`."""

    slo: str
    ttft: str | None = None
    gpus: Count | None = None
    nodes: Count | None = None
    demand: float | None = Field(None, gt=0, le=1e9)
    headroom: float | None = Field(None, ge=0, le=100)
    attain: float | None = Field(None, gt=0, le=1)
    scale_trace: Literal["rate", "clock"] | None = None
    max_instance_gpus: Count | None = None
    prefer: Literal["peak", "dependable"] = "dependable"
    survive: int = Field(0, ge=0, le=1000)

    model: str | Model = "deepseek-v3"
    gpu: str | Gpu = "h800"
    prefill_gpu: str | Gpu | None = None
    prefill_gpus: Count | None = None
    engine: str = "sglang"
    engine_version: str | None = None
    allow_unconfirmed: bool = False
    memory_margin: float | None = Field(None, ge=0, lt=1)
    network: Network | None = None
    a2a_library: LibraryName | None = None
    expert_dtype: WeightDtype | None = None
    kv_dtype: KvDtype = "bf16"
    combine_dtype: Literal["bf16", "fp8"] = "bf16"
    draft_model: str | None = Field(None, pattern=r"^[^\s-]")
    acceptance: tuple[Chance, ...] = ()
    calibration: str | Profile | None = None
    price: Price | None = None
    prefill_price: Price | None = None

    input_len: Length | None = None
    output_len: Length | None = None
    cache_hit: float | None = Field(None, ge=0, lt=1)
    conversations: int | None = Field(None, gt=0, le=10**9)
    host_cache_gib: float | None = Field(None, ge=0, le=1e6)
    max_context: int | None = Field(None, gt=1, le=2 * MAX_TOKENS)
    trace: Path | None = None
    trace_block_size: int | None = Field(None, ge=1, le=MAX_TOKENS)
    trace_clock: str | None = None
    trace_columns: str | None = None
    loads: tuple[Path, ...] = ()
    prefill_loads: tuple[Path, ...] = ()

    mode: Literal["auto", "disaggregated", "aggregated"] = "auto"
    attention_ffn: bool = False
    pin: tuple[str, ...] = ()
    search: Literal["optuna", "exhaustive"] = "optuna"
    trials: int = Field(200, gt=0, le=1_000_000)
    storage: str | None = Field(None, repr=False, exclude=True)  # may hold a password
    study: str | None = Field(None, exclude=True)
    seed: int = Field(0, ge=0, lt=2**31)

    def __init__(self, **options: Any) -> None:
        for name in options:
            if name not in Problem.model_fields:
                raise unknown("option", name, Problem.model_fields)
        try:
            super().__init__(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            raise InputError(self.explain(error)) from None

    @field_validator("slo", "ttft", mode="before")
    @classmethod
    def _in_milliseconds(cls, text: object, info: ValidationInfo) -> str:
        if info.field_name == "slo" and math.isinf(tpot_ms(text)):
            return NO_SLO
        return f"{milliseconds(text, str(info.field_name)):.12g}ms"

    @field_validator(*BUDGETS, "prefill_gpus", "trials", "survive", "conversations", "host_cache_gib", mode="before")
    @classmethod
    def _no_truth_values(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool):
            raise ValueError(f"{info.field_name} needs a number, not {str(value).lower()}.")
        return value

    @field_validator(
        "engine", "network", "a2a_library", *DTYPES, "scale_trace", "mode", "search", "prefer", mode="before"
    )
    @classmethod
    def _any_case(cls, word: object) -> object:
        return word.strip().lower() if isinstance(word, str) else word

    @field_validator("model", "gpu", "prefill_gpu", "calibration", "storage", "draft_model", mode="before")
    @classmethod
    def _path_as_text(cls, value: object) -> object:
        return str(Path(value).absolute()) if isinstance(value, os.PathLike) else value

    @field_validator("engine_version", mode="before")
    @classmethod
    def _version_as_text(cls, value: object) -> object:
        return str(value) if isinstance(value, int | float) else value

    @field_validator("loads", "prefill_loads", mode="before")
    @classmethod
    def _one_or_many(cls, paths: object) -> object:
        return (paths,) if isinstance(paths, str | os.PathLike) else paths

    @field_validator("trace_columns", mode="before")
    @classmethod
    def _columns_as_text(cls, given: object) -> object:
        if isinstance(given, Mapping):
            return ",".join(f"{role}={name}" for role, name in given.items())
        return ",".join(map(str, given)) if isinstance(given, list | tuple) else given

    @field_validator("acceptance", mode="before")
    @classmethod
    def _chances(cls, value: object) -> object:
        if isinstance(value, str):
            return value.split(",")
        return (value,) if isinstance(value, int | float) else value

    @field_validator("pin", mode="before")
    @classmethod
    def _pins(cls, given: Any) -> tuple[str, ...]:
        return pin_texts(parse_pins(given if isinstance(given, str | list | tuple | Mapping) else str(given)))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if fault := next(self._contradictions(), None):
            raise ValueError(fault)
        return self

    def _contradictions(self) -> Iterator[str]:
        budgets = [name for name in BUDGETS if getattr(self, name)]
        if len(budgets) != 1:
            yield f"give exactly one of --gpus, --nodes and --demand, not {' and '.join(budgets) or 'none'}."
        if self.headroom and not self.demand:
            yield "--headroom sizes a fleet; give --demand."
        if self.scale_trace and not (self.attain or self.demand):
            yield "--scale-trace is for the replays of --attain or --demand; give one of those too, or drop it."
        if self.prefill_gpus and not self.prefill_gpu:
            yield "--prefill-gpus is the budget of --prefill-gpu; name that GPU."
        if self.prefill_gpus and self.demand:
            yield "--demand finds both budgets; drop --prefill-gpus."
        if self.prefill_gpu and not (self.prefill_gpus or self.demand):
            yield "--prefill-gpu needs its own budget; give --prefill-gpus."
        if self.prefill_price and not (self.prefill_gpu and self.price):
            yield "--prefill-price needs --prefill-gpu and --price."
        if self.prefill_gpu and self.price and not self.prefill_price:
            yield "--prefill-gpu needs its own price; give --prefill-price."
        if self.trace and any(getattr(self, name) is not None for name in LENGTHS):
            yield "--trace gives the lengths and cache hits; drop --input-len, --output-len and --cache-hit."
        if self.conversations and self.trace:
            yield "--trace says which prompts share a prefix; drop --conversations."
        has_default_hits = all(getattr(self, name) is None for name in LENGTHS)
        if self.conversations and not (self.cache_hit or has_default_hits):
            yield "--conversations needs --cache-hit: the share of a prompt that its conversation has sent before."
        for name in TRACE_OPTIONS:
            if getattr(self, name) and not self.trace:
                yield f"--{name.replace('_', '-')} says how to read a trace; give --trace."
        if self.prefill_loads and self.phases == [AGGREGATED.phase]:
            yield "aggregated instances take --loads, not --prefill-loads."
        if self.attention_ffn and DECODE.phase not in self.phases:
            yield "--attention-ffn splits decode instances, and aggregated ones have none; drop it, or --mode and pins."
        if self.study and not self.storage:
            yield "--study names a study in a storage; give --storage."
        if self.storage and self.search != "optuna":
            yield "--storage keeps an Optuna study; drop --search exhaustive."
        if not self.phases:
            yield "--mode, --pin and --prefill-gpu disagree: aggregated instances have no prefill or decode pool."

    @property
    def tpot_s(self) -> float:
        return tpot_ms(self.slo) / 1e3

    @property
    def ttft_s(self) -> float:
        return milliseconds(self.ttft, "ttft") / 1e3 if self.ttft else float("inf")

    @property
    def input_files(self) -> tuple[Path, ...]:
        named = (self.model, self.gpu, self.prefill_gpu, self.calibration, self.trace)
        return (*(Path(name) for name in named if isinstance(name, str | Path)), *self.loads, *self.prefill_loads)

    @property
    def phases(self) -> list[Phase]:
        """The phases that may be used. A pin's phase implies the mode, and so does --prefill-gpu."""
        needed = {ROLES[pin.partition(".")[0]] for pin in self.pin} | ({PREFILL} if self.prefill_gpu else set())
        modes = (roles for mode, roles in MODES.items() if self.mode in ("auto", mode) and needed <= set(roles))
        return [role.phase for roles in modes for role in roles]

    def resolved(self) -> Self:
        """The problem with defaults filled in, paths made absolute, and small files' contents in place of names."""
        changes: dict[str, Any] = {
            "model": _by_name(_spec(self.model, resolve_model), "models", catalog.model),
            "gpu": _by_name(self.gpu_spec(), "gpus", catalog.gpu),
            "engine": catalog.engine(self.engine).name,
            "loads": tuple(path.absolute() for path in self.loads),
            "prefill_loads": tuple(path.absolute() for path in self.prefill_loads),
        }
        if self.prefill_gpu:
            changes["prefill_gpu"] = _by_name(self.gpu_spec("prefill"), "gpus", catalog.gpu)
        if self.engine_version:
            changes["engine_version"] = self.engine_spec().version
        if self.calibration:
            changes["calibration"] = self.profile()
        if self.trace:
            changes["trace"] = self.trace.absolute()
        if isinstance(changes["model"], str) and self.model in self.model_spec().hf_ids:
            changes["model"] = self.model  # launch files load the checkpoint that was named
        if self.attain and self.trace:
            changes["scale_trace"] = self.scale_trace or "rate"
        if not self.trace:
            defaults = DEFAULT_WORKLOAD.model_dump(include=set(LENGTHS))
            if self.input_len or self.output_len:
                defaults["cache_hit"] = 0.0
            changes |= defaults | self.model_dump(include=set(LENGTHS), exclude_none=True)
        return self.replace(**changes)

    def model_spec(self) -> Model:
        return _spec(self.model, resolve_model).with_draft_model(self.draft_model)

    def engine_spec(self) -> Engine:
        return catalog.engine(self.engine).at(self.engine_version)

    def gpu_spec(self, phase: Phase = "decode") -> Gpu:
        return _spec(self.prefill_gpu if ROLES[phase].sends_cache and self.prefill_gpu else self.gpu, resolve_gpu)

    def loads_of(self, phase: Phase) -> tuple[Path, ...]:
        return self.prefill_loads if ROLES[phase].sends_cache and self.prefill_loads else self.loads

    def price_of(self, phase: Phase) -> float:
        """The price of one of the phase's GPUs for an hour; 0 if no price is given."""
        return (self.prefill_price if ROLES[phase].sends_cache and self.prefill_price else self.price) or 0.0

    def profile(self) -> Profile:
        return resolve_profile(self.calibration)


def _spec(given: str | T, resolve: Callable[[str], T]) -> T:
    return resolve(given) if isinstance(given, str) else given


def _by_name(spec: Named, folder: str, preset: Callable[[str], Named]) -> str | Named:
    """A preset's name, or else the whole spec."""
    return spec.name if catalog.find(folder, spec.name) and preset(spec.name) == spec else spec
