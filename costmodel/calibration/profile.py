"""A calibration profile: end-to-end coefficients, what they were fitted on, and how far off they were elsewhere."""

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
    own_gpu: str | None = None  # for a user's own rows, which count only on that GPU


class Widths(Spec):
    """Half-widths of the 80% interval, in natural logs. Those that apply add in quadrature."""

    layout: dict[str, NonNegativeFloat] = {}  # the base: for a `new cluster`, and for a `calibrated` one
    # Further, for each way in which the nearest evidence differs:
    model: NonNegativeFloat = 0.0
    gpu: NonNegativeFloat = 0.0
    engine: NonNegativeFloat = 0.0
    phase: NonNegativeFloat = 0.0
    fabric: NonNegativeFloat = 0.0
    path: NonNegativeFloat = 0.0
    ep_doubling: NonNegativeFloat = 0.0  # per doubling or halving of the instance
    untimed: NonNegativeFloat = 0.0  # for a GPU that borrows another's kernel timings

    def times(self, factor: float) -> Self:
        further = {term: round(width * factor, 3) for term, width in self if term != "layout"}
        return self.replace(layout={name: round(width * factor, 3) for name, width in self.layout.items()}, **further)


class Profile(Spec):
    format_version: Literal[2] = 2
    coefficients: dict[str, NonNegativeFloat] = {}  # 0 turns an effect off
    measured: tuple[Measured, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    widths: Widths = Widths()
    own_rows: int = 0  # the user's measurements that went into it
    # How the model was run in the fit, and so must be run with these coefficients:
    cautious: bool = True  # a layout that is far from the evidence is scored slower
    always_grouped_kernels: bool = False  # behind any all-to-all, experts are timed as DeepGEMM's

    @model_validator(mode="after")
    def _known_parameters(self) -> Self:
        for coefficient in self.coefficients:
            target = coefficient.partition("@")[0]
            if target not in SPREAD and target not in GROUPS:
                raise unknown("coefficient", target, [*SPREAD, *GROUPS])
        return self

    def parameters(self, tags: Set[str]) -> Parameters:
        return parameters_for(self.coefficients, tags)
