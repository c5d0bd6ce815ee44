"""SGLang. Its limits on requests and prompt tokens are for the whole instance."""

import math
import re
from collections.abc import Iterator
from typing import Any

from costmodel import catalog
from costmodel.errors import InputError
from costmodel.roles import ROLES, Phase
from costmodel.specs import GIB, LibraryName
from moeplan.launch.engines import deepep
from moeplan.launch.engines.flags import SglangFlag as F
from moeplan.launch.engines.sglang import DEFAULT_PREFILL_TOKENS, PROFILED_CHUNK
from moeplan.launch.reading.dialects.dialect import LAYOUT, Dialect, Edits, Step, per_rank, ranks
from moeplan.launch.reading.line import key_of
from moeplan.launch.reading.running import Settings
from moeplan.launch.service import round_up

DEFAULT_CHUNKS = {35: 2048, 60: 4096, 160: 8192, 10**6: 16384}  # by the GiB of a GPU that each is below
DEFAULT_DRAFTS = 3
REQUESTS_WITH_DRAFTS = 48
DEFAULT_DISPATCH_TOKENS = {F.DEEPEP_TOKENS: 128, F.DEEPEP_V2_TOKENS: 128, F.MORI_TOKENS: 4096, F.NVLINK_TOKENS: 1024}
LIBRARIES: dict[str, LibraryName] = {
    "(none)?$": "none",
    "deepep_v2": "deepep-v2",
    "deepep": "deepep",
    "mori": "mori",
    "flashinfer(_nvlink|$)": "nvlink",
}


class Sglang(Dialect):
    table = F
    accepted = (
        r"mem-fraction-static|page-size|moe-dense-tp-size|cp-strategy|(speculative-)?moe-runner-backend|deepep-v2-mode"
        r"|speculative-moe-a2a-backend|(de)?tokenizer-worker-num|eplb-rebalance-num-iterations|enable-cache-report"
        r"|expert-distribution-recorder-mode|swa-full-tokens-ratio|mamba-.*-strategy|base-gpu-id"
        r"|hicache-write-policy|disaggregation-(transfer-backend|ib-device)|load-balance-method|skip-tokenizer-init"
    )

    def role(self) -> Phase:
        text = self.line.text(F.ROLE)
        if text not in ("prefill", "decode", "null", "agg", ""):
            raise InputError(f"{self.line.where}: {F.ROLE} is neither prefill nor decode. Correct it.")
        return ROLES[text].phase if text in ROLES else "aggregated"

    def is_follower(self) -> bool:
        return bool(self.line.hint(F.NODE_RANK))

    def replicas(self) -> int:
        return 1 if self.line.switch(F.DP_ATTENTION) else self.line.number(F.DP, 1)

    def _read(self, phase: Phase) -> dict[str, Any]:
        line = self.line
        tp = self.line.number(F.TP, 1)
        pp = self.line.number(F.PP, 1)
        dp_flag = F.DP if line.switch(F.DP_ATTENTION) and not line.has(F.ATTENTION_DP) else F.ATTENTION_DP
        dp = line.number(dp_flag, 1)
        if dp == 1 and line.switch(F.DP_ATTENTION):
            line.note(f"{F.DP_ATTENTION} does nothing without {F.DP} above 1, so attention is split by TP.")
        rank_gpus = self._divided(tp, dp, dp_flag)
        prefill_cp = line.number(F.CP, rank_gpus if line.switch(F.PREFILL_CP) else 1)
        if prefill_cp > 1 and not ROLES[phase].sends_cache:
            line.note("moeplan models context parallelism of prompts only in a prefill pool, and took it for TP.")
            prefill_cp = 1
        library = "deepep" if line.switch(F.OLD_DEEPEP) else self._library(F.ALL_TO_ALL, LIBRARIES)
        ep = tp if library != "none" or line.switch(F.OLD_EP) else line.number(F.EP, 1)
        self._divided(tp, ep, F.EP)
        drafts = self._drafts()
        requests = line.number(F.REQUESTS, REQUESTS_WITH_DRAFTS if drafts else 0)
        if drafts and not line.has(F.REQUESTS) and ROLES[phase].decodes:
            line.note(f"with drafts and without {F.REQUESTS}, SGLang runs at most {REQUESTS_WITH_DRAFTS} requests.")
        usual_chunk = next(chunk for gib, chunk in DEFAULT_CHUNKS.items() if self.gpu.memory_gib < gib)
        chunk = line.number(F.CHUNK, usual_chunk, least=-1) // dp
        algorithm = line.text(F.BALANCER_ALGORITHM)
        host_gb = line.number(F.HOST_CACHE_GB, 0, least=0) * self._node_gpus(tp * pp)
        return {
            "gpus": tp * pp,
            "ep": ep,
            "attention_tp": self._divided(rank_gpus, prefill_cp, F.CP),
            "pp": pp,
            "cp": max(prefill_cp, line.number(F.DECODE_CP, 1)),
            "redundant_experts": line.number(F.REDUNDANT, 0, least=0),
            "node_limited": None if algorithm in ("", "auto") else "hierarchical" in algorithm,
            "microbatches": 2 if line.switch(F.OVERLAP) else 1,
            "comm_sms": line.number(F.DEEPEP_V2_SMS if library == "deepep-v2" else F.DEEPEP_SMS, 0, least=0) or None,
            "draft_tokens": drafts,
            "batch_per_gpu": max(1, requests // dp) / rank_gpus / pp if requests else None,
            "tokens_per_gpu": chunk / self._first_chunk(pp) / rank_gpus if chunk > 0 else None,
            "a2a_library": library,
            "kv_dtype": self._kv_dtype(F.KV_DTYPE),
            "expert_dtype": self._expert_dtype(F.QUANTIZATION),
            "balancer": line.switch(F.BALANCER),
            "cuda_graphs": not self._without_graphs(),
            "prefix_cache": not line.switch(F.NO_PREFIX_CACHE),
            "host_cache_gib": (host_gb * 1e9 / GIB or None) if line.switch(F.HOST_CACHE) else 0.0,
            "max_context": line.number(F.CONTEXT, 0) or None,
        }

    def _without_graphs(self) -> list[F]:
        """The flags of the line that turn CUDA graphs off."""
        backend = [F.GRAPH_BACKEND] if self.line.text(F.GRAPH_BACKEND) == "disabled" else []
        return [*filter(self.line.switch, (F.NO_GRAPHS, F.OLD_NO_GRAPHS)), *backend]

    def _first_chunk(self, pp: int) -> float:
        return catalog.engine("sglang").first_chunk if pp > 1 and self.line.switch(F.DYNAMIC_CHUNKS) else 1

    def _drafts(self) -> int:
        line = self.line
        if line.text(F.DRAFTER) in ("", "none"):
            return 0
        if line.text(F.DRAFTER) not in ("eagle", "eagle3", "nextn", "dspark") or line.number(F.DRAFT_BRANCHES, 1) > 1:
            line.note("moeplan models a chain of drafts from MTP or EAGLE, and took this method for one.")
        if not any(map(line.has, (F.DRAFT_BLOCK, F.DRAFT_STEPS, F.VERIFIED_TOKENS))):
            line.note(f"assumed {DEFAULT_DRAFTS} draft tokens, which SGLang chooses for most models.")
        verified = line.number(F.VERIFIED_TOKENS, DEFAULT_DRAFTS + 1)
        return line.number(F.DRAFT_BLOCK, line.number(F.DRAFT_STEPS, verified - 1))

    def steps(self, wanted: Settings, version: str | None, experts: int | None) -> Iterator[Step]:
        line = self.line
        role = ROLES[wanted.phase]
        dp = ranks(wanted)
        yield "phase", {F.ROLE: wanted.phase if role.disaggregated else None}
        if wanted.a2a_library:
            yield "a2a_library", self._all_to_all(wanted.a2a_library, version)
        yield LAYOUT, self._layout(wanted, version)
        yield "redundant_experts", self._size(F.REDUNDANT, wanted.redundant_experts, 0)
        yield "balancer", {F.BALANCER: wanted.balancer or None}
        algorithms = {None: None, True: "deepseek_hierarchical", False: "deepseek"}
        yield "node_limited", {F.BALANCER_ALGORITHM: algorithms[wanted.node_limited]}
        yield "microbatches", {F.OVERLAP: wanted.microbatches > 1 or None}
        if line.text(F.ALL_TO_ALL) == "deepep_v2":
            yield "comm_sms", {F.DEEPEP_V2_SMS: wanted.comm_sms}
        else:
            config = deepep.normal_config(wanted.ep, wanted.comm_sms) if wanted.comm_sms else None
            yield "comm_sms", {F.DEEPEP_CONFIG: config}
        yield "draft_tokens", self._drafting(wanted.draft_tokens)
        requests = per_rank(wanted, wanted.batch_per_gpu) * wanted.pp * dp
        yield "batch_per_gpu", {F.REQUESTS: requests or None} | self._states(requests)
        chunk = round(per_rank(wanted, wanted.tokens_per_gpu) * self._first_chunk(wanted.pp))
        is_held_back = chunk > line.number(F.PREFILL_TOKENS, DEFAULT_PREFILL_TOKENS)
        yield "tokens_per_gpu", {F.CHUNK: chunk * dp or -1, **({F.PREFILL_TOKENS: chunk} if is_held_back else {})}
        kv_dtypes = {None: None, "bf16": "bf16", "fp8": "fp8_e4m3", "fp4": "nvfp4"}
        if self._is_before(version, (0, 5, 20)):
            kv_dtypes["fp4"] = "fp4_e2m1"
        yield "kv_dtype", {F.KV_DTYPE: kv_dtypes[wanted.kv_dtype]}
        yield from self._quantization(F.QUANTIZATION, wanted)
        yield "prefix_cache", {F.NO_PREFIX_CACHE: not wanted.prefix_cache or None}
        yield "host_cache_gib", self._host_cache(wanted)
        yield "max_context", {F.CONTEXT: wanted.max_context}
        no_graphs = F.OLD_NO_GRAPHS if self._is_before(version, (0, 5, 20)) else F.NO_GRAPHS
        yield "cuda_graphs", dict.fromkeys(self._without_graphs()) if wanted.cuda_graphs else {no_graphs: True}

    def _host_cache(self, wanted: Settings) -> Edits:
        if wanted.host_cache_gib is None:  # it is on, with no size given
            return {F.HOST_CACHE: True, F.HOST_CACHE_GB: None}
        if not wanted.host_cache_gib:
            return dict.fromkeys((F.HOST_CACHE, F.HOST_CACHE_GB, F.HOST_CACHE_RATIO))
        size_gb = max(1, round(wanted.host_cache_gib * GIB / 1e9 / self._node_gpus(wanted.gpus)))
        return {F.HOST_CACHE: True, F.HOST_CACHE_GB: size_gb, F.HOST_CACHE_RATIO: None}

    def _is_before(self, version: str | None, release: tuple[int, ...]) -> bool:
        """Whether the engine is older than `release`.

        Without a version, the old program or a flag that 1.0 refuses is taken for an old release.
        """
        if version:
            return tuple(map(int, re.findall(r"\d+", version)[:3])) < release
        old = map(key_of, (F.OLD_NO_GRAPHS, F.GRAPH.spellings[1], F.GRAPH_SIZES.spellings[1]))
        return "launch_server" in self.line.module or not {given.key for given in self.line.given}.isdisjoint(old)

    def _all_to_all(self, library: LibraryName, version: str | None) -> Edits:
        if library == "none":
            return dict.fromkeys((F.ALL_TO_ALL, F.OLD_DEEPEP, F.DEEPEP_MODE))
        old, new = "flashinfer", "flashinfer_nvlink_one_sided"
        nvlink = old if self._is_before(version, (1,)) else new
        if library == "nvlink" and not version:
            self.line.note(f"The backend is {old} before SGLang 1.0, and {new} since; the files name no version.")
        edits: Edits = {F.ALL_TO_ALL: {"nvlink": nvlink}.get(library, library.replace("-", "_")), F.OLD_DEEPEP: None}
        return edits

    def _layout(self, wanted: Settings, version: str | None) -> Edits:
        line = self.line
        stage = wanted.gpus // wanted.pp
        dp = ranks(wanted)
        prefill_cp = wanted.cp if ROLES[wanted.phase].sends_cache else 1
        edits = self._size(F.TP, stage) | self._size(F.PP, wanted.pp) | self._size(F.DECODE_CP, wanted.cp // prefill_cp)
        if ROLES[wanted.phase].sends_cache:
            edits |= self._size(F.CP, prefill_cp) | {F.PREFILL_CP: prefill_cp > 1 or None}
        is_implied = line.text(F.ALL_TO_ALL) not in ("", "none") or line.switch(F.OLD_DEEPEP) or line.switch(F.OLD_EP)
        if wanted.ep < stage:
            edits |= {F.OLD_EP: None} | (self._all_to_all("none", version) if is_implied else {})
        if wanted.ep < stage or not is_implied or line.has(F.EP):
            edits |= self._size(F.EP, wanted.ep)
        if wanted.gpus != line.number(F.TP, 1) * line.number(F.PP, 1) and not self._under_dynamo:
            edits |= self._size(F.NODES, self._nodes(wanted.gpus))
        if dp == 1:
            kept: Edits = {} if self.replicas() > 1 else {F.DP: None}
            return edits | kept | dict.fromkeys((F.DP_ATTENTION, F.ATTENTION_DP, F.DP_HEAD))
        is_old = line.has(F.DP_ATTENTION) or (not line.has(F.ATTENTION_DP) and self._is_before(version, (0, 5, 23)))
        if not (version or line.has(F.DP_ATTENTION) or line.has(F.ATTENTION_DP)):
            old = f"{F.DP} {dp} {F.DP_ATTENTION}"
            new = f"{F.ATTENTION_DP} {dp}"
            other = (
                f"From SGLang 1.0 on, write {new} for {old}"
                if is_old
                else f"Before SGLang 0.5.23, write {old} for {new}"
            )
            line.note(f"{other}; the files name no version.")
        if is_old:
            return edits | {F.DP: dp, F.DP_ATTENTION: True, F.ATTENTION_DP: None}
        return edits | {F.ATTENTION_DP: dp, F.DP: None}

    def _drafting(self, drafts: int) -> Edits:
        if not drafts:
            sizes = F.DRAFT_STEPS, F.DRAFT_BRANCHES, F.VERIFIED_TOKENS, F.DRAFT_BLOCK
            return dict.fromkeys((F.DRAFTER, F.DRAFT_MODEL, *sizes))
        if self.line.text(F.DRAFTER) == "dspark":
            return {F.DRAFT_BLOCK: drafts}
        drafter = self.line.raw(F.DRAFTER) if self._drafts() else "EAGLE"
        return {F.DRAFTER: drafter, F.DRAFT_STEPS: drafts, F.DRAFT_BRANCHES: 1, F.VERIFIED_TOKENS: drafts + 1}

    def _states(self, requests: int) -> Edits:
        """Grows the states of linear attention with the requests, since they limit those too."""
        states = self.line.hint(F.STATES)
        before = self.line.hint(F.REQUESTS)
        return {F.STATES: math.ceil(states * requests / before)} if states and before and requests > before else {}

    def buffers(self, wanted: Settings, changed: set[str]) -> Edits:
        """The graphs, and the all-to-all's buffer as `export` sizes it."""
        line = self.line
        batch = round_up(per_rank(wanted, wanted.batch_per_gpu), wanted.attention_tp * wanted.microbatches)
        rank_tokens = batch * (1 + wanted.draft_tokens)
        gpu_tokens = round_up(rank_tokens / wanted.attention_tp, 4)
        chunk = round(per_rank(wanted, wanted.tokens_per_gpu) * self._first_chunk(wanted.pp))
        if chunk and wanted.pp > 1 and line.switch(F.DYNAMIC_CHUNKS):
            chunk = max(DEFAULT_PREFILL_TOKENS, math.ceil(PROFILED_CHUNK * chunk))
        needs = {
            "deepep": (F.DEEPEP_TOKENS, gpu_tokens),
            "deepep_v2": (F.DEEPEP_V2_TOKENS, max(gpu_tokens, chunk)),
            "mori": (F.MORI_TOKENS, max(gpu_tokens, chunk)),
            "flashinfer": (F.NVLINK_TOKENS, max(rank_tokens, chunk)),
        }
        backend = "deepep" if line.switch(F.OLD_DEEPEP) else line.text(F.ALL_TO_ALL).partition("_nvlink")[0]
        edits = self._graphs(batch)
        if backend in needs:
            flag, tokens = needs[backend]
            if tokens > (line.hint(flag) or DEFAULT_DISPATCH_TOKENS[flag]):
                edits[flag] = tokens
        return edits
