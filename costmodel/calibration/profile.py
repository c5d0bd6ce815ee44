"""A calibration profile: end-to-end coefficients, what they were fitted on, and how far off they were elsewhere."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from costmodel.calibration.parameters import GROUPS, SPREAD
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


class Widths(Spec):
    """Half-widths of the 80% interval, in natural logs. Those that apply add in quadrature."""

    layout: dict[str, NonNegativeFloat] = {}  # for a layout that the fit did not see, by `uncertainty.regime`
    model: NonNegativeFloat = 0.0  # further, for a model that it did not see
    gpu: NonNegativeFloat = 0.0
    engine: NonNegativeFloat = 0.0
    ep_doubling: NonNegativeFloat = 0.0  # further, per doubling of EP past the widest measured


class Profile(Spec):
    format_version: Literal[1] = 1
    coefficients: dict[str, PositiveFloat] = {}
    measured: tuple[Measured, ...] = ()
    widths: Widths = Widths()
    own_rows: int = 0  # the user's measurements that went into it

    @model_validator(mode="after")
    def _known_parameters(self) -> Self:
        for coefficient in self.coefficients:
            target = coefficient.partition("@")[0]
            if target not in SPREAD and target not in GROUPS:
                raise unknown("coefficient", target, [*SPREAD, *GROUPS])
        return self
