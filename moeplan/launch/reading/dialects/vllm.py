"""vLLM. Its limits are per attention rank, and its token budget counts the decoding requests too."""

from collections.abc import Iterator
from typing import Any

from costmodel.errors import InputError
from costmodel.roles import ROLES, Phase
from costmodel.specs import GIB, LibraryName
from moeplan.launch.engines import deepep
from moeplan.launch.engines.flags import VllmFlag as F
from moeplan.launch.engines.vllm import BACKENDS
from moeplan.launch.reading import unknown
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
from moeplan.launch.reading.line import leaves
from moeplan.launch.reading.running import Settings
from moeplan.launch.service import round_up

LOW_LATENCY_TOKENS = 256
LIBRARIES: dict[str, LibraryName] = {
    "$|naive|allgather": "none",
    "deepep_v2": "deepep-v2",
    "deepep": "deepep",
    "mori": "mori",
    "flashinfer": "nvlink",
}
KV_ROLES: dict[str, Phase] = {"kv_producer": "prefill", "kv_consumer": "decode"}
EXTRAS = "kv_connector_extra_config"
HOST_CONNECTORS = "Offload", "LMCache", "Kvbm", "DynamoConnector", "FlexKV"


class Vllm(Dialect):
    table = F
    accepted = (
        r"(gpu|device)-memory-utilization|api-server-count|enable-scale-out|dbo-.*-token-threshold|connector"
        r"|data-parallel-(.*-lb|backend)|distributed-executor-backend|eplb-config\..*|enable-prompt-tokens-details"
        r"|enable-request-id-headers|disable-fastapi-docs|safetensors-.*|enable-force-include-usage"
    )

    def _transfer(self) -> dict[str, Any]:
        """The keys of --kv-transfer-config, however it was written: as JSON, with dots, or in YAML."""
        whole = self.line.raw(F.TRANSFER)
        if isinstance(whole, str):
            if not unknown.is_known(whole):
                raise unknown.needed(self.line.name(F.TRANSFER), whole, self.line.where)
            raise InputError(f"{self.line.where}: {F.TRANSFER} is not valid JSON. Put it in single quotes.")
        prefix = "kv-transfer-config."
        parts = {
            given.key.removeprefix(prefix): given.value for given in self.line.given if given.key.startswith(prefix)
        }
        found = dict(leaves(whole if isinstance(whole, dict) else {})) | parts
        return {key.replace("-", "_"): value for key, value in found.items()}

    def _connectors(self) -> list[dict[str, Any]]:
        inner = self._transfer().get("kv_connector_extra_config.connectors")
        several = [dict(leaves(item)) for item in inner if isinstance(item, dict)] if isinstance(inner, list) else []
        if several:
            return several
        return [self._transfer()] if self._transfer() else []

    def role(self) -> Phase | None:
        line = self.line
        kv_role = str(self._transfer().get("kv_role"))
        if line.switch(F.IS_PREFILL) or line.switch(F.IS_DECODE):
            return "prefill" if line.switch(F.IS_PREFILL) else "decode"
        if line.text(F.ROLE) in ROLES:
            return ROLES[line.text(F.ROLE)].phase
        if not unknown.is_known(kv_role):
            raise unknown.needed("kv_role", kv_role, line.where)
        return KV_ROLES.get(kv_role)

    def transfers(self) -> bool:
        return any(not _keeps_on_host(connector) for connector in self._connectors())

    def is_follower(self) -> bool:
        return self.line.raw(F.HEADLESS) is True or any(map(self.line.hint, (F.NODE_RANK, F.START_RANK, F.DP_RANK)))

    def _read(self, phase: Phase) -> dict[str, Any]:
        line = self.line
        tp, dp, pp, prefill_cp = (line.number(flag, 1) for flag in (F.TP, F.DP, F.PP, F.PREFILL_CP))
        rank_gpus = tp * prefill_cp
        gpus = tp * prefill_cp * dp * pp
        if prefill_cp > 1 and not ROLES[phase].sends_cache:
            line.note("moeplan models context parallelism of prompts only in a prefill pool, and took it for TP.")
            tp = rank_gpus
            prefill_cp = 1
        if isinstance(line.value(F.DRAFTING), str) or isinstance(line.value(F.BALANCING), str):
            flag = F.DRAFTING if isinstance(line.value(F.DRAFTING), str) else F.BALANCING
            raise InputError(f"{line.where}: {line.name(flag)} is not valid JSON. Put it in single quotes.")
        drafts = line.number(F.DRAFTS, int(line.has(F.DRAFTER) or line.has(F.DRAFT_MODEL)), least=0)
        if drafts and not line.has(F.DRAFTS):
            line.note("assumed one draft token, since vLLM takes their number from the checkpoint.")
        if drafts and not any(name in (line.text(F.DRAFTER) or "mtp") for name in ("mtp", "eagle", "dspark")):
            line.note("moeplan models a chain of drafts from MTP or EAGLE, and took this method for one.")
        usual_requests, usual_tokens = self._defaults()
        budget = line.number(F.TOKENS, usual_tokens)
        requests = line.number(F.REQUESTS, min(usual_requests, budget))
        tokens = prompt_tokens(phase, budget, requests // pp * (1 + drafts))
        is_limited = line.has(F.TOKENS) or line.switch(F.CHUNKED, default=True)
        return {
            "gpus": gpus,
            "ep": gpus // pp if line.switch(F.EP) else 1,
            "attention_tp": tp,
            "pp": pp,
            "cp": max(prefill_cp, line.number(F.DECODE_CP, 1)),
            "redundant_experts": line.number(F.REDUNDANT, 0, least=0),
            "microbatches": 2 if line.switch(F.OVERLAP) else 1,
            "comm_sms": line.number(F.COMM_SMS, 0, least=0) or None,
            "draft_tokens": drafts,
            "batch_per_gpu": requests / rank_gpus / pp,
            "tokens_per_gpu": tokens / rank_gpus if is_limited else None,
            "a2a_library": self._library(F.ALL_TO_ALL, LIBRARIES),
            "kv_dtype": self._kv_dtype(F.KV_DTYPE),
            "expert_dtype": self._expert_dtype(F.QUANTIZATION),
            "balancer": line.switch(F.BALANCER),
            "cuda_graphs": not self._without_graphs(),
            "prefix_cache": line.switch(F.PREFIX_CACHE, default=True),
            "host_cache_gib": self._host_cache_gib(dp * self._node_gpus(gpus) / gpus),
            "max_context": None if line.text(F.CONTEXT) in ("auto", "-1") else line.number(F.CONTEXT, 0) or None,
        }

    def _without_graphs(self) -> list[F]:
        """The flags of the line that turn CUDA graphs off."""
        line = self.line
        mode = str(self.line.raw(F.GRAPH_MODE)).lower()
        is_off = {
            F.NO_GRAPHS: line.switch(F.NO_GRAPHS),
            F.GRAPH_MODE: line.has(F.GRAPH_MODE) and mode in ("none", "0"),
            F.UNOPTIMIZED: line.has(F.UNOPTIMIZED) and mode in ("none", "0"),  # a mode that is given counts instead
        }
        return [flag for flag in is_off if is_off[flag]]

    def _is_low_latency(self) -> bool:
        return self.line.text(F.ALL_TO_ALL) == "deepep_low_latency" and self.line.switch(F.EP)

    def _defaults(self) -> tuple[int, int]:
        """The default limits on requests and tokens, as `get_batch_defaults` has them."""
        is_large = self.gpu.memory_gib >= 70 and "a100" not in self.gpu.name
        requests = 1024 if is_large else 256
        if self._is_low_latency():
            return requests, LOW_LATENCY_TOKENS
        if self.gpu.memory_gib >= 160:
            return requests, 16384
        return requests, 8192 if is_large else 2048

    def _host_cache_gib(self, node_ranks: float) -> float | None:
        on_host = [connector for connector in self._connectors() if _keeps_on_host(connector)]
        size = on_host[0].get("kv_connector_extra_config.cpu_bytes_to_use") if on_host else 0
        try:
            return float(self.line.text(F.HOST_CACHE_GIB) or float(str(size)) / GIB) * node_ranks
        except ValueError:
            return None

    def steps(self, wanted: Settings, version: str | None, experts: int | None) -> Iterator[Step]:
        line = self.line
        role = ROLES[wanted.phase]
        roles: Edits = dict.fromkeys((F.IS_PREFILL, F.IS_DECODE))
        roles[F.ROLE] = wanted.phase if self._under_dynamo and role.disaggregated else None
        yield "phase", roles | self._connecting(wanted)
        yield LAYOUT, self._layout(wanted)
        if library := wanted.a2a_library:
            with_mode = f"{library}_{'high_throughput' if role.prefills else 'low_latency'}"
            yield "a2a_library", {F.ALL_TO_ALL: BACKENDS.get(library, with_mode)}
        yield "redundant_experts", self._size(F.REDUNDANT, wanted.redundant_experts, 0)
        yield "balancer", {F.BALANCER: wanted.balancer or None}
        yield "microbatches", {F.OVERLAP: wanted.microbatches > 1 or None}
        yield "comm_sms", {F.COMM_SMS: wanted.comm_sms}
        method: Edits = {} if line.has(F.DRAFTER) or line.has(F.DRAFT_MODEL) else {F.DRAFTER: "mtp"}
        without: Edits = dict.fromkeys((F.DRAFTING, F.DRAFTER, F.DRAFT_MODEL, F.DRAFTS))
        yield "draft_tokens", method | {F.DRAFTS: wanted.draft_tokens} if wanted.draft_tokens else without
        if batch := per_rank(wanted, wanted.batch_per_gpu):
            needed = max(batch_tokens(wanted), batch * wanted.pp)
            edits = self._budget(needed) if needed > line.number(F.TOKENS, self._defaults()[1]) else {}
            yield "batch_per_gpu", {F.REQUESTS: batch * wanted.pp} | edits
        if wanted.tokens_per_gpu:
            yield "tokens_per_gpu", self._budget(step_tokens(wanted))
        yield "cuda_graphs", dict.fromkeys(self._without_graphs()) if wanted.cuda_graphs else {F.NO_GRAPHS: True}
        kv_dtypes = {None: None, "bf16": "bfloat16", "fp8": "fp8", "fp4": "nvfp4"}
        yield "kv_dtype", {F.KV_DTYPE: kv_dtypes[wanted.kv_dtype]}
        yield from self._quantization(F.QUANTIZATION, wanted)
        yield "prefix_cache", {F.PREFIX_CACHE: None if wanted.prefix_cache else False}
        if wanted.host_cache_gib is not None:
            yield "host_cache_gib", self._connecting(wanted)
        yield "max_context", {F.CONTEXT: wanted.max_context}

    def buffers(self, wanted: Settings, changed: set[str]) -> Edits:
        """The graphs count tokens. In low-latency mode, the budget sizes DeepEP's buffer and its queue."""
        line = self.line
        edits = Edits()
        is_low_latency = self._is_low_latency()
        budget = given = line.number(F.TOKENS, self._defaults()[1])
        if line.has(F.REQUESTS) and not ROLES[wanted.phase].prefills:
            is_new = is_low_latency and line.has(F.TOKENS) and bool(changed & {"phase", "a2a_library"})
            budget = max(batch_tokens(wanted), line.number(F.REQUESTS, 1), 0 if is_new else given)
            budget = round_up(budget, 4) if is_low_latency and budget * wanted.ep % 4 else budget
            if budget != given:
                edits |= self._budget(budget)
        depth = deepep.queue_depth(budget)
        if is_low_latency and depth > (line.hint(F.QUEUE_DEPTH) or deepep.DEFAULT_QUEUE_DEPTH):
            edits[F.QUEUE_DEPTH] = depth
        edits |= self._graphs(min(batch_tokens(wanted), budget))
        if max(line.sizes(F.GRAPH_SIZES), default=0) > budget:  # vLLM cuts the list, and refuses a limit beyond its end
            edits[F.GRAPH] = None
        return edits

    def _budget(self, tokens: int) -> Edits:
        """Sets a step's token budget. Without chunks, the engine refuses one below the longest context."""
        return {F.TOKENS: tokens, **({} if self.line.switch(F.CHUNKED, default=True) else {F.CHUNKED: None})}

    def _layout(self, wanted: Settings) -> Edits:
        line = self.line
        dp = ranks(wanted)
        nodes = self._nodes(wanted.gpus)
        prefill_cp = wanted.cp if ROLES[wanted.phase].sends_cache else 1
        edits = self._size(F.TP, wanted.attention_tp) | self._size(F.DP, dp) | self._size(F.PP, wanted.pp)
        edits |= self._size(F.PREFILL_CP, prefill_cp) | self._size(F.DECODE_CP, wanted.cp // prefill_cp)
        edits[F.EP] = wanted.ep > 1 or None
        if line.has(F.LOCAL_DP) or (nodes > 1 and dp > 1 and not self._under_dynamo and not line.has(F.NODES)):
            edits[F.LOCAL_DP] = dp // nodes or None
        if line.has(F.NODES):
            edits[F.NODES] = nodes
        return edits

    def _connecting(self, wanted: Settings) -> Edits:
        """Sets the transfer and the host cache together, since --kv-offloading-size would replace the former."""
        role = ROLES[wanted.phase]
        rank_gib = (wanted.host_cache_gib or 0) * wanted.gpus / self._node_gpus(wanted.gpus) / ranks(wanted)
        if not role.disaggregated:
            return {F.TRANSFER: None, F.HOST_CACHE_GIB: f"{rank_gib:.6g}" if rank_gib else None}
        names = [connector.get("kv_connector") for connector in self._connectors() if not _keeps_on_host(connector)]
        kv_role = "kv_producer" if role.sends_cache else "kv_consumer"
        raw = self.line.raw(F.TRANSFER)
        whole = raw if isinstance(raw, dict) else {}
        inner = _extras(whole).get("connectors")
        before = [item for item in inner if isinstance(item, dict)] if isinstance(inner, list) else [whole]
        config = next((connector for connector in before if not _keeps_on_host(connector)), {})  # its other keys stay
        config = config | {"kv_connector": next(iter(names), "NixlConnector"), "kv_role": kv_role}
        if rank_gib:
            on_host = next((item for item in before if item.get("kv_connector") == "OffloadingConnector"), {})
            size = _extras(on_host) | {"cpu_bytes_to_use": int(rank_gib * GIB)}
            on_host = on_host | {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", EXTRAS: size}
            outer = whole if inner else {}
            both = _extras(outer) | {"connectors": [config, on_host]}
            config = outer | {"kv_connector": "MultiConnector", "kv_role": kv_role, EXTRAS: both}
        return {F.TRANSFER: config, F.HOST_CACHE_GIB: None}


def _extras(connector: dict[str, Any]) -> dict[str, Any]:
    extras = connector.get(EXTRAS)
    return extras if isinstance(extras, dict) else {}


def _keeps_on_host(connector: dict[str, Any]) -> bool:
    has_role = connector.get("kv_role") in ("kv_producer", "kv_consumer")
    return not has_role and any(name in str(connector.get("kv_connector")) for name in HOST_CONNECTORS)
