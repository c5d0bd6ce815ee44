"""TensorRT-LLM. Its limits are per attention rank and step; attention DP takes all of its TP or none."""

from collections.abc import Iterator
from typing import Any

from costmodel.roles import ROLES, Phase
from costmodel.specs import GIB, LibraryName
from moeplan.launch.engines.flags import TrtllmFlag as F
from moeplan.launch.engines.trtllm import KV_DTYPES
from moeplan.launch.reading.dialects.dialect import (
    LAYOUT,
    Dialect,
    Edits,
    Step,
    per_rank,
    prompt_tokens,
    ranks,
    step_tokens,
)
from moeplan.launch.reading.running import Settings
from moeplan.launch.reading.sources import role_in

DEFAULT_REQUESTS, DEFAULT_TOKENS = 2048, 8192
LIBRARIES: dict[str, LibraryName] = {"nvlink": "nvlink", "deepep": "deepep", "allgather": "none"}


class Trtllm(Dialect):
    table = F
    accepted = (
        r"backend|gpus-per-node|(kv-cache-(config\.)?)?free-gpu-memory-fraction|enable-chunked-prefill|print-iter-log"
        r"|cuda-graph-config(\..*)?|enable-iter-.*|num-postprocess-workers|cache-transceiver-config\..*|cp-config\..*"
        r"|kv-cache-config\.(tokens-per-block|event-buffer-max-size)|moe-config\.load-balancer\..*|model"
    )

    def role(self) -> Phase | None:
        text = self.line.text(F.ROLE)
        if text in ("prefill_and_decode", "agg", "aggregated"):
            return "aggregated"
        return ROLES[role].phase if (role := role_in(text)) else None

    def transfers(self) -> bool:
        return any(given.key.startswith("cache-transceiver-config.") for given in self.line.given)

    def likely_role(self) -> Phase | None:
        return "prefill" if self.line.switch(F.NO_OVERLAP) else "decode"

    def _read(self, phase: Phase) -> dict[str, Any]:
        line = self.line
        tp, pp, cp = (line.number(flag, 1) for flag in (F.TP, F.PP, F.CP))
        expert_tp = line.number(F.EXPERT_TP, -1, least=-1)
        ep = line.number(F.EP, -1, least=-1)
        if ep < 1:
            ep = self._divided(tp * cp, expert_tp, F.EXPERT_TP) if expert_tp > 0 else 1
        self._divided(tp * cp, ep, F.EP)
        rank_gpus = cp if line.switch(F.ATTENTION_DP) else tp * cp
        drafts = line.number(F.DRAFTS, int(line.has(F.DRAFTER)), least=0)
        if drafts and not line.has(F.DRAFTS):
            line.note("assumed one draft token, since the files give no number.")
        if drafts and line.text(F.DRAFTER) not in ("", "mtp", "eagle", "eagle3"):
            line.note("moeplan models a chain of drafts from MTP or EAGLE, and took this method for one.")
        requests = line.number(F.REQUESTS, DEFAULT_REQUESTS)
        tokens = prompt_tokens(phase, line.number(F.TOKENS, DEFAULT_TOKENS), requests * (1 + drafts))
        return {
            "gpus": tp * cp * pp,
            "ep": ep,
            "attention_tp": rank_gpus // cp if ROLES[phase].sends_cache else rank_gpus,
            "pp": pp,
            "cp": cp,
            "draft_tokens": drafts,
            "batch_per_gpu": requests / rank_gpus,
            "tokens_per_gpu": tokens / rank_gpus,
            "a2a_library": self._library(F.ALL_TO_ALL, LIBRARIES) if line.has(F.ALL_TO_ALL) else None,
            "kv_dtype": self._kv_dtype(F.KV_DTYPE),
            "combine_in_fp8": line.switch(F.FP8_COMBINE),
            "balancer": line.number(F.BALANCER, 0, least=0) > 0,
            "prefix_cache": line.switch(F.PREFIX_CACHE, default=True),
            "host_cache_gib": line.number(F.HOST_CACHE_BYTES, 0, least=0) / GIB * self._node_gpus(tp * cp * pp),
            "max_context": line.number(F.CONTEXT, 0) or None,
        }

    def steps(self, wanted: Settings, version: str | None, experts: int | None) -> Iterator[Step]:
        line, role = self.line, ROLES[wanted.phase]
        named = wanted.phase if self._under_dynamo else "context" if role.sends_cache else "generation"
        transfer: Edits = {F.ROLE: named, F.TRANSFER: line.raw(F.TRANSFER) or "NIXL"}
        yield "phase", transfer if role.disaggregated else dict.fromkeys(transfer)
        yield LAYOUT, self._layout(wanted)
        methods = {"nvlink": "NVLINK_ONE_SIDED", "none": "ALLGATHER"}
        methods["deepep"] = "DEEPEP" if role.prefills else "DEEPEPLOWLATENCY"
        yield "a2a_library", {F.ALL_TO_ALL: methods.get(wanted.a2a_library or "")}
        if not (wanted.balancer or wanted.redundant_experts):
            yield "redundant_experts balancer", {F.BALANCING: None}
        elif experts:
            updates = line.number(F.BALANCER, 0, least=0) or 1 if wanted.balancer else 0
            yield "redundant_experts balancer", {F.SLOTS: experts + wanted.redundant_experts, F.BALANCER: updates}
        drafting: Edits = {F.DRAFTER: line.raw(F.DRAFTER) or "MTP", F.DRAFTS: wanted.draft_tokens}
        yield "draft_tokens", drafting if wanted.draft_tokens else {F.DRAFTING: None}
        if batch := per_rank(wanted, wanted.batch_per_gpu):
            needed = batch * (1 + wanted.draft_tokens)
            edits: Edits = {F.TOKENS: needed} if needed > line.number(F.TOKENS, DEFAULT_TOKENS) else {}
            yield "batch_per_gpu", {F.REQUESTS: batch} | edits
        if wanted.tokens_per_gpu:
            yield "tokens_per_gpu", {F.TOKENS: step_tokens(wanted)}
        yield "kv_dtype", {F.KV_DTYPE: wanted.kv_dtype and KV_DTYPES[wanted.kv_dtype]}
        yield "combine_in_fp8", {F.FP8_COMBINE: wanted.combine_in_fp8}
        yield "prefix_cache", {F.PREFIX_CACHE: wanted.prefix_cache}
        if wanted.host_cache_gib is not None:
            size = int(wanted.host_cache_gib * GIB / self._node_gpus(wanted.gpus))
            yield "host_cache_gib", {F.HOST_CACHE_BYTES: size or None}
        yield "max_context", {F.CONTEXT: wanted.max_context}

    def _layout(self, wanted: Settings) -> Edits:
        stage = wanted.gpus // wanted.pp
        edits = self._size(F.TP, stage // wanted.cp) | self._size(F.EP, wanted.ep) | self._size(F.PP, wanted.pp)
        edits |= self._size(F.CP, wanted.cp) | {F.ATTENTION_DP: ranks(wanted) > 1}
        if self.line.has(F.EXPERT_TP):
            edits[F.EXPERT_TP] = stage // wanted.ep
        if wanted.cp > 1 and not self.line.has(F.CP_KIND):
            edits[F.CP_KIND] = "HELIX"
        return edits
