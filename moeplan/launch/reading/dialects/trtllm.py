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
    batch_tokens,
    per_rank,
    prompt_tokens,
    ranks,
    step_tokens,
)
from moeplan.launch.reading.line import key_of
from moeplan.launch.reading.running import Settings
from moeplan.launch.reading.sources import role_in

DEFAULT_REQUESTS = 2048
DEFAULT_TOKENS = 8192
LIBRARIES: dict[str, LibraryName] = {"nvlink": "nvlink", "deepep": "deepep", "allgather": "none"}


class Trtllm(Dialect):
    table = F
    accepted = (
        r"backend|gpus-per-node|(kv-cache-(config\.)?)?free-gpu-memory-fraction|print-iter-log"
        r"|enable-iter-.*|num-postprocess-workers|cache-transceiver-config\..*|cp-config\..*"
        r"|kv-cache-config\.(tokens-per-block|event-buffer-max-size)|moe-config\.load-balancer\..*|model"
    )

    def role(self) -> Phase | None:
        text = self.line.text(F.ROLE)
        if text in ("prefill_and_decode", "agg", "aggregated"):
            return "aggregated"
        role = role_in(text)
        return ROLES[role].phase if role else None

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
        graphs = [given for given in line.given if given.key.partition(".")[0] == key_of(F.GRAPHS)]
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
            "cuda_graphs": not graphs or graphs[-1].key != key_of(F.GRAPHS) or graphs[-1].value is not None,
            "prefix_cache": line.switch(F.PREFIX_CACHE, default=True),
            "host_cache_gib": line.number(F.HOST_CACHE_BYTES, 0, least=0) / GIB * self._node_gpus(tp * cp * pp),
            "max_context": line.number(F.CONTEXT, 0) or None,
        }

    def steps(self, wanted: Settings, version: str | None, experts: int | None) -> Iterator[Step]:
        line = self.line
        role = ROLES[wanted.phase]
        named = "context" if role.sends_cache else "generation"
        if self._under_dynamo:
            named = wanted.phase
        transfer: Edits = {F.ROLE: named, F.TRANSFER: line.raw(F.TRANSFER) or "NIXL"}
        yield "phase", transfer if role.disaggregated else dict.fromkeys(transfer)
        yield LAYOUT, self._layout(wanted)
        methods = {"nvlink": "NVLINK_ONE_SIDED", "none": "ALLGATHER"}
        methods["deepep"] = "DEEPEP" if role.prefills else "DEEPEPLOWLATENCY"
        yield "a2a_library", {F.ALL_TO_ALL: methods.get(wanted.a2a_library or "")}
        if not (wanted.balancer or wanted.redundant_experts):
            yield "redundant_experts balancer", {F.BALANCING: None}
        elif experts:
            updates = (line.number(F.BALANCER, 0, least=0) or 1) if wanted.balancer else 0
            yield "redundant_experts balancer", {F.SLOTS: experts + wanted.redundant_experts, F.BALANCER: updates}
        drafting: Edits = {F.DRAFTER: line.raw(F.DRAFTER) or "MTP", F.DRAFTS: wanted.draft_tokens}
        yield "draft_tokens", drafting if wanted.draft_tokens else {F.DRAFTING: None}
        if batch := per_rank(wanted, wanted.batch_per_gpu):
            yield "batch_per_gpu", {F.REQUESTS: batch} | self._room_for_batch(wanted)
        if wanted.tokens_per_gpu:
            yield "tokens_per_gpu", self._budget(wanted, step_tokens(wanted))
        if wanted.cuda_graphs:
            yield "cuda_graphs", {F.GRAPHS: None}
        yield "kv_dtype", {F.KV_DTYPE: KV_DTYPES[wanted.kv_dtype] if wanted.kv_dtype else None}
        yield "combine_in_fp8", {F.FP8_COMBINE: wanted.combine_in_fp8}
        yield "prefix_cache", {F.PREFIX_CACHE: wanted.prefix_cache}
        if wanted.host_cache_gib is not None:
            size = int(wanted.host_cache_gib * GIB / self._node_gpus(wanted.gpus))
            yield "host_cache_gib", {F.HOST_CACHE_BYTES: size or None}
        yield "max_context", {F.CONTEXT: wanted.max_context}

    def buffers(self, wanted: Settings, changed: set[str]) -> Edits:
        edits = self._graphs(per_rank(wanted, wanted.batch_per_gpu))
        if F.GRAPH_SIZES in edits:  # without padding, a batch between two sizes runs without a graph
            edits |= {F.GRAPH: None, F.GRAPH_PADDING: True}
        if self.line.has(F.REQUESTS) and not ROLES[wanted.phase].prefills:
            edits |= self._room_for_batch(wanted)
        return edits

    def _room_for_batch(self, wanted: Settings) -> Edits:
        needed = batch_tokens(wanted)
        return self._budget(wanted, needed) if needed > self.line.number(F.TOKENS, DEFAULT_TOKENS) else {}

    def _budget(self, wanted: Settings, tokens: int) -> Edits:
        """Sets a step's token budget. Without chunks, the engine rejects a prompt that is longer than that."""
        return {F.TOKENS: tokens, **({F.CHUNKED: True} if ROLES[wanted.phase].prefills else {})}

    def _layout(self, wanted: Settings) -> Edits:
        stage = wanted.gpus // wanted.pp
        edits = self._size(F.TP, stage // wanted.cp) | self._size(F.EP, wanted.ep) | self._size(F.PP, wanted.pp)
        edits |= self._size(F.CP, wanted.cp) | {F.ATTENTION_DP: ranks(wanted) > 1}
        if self.line.has(F.EXPERT_TP):
            edits[F.EXPERT_TP] = stage // wanted.ep
        if wanted.cp > 1 and not self.line.has(F.CP_KIND):
            edits[F.CP_KIND] = "HELIX"
        return edits
