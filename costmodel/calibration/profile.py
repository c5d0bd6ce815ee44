"""A calibration profile: end-to-end coefficients, what they were fitted on, their error, and a user's own rows."""

from collections.abc import Set
from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from costmodel.calibration.parameters import GROUPS, SPREAD, Parameters, parameters_for
from costmodel.errors import unknown
from costmodel.roles import Phase
from costmodel.specs import Spec


class Measured(Spec):
    """The widest EP that the fit saw in one setting."""

    model: str
    gpu: str
    engine: str
    phase: Phase
    ep: PositiveInt


class Evidence(Spec):
    """One kind of layout that was measured, by what matters for the error."""

    engine: str
    generation: str  # the GPU's set of kernels
    family: str
    phase: Phase
    fabric: str
    path: str
    gpus: PositiveInt
    error: float = 0.0  # median log of the fitted speed over the measured one


class ErrorSizes(Spec):
    """The usual standard deviation of each part of the error in log time. See error.py."""

    # Each part is shared by:
    cluster: NonNegativeFloat = 0.0  # all that one engine runs on one kind of GPU; prefill has its own
    model: NonNegativeFloat = 0.0  # one model, format and phase there
    batch: NonNegativeFloat = 0.0  # its nearby batches and contexts
    layout: NonNegativeFloat = 0.0  # its similar layouts
    layout_batch: NonNegativeFloat = 0.0  # their nearby batches and contexts
    row: NonNegativeFloat = 0.0  # no other measurement
    # Further parts, for each way in which the nearest evidence differs:
    other_system: NonNegativeFloat = 0.0  # in each of engine, GPU generation, model family and phase
    other_fabric: NonNegativeFloat = 0.0
    other_path: NonNegativeFloat = 0.0
    size_doubling: NonNegativeFloat = 0.0
    untimed: NonNegativeFloat = 0.0  # for a GPU that borrows another's kernel timings, and was never measured
    known_error: NonNegativeFloat = 0.0  # a factor on what the fit misses that evidence by


class Centre(Spec):
    """How much slower an ordinary cluster is than the coefficients say, in log time. Those that apply add up."""

    prefill: float = 0.0
    decode: float = 0.0
    aggregated: float = 0.0
    across_nics: float = 0.0  # for an instance that decodes across NICs
    caution: float = 0.0  # times the deviation that an unmeasured kind of layout adds


class OwnRow(Spec):
    """What one of a user's measurements says of one instance."""

    gpu: str
    engine: str
    decodes: bool
    model: str  # as `System.model_key`, or its start
    layout: tuple[float, ...] = ()  # as `layout_of` in error.py gives it
    load: tuple[float, ...] = ()
    terms: dict[str, float] = {}  # as `Trust.terms`
    error: float  # the log of the measured time over the one predicted without the user's rows
    doubt: NonNegativeFloat = 0.0  # its further deviation, where it was inferred from a whole fleet

    def __hash__(self) -> int:
        return hash((self.layout, self.load, self.error))


class FailedRun(Spec):
    """A layout that did not start on a user's cluster, or stopped under load. See failures.py."""

    gpu: str
    engine: str
    model: str  # as `System.model_key`
    layout: tuple[float, float, float, float, float, float, float, float]  # as `layout_of` in error.py gives it
    out_of_memory: bool = False


class Profile(Spec):
    format_version: Literal[3] = 3
    coefficients: dict[str, NonNegativeFloat] = {}  # 0 turns an effect off
    measured: tuple[Measured, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    centre: Centre = Centre()
    error_sizes: ErrorSizes = ErrorSizes()
    own: tuple[OwnRow, ...] = ()
    own_rows: int = 0  # the user's measurements that went into it
    failed: tuple[FailedRun, ...] = ()
    always_grouped_kernels: bool = False  # as in its fit: behind any all-to-all, experts are timed as DeepGEMM's

    @model_validator(mode="after")
    def _known_parameters(self) -> Self:
        for coefficient in self.coefficients:
            target = coefficient.partition("@")[0]
            if target not in SPREAD and target not in GROUPS:
                raise unknown("coefficient", target, [*SPREAD, *GROUPS])
        return self

    def parameters(self, tags: Set[str]) -> Parameters:
        return parameters_for(self.coefficients, tags)
