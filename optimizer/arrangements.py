"""Which layouts may serve together. The phases are scored apart, and meet only in a fleet."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from constraints import attention_tp_checks, passing, reasons
from costmodel.arrays import Flags, Ints
from costmodel.errors import Infeasible
from costmodel.operators.kv_transfer import prompt_transfer_s
from costmodel.roles import AGGREGATED, DECODE, PREFILL, Mode, Phase
from optimizer.option import Option
from optimizer.placer import Effort
from optimizer.space import Space
from optimizer.sweep import Sweep, fastest
from optimizer.variants import variants

# Decode layouts that receive a cache within this share of the limit on TTFT are not told apart.
NEGLIGIBLE_TTFT_SHARE = 0.01


class Part(NamedTuple):
    """Some layouts of one sweep."""

    sweep: Sweep
    rows: Ints
    receive_s: float = 0.0  # for prefill under a limit on TTFT: what its decode instances need to receive a cache

    @property
    def space(self) -> Space:
        return self.sweep.space

    @property
    def has_variants(self) -> bool:
        space = self.space
        return space.system.role.prefills and bool(self.receive_s or space.hit_curve or space.task.promise.share)

    def only(self, allowed: Flags) -> "Part":
        """The part with only the allowed layouts. `allowed` has an entry for each layout of the space."""
        return self._replace(rows=self.rows[allowed[self.rows]])

    def leaders(self, min_effort: Effort, by_family: bool) -> list[Option]:
        """The options that a best fleet could use, of the layouts that have a placement of at least this effort.

        Where only capacity counts, those are the fastest layout of each size. Otherwise, the fastest of each family.
        """
        rows = self.rows[self.sweep.is_placed(self.rows, min_effort)]
        groups = self.space.family if by_family or self.has_variants else self.space.size
        # A pinned chunk that does not fit with the most hits may fit with fewer, since it then holds fewer prompts.
        least = np.finfo(float).tiny if self.space.hit_curve and self.space.batcher.pinned else 0.0
        return self.options(rows[fastest(groups[rows], np.maximum(self.sweep.rate[rows], least))])

    def options(self, rows: Ints) -> list[Option]:
        options = self.sweep.options(rows)
        if not self.has_variants:
            return options
        known = self.sweep.variants
        new = [option for option in options if self._key(option) not in known]
        if new:
            known.update({self._key(option): [] for option in new})
            for variant in variants(new, self.receive_s):
                known[self._key(variant)].append(variant)
        return [variant for option in options for variant in known[self._key(option)]]

    def _key(self, option: Option) -> tuple[int, float, float]:
        return option.row, option.packing, self.receive_s


class Arrangement(NamedTuple):
    """A way to serve, with one part for each role of its mode."""

    mode: Mode
    parts: tuple[Part, ...]

    @property
    def prefilling(self) -> Part:
        return self.parts[0]

    @property
    def decoding(self) -> Part:
        return self.parts[-1]

    @property
    def has_expert_gpus(self) -> bool:
        return bool(self.decoding.space.layouts.column("expert_gpus")[self.decoding.rows].any())


def arrangements(sweeps: Mapping[Phase, Sweep]) -> Iterator[Arrangement]:
    """Engines need MTP on both sides of a KV transfer or on neither, and only research engines have expert GPUs.

    A decode instance that is slow to receive a cache leaves prefill less of the TTFT.
    """
    aggregated, prefill, decode = (sweeps.get(role.phase) for role in (AGGREGATED, PREFILL, DECODE))
    if aggregated:
        yield Arrangement("aggregated", (Part(aggregated, aggregated.rows),))
    if not (prefill and decode):
        return
    layouts = decode.space.layouts
    kinds = (layouts.column("draft_tokens") > 0) + 2 * (layouts.column("expert_gpus") > 0)
    receive_s = np.zeros(len(layouts))
    if math.isfinite(ttft_s := decode.space.task.slo.ttft_s):
        receive_s += prompt_transfer_s(decode.space.system, layouts)
        kinds = kinds + 4 * np.round(np.log2(np.maximum(receive_s / (NEGLIGIBLE_TTFT_SHARE * ttft_s), 1)))
    for senders, receives in _by_attention_tp(prefill.space, decode.space):
        for kind in np.unique(kinds[receives]):
            rows = decode.rows[receives & (kinds == kind)]
            yield Arrangement("disaggregated", (Part(prefill, senders, receive_s[rows].max()), Part(decode, rows)))


def _by_attention_tp(prefill: Space, decode: Space) -> Iterator[tuple[Ints, Flags]]:
    """Prefill layouts, with the decode layouts that they can all send to."""
    tps, tp_of = np.unique(decode.layouts.column("attention_tp"), return_inverse=True)
    checks = (attention_tp_checks(prefill.system, prefill.layouts, tp) for tp in tps)
    sends = np.array([passing(at_tp, len(prefill.layouts)) for at_tp in checks])  # [decode's TP, prefill layout]
    distinct_senders = {senders.tobytes(): senders for senders in sends if senders.any()}
    for senders in distinct_senders.values():
        yield np.flatnonzero(senders), (sends == senders).all(axis=1)[tp_of]


def unpaired(prefill: Space, decode: Space) -> Infeasible:
    """The error that says why there is no disaggregated arrangement."""
    checks = attention_tp_checks(prefill.system, prefill.layouts, decode.layouts.column("attention_tp")[0])
    return Infeasible(f"no prefill layout can send to a decode layout ({reasons(checks, len(prefill.layouts), 0)}).")
