"""Settings of DeepEP's V1 kernels."""

from collections.abc import Iterator
from typing import NamedTuple

from moeplan.launch.service import Service

DEFAULT_QUEUE_DEPTH = 1024
RDMA_RECEIVE = 128


class Chunks(NamedTuple):
    """Chunk sizes in tokens. The pairs are for dispatch and combine."""

    nvlink_send: tuple[int, int]
    nvlink_receive: int
    rdma_send: tuple[int, int]


# DeepEP's default sizes in normal mode, by the widest EP that each serves.
DEFAULT_CHUNKS = {
    2: Chunks((24, 10), 256, (6, 6)),
    4: Chunks((6, 9), 256, (6, 6)),
    8: Chunks((6, 4), 256, (6, 6)),
    16: Chunks((36, 4), 288, (20, 12)),
    64: Chunks((32, 1), 288, (8, 8)),
    96: Chunks((20, 1), 480, (12, 8)),
    128: Chunks((20, 1), 560, (12, 8)),
    144: Chunks((32, 2), 720, (12, 8)),
    160: Chunks((28, 2), 720, (12, 8)),
}


def normal_config(ep: int, sms: int) -> dict[str, dict[str, int]]:
    """The config of normal mode, with every key: the defaults of omitted ones break DeepEP's assertions at some EPs."""
    chunks = next(chunks for widest, chunks in DEFAULT_CHUNKS.items() if ep <= widest)
    return {
        kernel: {
            "num_sms": sms,
            "num_max_nvl_chunked_send_tokens": chunks.nvlink_send[i],
            "num_max_nvl_chunked_recv_tokens": chunks.nvlink_receive,
            "num_max_rdma_chunked_send_tokens": chunks.rdma_send[i],
            "num_max_rdma_chunked_recv_tokens": RDMA_RECEIVE,
        }
        for i, kernel in enumerate(("normal_dispatch", "normal_combine"))
    }


def queue_depth(tokens: int) -> int:
    """NVSHMEM_QP_DEPTH for a low-latency buffer of this many tokens."""
    return max(DEFAULT_QUEUE_DEPTH, 2 * (tokens + 1))


def rack_notes(service: Service) -> Iterator[str]:
    if service.library == "deepep" and service.spans_rack:
        yield "Stock DeepEP assumes 8 GPUs per NVLink node. Install a build made for NVLink domains of many nodes."
