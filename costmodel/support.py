"""Looks candidates up in their engine's table: which library, balancer and kernels each would run with."""

import itertools
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from costmodel.arrays import Ints
from costmodel.candidates import Candidates
from costmodel.specs import LIBRARIES, LibraryName, Reach, Row, Support
from costmodel.specs.support import Part

if TYPE_CHECKING:
    from costmodel.system import System

# All that the table asks of a layout: a pipeline and context parallelism, which most searches need no cases for; then a
# stage's reach, attention DP, two microbatches, and whether it suits an all-to-all.
_EITHER = (False, True)
_CASES = list(itertools.product(_EITHER, _EITHER, get_args(Reach), _EITHER, _EITHER, _EITHER))
_PLAIN_CASES = len(_CASES) // 4
APART = Support("m2n")  # no released engine runs experts on GPUs of their own, so none of their rules applies


class Supports(NamedTuple):
    """The support of each of many candidates, or cases."""

    distinct: tuple[Support, ...]
    of: Ints  # [candidate]: its place in `distinct`

    def each(self, fact: Callable[[Support], Any]) -> NDArray[Any]:
        """A fact for each candidate, or a single value where it is the same for all."""
        values = [fact(support) for support in self.distinct]
        return np.array(values[0]) if len(set(values)) == 1 else np.array(values)[self.of]

    def copies(self, part: Part) -> NDArray[np.bool_]:
        return self.each(lambda support: part in support.copies)

    def one(self) -> Support:
        return self.distinct[self.of.item()]


def supports(system: "System", c: Candidates) -> Supports:
    gpu = system.gpu
    gpus = c.stage_gpus
    kind = 2 * (c.pp > 1) + (c.cp > 1)
    spread = gpus > (1 if system.a2a_library and system.engine.all_to_all_without_dp else c.attention_tp)
    reach = 8 * (gpus > gpu.gpus_per_node) + 8 * (gpus > gpu.domain_gpus)
    case = reach + 4 * (c.rank_gpus < gpus) + 2 * (c.microbatches > 1) + (spread & (c.ep == gpus))
    table = system.support_in_all_cases if np.any(kind) else system.support_by_case
    of = table.of[case + kind * _PLAIN_CASES]
    if not np.any(c.apart):
        return table._replace(of=of)
    return Supports((*table.distinct, APART), np.where(c.apart, len(table.distinct), of))


def by_case(system: "System", plain: bool = True) -> Supports:
    model = system.model
    engine = system.engine
    facts: dict[str, list[Any]] = {
        "version": [engine.version],
        "gpu": system.traits["hardware"],
        "family": [model.family],
        "attention": model.attention_kinds,
        "multimodal": [model.multimodal],
        "parallel_drafts": [model.drafts_in_parallel],
        "draft_model": [model.draft_model is not None],
        "experts": [system.precision.experts],
        "expert_count": [model.experts],
        "quantization": system.precision.tags,
        "cache": [system.kv_dtype],
        "phase": [system.phase],
    }
    usual = _usual_libraries(system)
    known = {name: frozenset(values) for name, values in facts.items()}
    rows = tuple(row for row in engine.support if row.when.holds(known))
    return _by_case(rows, tuple(known.items()), system.a2a_library, usual, system.allow_unconfirmed, plain)


def _usual_libraries(system: "System") -> tuple[LibraryName, ...]:
    """The all-to-all libraries to try where none was asked for, the preferred one first."""
    if system.vendor == "amd":
        return ("mori",)
    general: LibraryName = "uccl" if system.gpu.network == "efa" else "deepep"
    if system.engine.has_nvlink_backend and system.vendor == "nvidia":
        return ("nvlink", general)
    return (general,)


@lru_cache(1024)
def _by_case(
    rows: tuple[Row, ...],
    system_facts: tuple[tuple[str, frozenset[Any]], ...],
    asked: LibraryName | None,
    usual: tuple[LibraryName, ...],
    allow_unconfirmed: bool,
    plain: bool,
) -> Supports:
    """Each case's support: with the library that was asked for, or the first usual one that runs there, or none."""
    found = []
    for pipeline, cp, reach, attention_dp, overlap, suits in _CASES[: _PLAIN_CASES if plain else None]:
        facts = dict(system_facts) | {"reach": {reach}, "attention_dp": {attention_dp}, "overlap": {overlap}}
        facts |= {"pipeline": {pipeline}, "context_parallel": {cp}}
        support = Support.of(rows, facts, asked if asked and suits else "none")
        if suits and not asked:
            tried = [
                Support.of(rows, facts, name) for name in usual if LIBRARIES[name].crosses_nics or reach != "network"
            ]
            running = [option for option in tried if not option.refuses]
            confirmed = [option for option in running if not option.unconfirmed]
            if confirmed:
                support = confirmed[0]
            elif running and allow_unconfirmed:
                support = running[-1]
            else:
                support = support._replace(passed_over=tried[-1].refuses or tried[-1].unconfirmed)
        found.append(support)
    distinct = tuple(dict.fromkeys(found))
    return Supports(distinct, np.array([distinct.index(support) for support in found]))
