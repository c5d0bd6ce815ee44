"""In place of DeepEP's V1 buffer. Its assertions are in C++ and CUDA, so they are restated here.

The engines call it as they would the library. It returns empty tensors of the right shapes.
"""

import math
import os
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any

import torch

from engine_check.inside.stages import require
from engine_check.inside.stand_ins import StandIn, named

__spec__ = ModuleSpec("deep_ep", None)
EventOverlap = named("EventOverlap")
EventHandle = named("EventHandle")
topk_idx_t = torch.int64

NVLINK_PEERS = 8
INT_MAX = 2**31 - 1
NORMAL_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)
LOW_LATENCY_HIDDEN = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)
MAX_SCALES = MAX_TOP_K = 128  # the room that normal mode leaves for each token's scales and choices


@dataclass
class Config:
    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        nvlink = self.num_max_nvl_chunked_send_tokens < self.num_max_nvl_chunked_recv_tokens
        rdma = self.num_max_rdma_chunked_send_tokens <= self._rdma_queue // 2
        require(nvlink and rdma, f"DeepEP's chunks must fit their queues: {self}")

    @property
    def _rdma_queue(self) -> int:
        chunk = self.num_max_rdma_chunked_send_tokens
        return math.ceil(self.num_max_rdma_chunked_recv_tokens / chunk) * chunk

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, ranks: int) -> int:
        queues = self.num_sms // 2 * min(ranks, NVLINK_PEERS)
        return queues * self.num_max_nvl_chunked_recv_tokens * _token_bytes(hidden_bytes)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, ranks: int) -> int:
        if ranks <= NVLINK_PEERS:
            return 0
        queues = self.num_sms // 2 * (ranks // NVLINK_PEERS) * 2
        return queues * self._rdma_queue * _token_bytes(hidden_bytes)


def _token_bytes(hidden_bytes: int) -> int:
    return hidden_bytes + 8 + 12 * MAX_TOP_K + 4 * MAX_SCALES


class Buffer:
    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        **_: Any,
    ) -> None:
        ranks = self.group_size = group.size()
        self.rank = group.rank()
        self.low_latency_mode = low_latency_mode
        self.queue_pairs = num_qps_per_rank
        self.rdma_bytes = num_rdma_bytes
        self.queue_depth = int(os.environ.get("NVSHMEM_QP_DEPTH", 1024))
        require(ranks < NVLINK_PEERS or ranks % NVLINK_PEERS == 0, f"DeepEP takes no group of {ranks} ranks")
        require(
            not num_rdma_bytes or low_latency_mode or ranks > NVLINK_PEERS,
            f"DeepEP's normal mode refuses an RDMA buffer at {ranks} ranks",
        )
        require(num_nvl_bytes <= INT_MAX or not num_rdma_bytes, "DeepEP's NVLink buffer must stay under 2 GiB")
        limit_gib = 32 if low_latency_mode else 2
        require(num_rdma_bytes < limit_gib * 2**30, f"DeepEP's RDMA buffer must stay under {limit_gib} GiB")

    @staticmethod
    def set_num_sms(sms: int) -> None:
        Buffer.num_sms = sms

    @staticmethod
    def get_dispatch_config(ranks: int) -> Config:
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def capture() -> StandIn:
        return StandIn()

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """Two buffers each to send and to receive, of a BF16 message with scales for every slot and token."""
        return 4 * num_experts * num_max_dispatch_tokens_per_rank * (2 * hidden + hidden // 128 * 4)

    def check_normal(self, sms: int, slots: int) -> None:
        ranks = self.group_size
        pairs = self.queue_pairs
        require(ranks in NORMAL_RANKS, f"DeepEP's normal mode has no kernel for {ranks} ranks")
        require(sms % 2 == 0, f"DeepEP needs an even number of SMs, not {sms}")
        if ranks <= NVLINK_PEERS:
            require(slots // ranks <= 128, f"within a node DeepEP takes 128 slots a GPU, not {slots // ranks}")
            return
        require(self.rdma_bytes > 0, f"DeepEP needs an RDMA buffer for {ranks} ranks")
        require(
            pairs == sms // 2 or pairs >= sms,
            f"DeepEP's {pairs} queue pairs must be half of its {sms} SMs, or at least as many",
        )

    def check_low_latency(self, tokens: int, hidden: int, top_k: int, slots: int) -> None:
        """`tokens` is the most that a rank may send."""
        sms = torch.cuda.get_device_properties(0).multi_processor_count
        require(hidden in LOW_LATENCY_HIDDEN, f"DeepEP has no low-latency kernel for a hidden size of {hidden}")
        require(top_k <= 11, f"DeepEP's low-latency mode takes a top-k of 11, not {top_k}")
        require(slots <= 14 * sms, f"DeepEP's low-latency mode takes {14 * sms} slots, not {slots}")
        require(tokens * self.group_size % 4 == 0, "DeepEP's tokens over all ranks must be a multiple of 4")
        require(self.queue_depth >= 2 * (tokens + 1), f"NVSHMEM_QP_DEPTH is too small for {tokens} tokens")

    def get_dispatch_layout(self, topk_idx: torch.Tensor, num_experts: int, **_: Any) -> tuple[Any, ...]:
        counts = topk_idx.new_empty
        return counts(self.group_size), None, counts(num_experts), counts(len(topk_idx), self.group_size), StandIn()

    def dispatch(self, x: Any, *, config: Config | None = None, expert_alignment: int = 1, **given: Any) -> Any:
        slots = len(given["num_tokens_per_expert"])
        self.check_normal(config.num_sms if config else self.num_sms, slots)
        rows = [expert_alignment] * (slots // self.group_size)
        return x, given["topk_idx"], given["topk_weights"], rows, StandIn(), StandIn()

    def low_latency_dispatch(
        self, x: torch.Tensor, topk_idx: torch.Tensor, tokens: int, slots: int, use_fp8: bool = True, **options: Any
    ) -> Any:
        hidden = x.shape[1]
        local = slots // self.group_size
        self.check_low_latency(tokens, hidden, topk_idx.shape[1], slots)
        require(len(x) <= tokens, f"a full batch has {len(x)} tokens a GPU, and DeepEP's buffer holds {tokens}")

        def received(width: int, dtype: torch.dtype) -> torch.Tensor:
            return x.new_empty((local, tokens * self.group_size, width), dtype=dtype)

        rows: Any = received(hidden, x.dtype)
        if options.get("use_nvfp4"):
            rows = received(hidden // 2, torch.uint8), received(hidden // 16, torch.float8_e4m3fn)
        elif use_fp8:
            scales = (hidden // 512, torch.int32) if options.get("use_ue8m0") else (hidden // 128, torch.float32)
            rows = received(hidden, torch.float8_e4m3fn), received(*scales)
        return rows, x.new_empty(local, dtype=torch.int32), StandIn(), StandIn(), StandIn()

    def clean_low_latency_buffer(self, *_: int) -> None:
        pass
