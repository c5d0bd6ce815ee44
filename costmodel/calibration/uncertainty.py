"""How far to trust a prediction: an 80% interval that widens with the distance from what was measured."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from costmodel.calibration.profile import Measured, Widths
from costmodel.system import System


class Novelty(NamedTuple):
    """How far a layout lies from the measurements: for each widening term of Widths, how many times it applies."""

    terms: dict[str, float]
    reasons: list[str]

    def variance(self, widths: Widths) -> float:
        return sum(times * getattr(widths, term) ** 2 for term, times in self.terms.items())


def novelty(measured: Sequence[Measured], system: System, ep: float) -> Novelty:
    model, gpu, engine, phase = system.model.name, system.gpu.name, system.engine.name, system.phase
    terms, reasons = {}, []
    for term, name in (("model", model), ("engine", engine)):
        if all(getattr(m, term) != name for m in measured):
            terms[term] = 1.0
            reasons.append(f"no measurement of {name}")
    if system.engine.vendor not in (None, system.kernels.tags[0]):
        terms["engine"] = 1.0
        reasons.append(f"{engine} runs only on {system.engine.vendor} GPUs")
    eps = [m.ep for m in measured if (m.gpu, m.phase) == (gpu, phase)]
    if not eps:
        terms["gpu"] = 1.0
        reasons.append(f"no measurement of {phase} on {gpu}")
    widest = max([*eps, system.gpu.gpus_per_node])
    if ep > widest:
        terms["ep_doubling"] = math.log2(ep / widest)
        if eps:
            reasons.append(f"{phase} on {gpu} was measured up to EP{max(eps)}, not EP{ep:g}")
    return Novelty(terms, reasons)


def regime(system: System, ep: float) -> str:
    """Errors differ most by vendor, and by whether the experts span nodes."""
    return f"{system.kernels.tags[0]}, {'several nodes' if ep > system.gpu.gpus_per_node else 'one node'}"


def half_width(widths: Widths, of_regime: str, far: Novelty) -> float:
    """In natural logs. A regime that was never measured counts as the worst that was."""
    base = widths.layout.get(of_regime, max(widths.layout.values(), default=0.0))
    return math.sqrt(base**2 + far.variance(widths))


def interval(system: System, ep: float) -> tuple[float, list[str]]:
    """The factor by which the truth lies above or below a prediction four times in five, and what widened it."""
    far = novelty(system.profile.measured, system, ep)
    return math.exp(half_width(system.profile.widths, regime(system, ep), far)), far.reasons
