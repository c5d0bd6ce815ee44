"""What replays have shown of each option: how its misses rise with its load.

Long prompts miss in prefill and short answers in decode, so the misses of a fleet's two pools add up. An option's load
is therefore given for each part of the allowed misses that its pool may use.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from costmodel.arrays import Floats
from costmodel.layout import BATCH_FIELDS, FIELDS
from optimizer.option import Option
from optimizer.space import Space

PARTS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0)  # the shares of the allowed misses that one pool may use
HOPED_FALL = 0.85  # a load that was seen to miss is hoped to cause no misses at this share of it
LEAST_STEP = 0.99  # the believed load is at most this share of one that was seen to miss
# By how much a load may differ between two options, in natural logs, for each doubling or step of a trait. Assumed.
DOUBLING = {"attention_tp": 0.3, "cp": 0.3, "pp": 0.3, "dp": 0.1, "microbatches": 0.15}
DRAFT_STEP = 0.15
CUT_STEP = 0.2
HIT_STEP = 0.1


class Identity(NamedTuple):
    """What identifies an option. It holds no row number, so it means the same to another worker."""

    phase: str
    layout: str
    traits: tuple[float, ...]  # scaled so that the distance between two options is how far their loads may differ


@dataclass
class Curve:
    top: float  # the highest load that keeps the queue stable
    misses: dict[float, float] = field(default_factory=dict)  # by load; at 0, those of an idle instance

    def merged(self, other: Self) -> "Curve":
        """The curve that is the worse of the two at every load."""
        loads = self.misses.keys() | other.misses.keys()
        misses = {load: max(self.misses.get(load, 0.0), other.misses.get(load, 0.0)) for load in loads}
        return Curve(min(self.top, other.top), misses)

    @property
    def came_near_limit(self) -> bool:
        """Whether the option was seen to reach its limit, or to come near it."""
        return not self.misses or max(self.misses.values()) > PARTS[-2] or max(self.misses) > HOPED_FALL * self.top

    def load_with(self, part: float) -> float:
        """The highest load that misses no more than this. Beyond what was seen, it is as hopeful as can be."""
        low, low_misses = 0.0, 0.0
        for load, misses in sorted(self.misses.items()):
            if misses > part:
                # Queues grow faster than in proportion, so the root of the misses is nearer to a line.
                along = (math.sqrt(part) - math.sqrt(low_misses)) / (math.sqrt(misses) - math.sqrt(low_misses))
                low = max(low, HOPED_FALL * load)
                return min(low + along * (load - low), LEAST_STEP * load, self.top)
            low, low_misses = load, max(low_misses, misses)
        return self.top


@dataclass
class Beliefs:
    """An option that was never replayed is believed to be as good as its nearest neighbour, and hoped to be better."""

    most_load: float
    _curves: dict[Identity, Curve] = field(default_factory=dict)
    _loads: dict[Identity, list[float]] = field(default_factory=dict)  # [part]

    def loads(self, options: Sequence[Option], hope: float | None) -> Floats:
        """The believed loads of one phase's options: [option, part].

        `hope` scales the distance to the nearest replayed option. If it is None, an unknown option gets no load.
        """
        identities = list(map(identity, options))
        distinct = list(dict.fromkeys(identities))
        guesses = np.zeros((len(distinct), len(PARTS))) if hope is None else self._guesses(distinct, hope)
        by_identity = dict(zip(distinct, guesses.tolist(), strict=True)) | self._loads
        return np.array([by_identity[key] for key in identities])

    def _guesses(self, unknown: Sequence[Identity], hope: float) -> Floats:
        """Loads guessed from the options that came near their limit.

        One that always misses counts only for options with the same traits.
        """
        phase = unknown[0].phase
        known = [key for key, curve in self._curves.items() if key.phase == phase and curve.came_near_limit]
        if not known:
            return np.full((len(unknown), len(PARTS)), self.most_load)
        loads = np.array([self._loads[key] for key in known])
        apart = np.array([key.traits for key in unknown])[:, None] - np.array([key.traits for key in known])
        distance = np.abs(apart).sum(axis=-1)
        distance[(distance > 0) & (loads[:, -1] == 0)] = np.inf
        nearest = np.argmin(distance - 1e-6 * loads[:, -1], axis=1)
        gap = distance.min(axis=1, keepdims=True)
        hoped = np.minimum(loads[nearest] * np.exp(hope * np.nan_to_num(gap, posinf=0.0)), self.most_load)
        return np.where(np.isinf(gap), self.most_load, hoped)

    def learn(self, findings: Sequence[dict[str, Any]]) -> bool:
        """Adds the findings to the beliefs, and returns whether they held anything new."""
        before = dict(self._curves)
        for found in findings:
            key = Identity(found["phase"], found["layout"], tuple(found["traits"]))
            curve = Curve(found["top"], dict(found["misses"]))
            self._curves[key] = self._curves.get(key, curve).merged(curve)
            self._loads[key] = list(map(self._curves[key].load_with, PARTS))
        return self._curves != before


def finding(option: Option, curve: Curve) -> dict[str, Any]:
    """An option's curve in a form that JSON can hold."""
    return identity(option)._asdict() | {"top": curve.top, "misses": list(curve.misses.items())}


def identity(option: Option) -> Identity:
    """Hit rates count as the same while the tokens that they leave to compute differ by less than a quarter."""
    hits = 0 if option.hit is None else round(-4 * math.log1p(-option.hit))
    return _identity(option.space, option.row, option.cuts, hits)


@lru_cache(2**16)
def _identity(space: Space, row: int, cuts: int, hits: int) -> Identity:
    c = space.layouts.single(row)
    fields = " ".join(f"{name}={getattr(c, name):g}" for name in FIELDS if name not in BATCH_FIELDS)
    traits = [step * math.log2(getattr(c, name)) for name, step in DOUBLING.items()]
    traits += [DRAFT_STEP * float(c.draft_tokens), CUT_STEP * cuts, HIT_STEP * hits]
    return Identity(space.phase, f"{fields} chunk={c.tokens_per_gpu:g}", tuple(traits))
