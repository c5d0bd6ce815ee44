"""The measured kind of layout that is nearest to a given one, and how the two differ."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Floats
from costmodel.calibration.profile import Evidence

if TYPE_CHECKING:
    from costmodel.system import System

WORDS = {  # the words before each field of Evidence that may differ
    "phase": "of",
    "engine": "with",
    "generation": "on",
    "family": "of the family",
    "fabric": "over",
    "path": "with",
    "gpus": "at a GPU count of",
}
KNOWN_ERROR = 0.15  # a kind that the fit misses by more, in logs, is reported


class Trust(NamedTuple):
    terms: dict[str, float]  # for the further sizes of the error, how many times each one's square applies
    reasons: tuple[str, ...] = ()  # what widened the interval


class NearestEvidence:
    """A profile's evidence, as one system sees it. Arrays are [evidence]."""

    def __init__(self, system: "System") -> None:
        self.system = system
        self.sizes = system.profile.error_sizes
        self.evidence = system.profile.evidence
        self.fabrics = np.array([e.fabric for e in self.evidence])
        self.paths = np.array([e.path for e in self.evidence])
        self.doublings = np.log2([e.gpus for e in self.evidence])
        traits = {"engine": system.engine.name, "generation": system.gpu.kernels, "family": system.family}
        self.differs = {
            name: np.array([getattr(e, name) != value for e in self.evidence], float)
            for name, value in (traits | {"phase": system.phase}).items()
        }
        self._trusts: dict[Evidence, Trust] = {}

    def _layout_terms(self, kinds: Sequence[Evidence]) -> dict[str, Floats]:
        """How often each further size of the error applies: [kind, evidence]."""
        return {
            "other_fabric": _unequal([kind.fabric for kind in kinds], self.fabrics),
            "other_path": _unequal([kind.path for kind in kinds], self.paths),
            "size_doubling": np.abs(self.doublings - np.log2([[kind.gpus] for kind in kinds])),
        }

    def layout_variances(self, kinds: Sequence[Evidence]) -> Floats:
        """What the differences in layout add to the error's variance: [kind, evidence]."""
        terms = self._layout_terms(kinds)
        return np.sum([times * getattr(self.sizes, name) ** 2 for name, times in terms.items()], axis=0)

    def trust(self, kind: Evidence) -> Trust:
        if kind not in self._trusts:
            self._trusts[kind] = self._trust(kind)
        return self._trusts[kind]

    def _trust(self, kind: Evidence) -> Trust:
        system = self.system
        if not self.evidence:
            return Trust({}, reasons=("the profile records no measurement",))
        other_system = np.sum(list(self.differs.values()), axis=0)
        i = int(np.argmin(other_system * self.sizes.other_system**2 + self.layout_variances([kind])[0]))
        nearest = self.evidence[i]
        terms = {name: float(times[0, i]) for name, times in self._layout_terms([kind]).items()}
        terms["other_path"] += float(other_system[i] > other_system.min())  # measured only on a less similar system
        is_untimed = system.kernels.like is not None and self.differs["generation"].all()
        terms |= {"other_system": float(other_system.min()), "untimed": float(is_untimed)}
        different = [name for name in WORDS if getattr(nearest, name) != getattr(kind, name)]
        reasons = []
        if set(different) - {"gpus"} or terms["size_doubling"] > 1:
            is_pipeline = "pipeline" in kind.path  # its `gpus` are those of one stage
            words = WORDS | {"gpus": "at a GPU count per stage of"} if is_pipeline else WORDS
            layout = f"{kind.phase} pipeline" if is_pipeline else f"{kind.gpus}-GPU {kind.phase} layout"
            parts = (f"{words[name]} {getattr(nearest, name)} (not {getattr(kind, name)})" for name in different)
            reasons.append(f"the nearest measurement to this {layout} is {', '.join(parts)}")
        elif abs(nearest.error) > KNOWN_ERROR:
            error = nearest.error
            terms["known_error"] = error**2
            reasons.append(
                f"the model is {abs(math.expm1(error)):.0%} too {'fast' if error > 0 else 'slow'} on the nearest "
                f"measurements, of {nearest.engine}'s {nearest.phase} on {nearest.gpus} {nearest.generation} GPUs"
            )
        if system.engine.vendor not in (None, system.vendor):
            reasons.append(f"{system.engine.name} runs only on {system.engine.vendor} GPUs")
        return Trust({name: times for name, times in terms.items() if times}, tuple(reasons))


def _unequal(texts: Sequence[str], others: NDArray[np.str_]) -> Floats:
    """1 where they differ: [text, other]. Few of the texts are distinct, and each is compared once."""
    by_text = {text: others != text for text in set(texts)}
    return np.array([by_text[text] for text in texts], float)
