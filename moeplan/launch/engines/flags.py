"""Each engine's flags that say how an instance runs: `export` writes them, and `audit` reads them.

A row has the spelling that is written, and then its aliases. A flag starts with a hyphen, and an environment variable
is in capitals; the rest are keys of the engine's YAML. A dot leads into a JSON or YAML object.
"""

from enum import StrEnum
from typing import Self


class Flag(StrEnum):
    spellings: tuple[str, ...]

    def __new__(cls, *spellings: str) -> Self:
        flag = str.__new__(cls, spellings[0])
        flag._value_ = spellings[0]
        flag.spellings = spellings
        return flag

    @property
    def key(self) -> str:
        """Its name within its object."""
        return self.value.rpartition(".")[2]


class SglangFlag(Flag):
    MODEL = "--model-path", "--model"
    SERVED_NAME = "--served-model-name"
    CONFIG = "--config"
    PORT = "--port"
    NODES = "--nnodes"
    NODE_RANK = "--node-rank"
    ROLE = "--disaggregation-mode"
    TP = "--tp-size", "--tp", "--tensor-parallel-size"
    EP = "--ep-size", "--ep", "--expert-parallel-size"
    DP = "--dp-size", "--dp", "--data-parallel-size"
    DP_ATTENTION = "--enable-dp-attention"
    ATTENTION_DP = "--attn-dp-size", "--attention-data-parallel-size"
    DP_HEAD = "--enable-dp-lm-head"
    PP = "--pp-size", "--pp", "--pipeline-parallel-size"
    DYNAMIC_CHUNKS = "--enable-dynamic-chunking"
    PREFILL_CP = "--enable-prefill-cp", "--enable-prefill-context-parallel", "--enable-nsa-prefill-context-parallel"
    CP = "--attn-cp-size", "--attention-context-parallel-size"
    DECODE_CP = "--dcp-size", "--decode-context-parallel-size"
    REQUESTS = "--max-running-requests"
    GRAPH = "--cuda-graph-max-bs-decode", "--cuda-graph-max-bs"
    GRAPH_SIZES = "--cuda-graph-bs-decode", "--cuda-graph-bs"
    GRAPH_BACKEND = "--cuda-graph-backend-decode"
    NO_GRAPHS = "--disable-decode-cuda-graph"
    OLD_NO_GRAPHS = "--disable-cuda-graph"
    STATES = "--max-mamba-cache-size"
    CHUNK = "--chunked-prefill-size"
    PREFILL_TOKENS = "--max-prefill-tokens"
    CONTEXT = "--context-length"
    KV_DTYPE = "--kv-cache-dtype"
    QUANTIZATION = "--quantization"
    ALL_TO_ALL = "--moe-a2a-backend"
    OLD_DEEPEP = "--enable-deepep-moe"
    OLD_EP = "--enable-ep-moe"
    DEEPEP_MODE = "--deepep-mode"
    DEEPEP_CONFIG = "--deepep-config"
    DEEPEP_SMS = "--deepep-config.normal_dispatch.num_sms"
    DEEPEP_V2_SMS = "SGLANG_DEEPEP_V2_NUM_SMS"
    DEEPEP_TOKENS = "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
    DEEPEP_V2_TOKENS = "SGLANG_DEEPEP_V2_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
    MORI_TOKENS = "SGLANG_MORI_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
    NVLINK_TOKENS = "SGLANG_FLASHINFER_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
    OVERLAP = "--enable-two-batch-overlap"
    REDUNDANT = "--ep-num-redundant-experts"
    BALANCER = "--enable-eplb"
    BALANCER_ALGORITHM = "--eplb-algorithm"
    PLACEMENT = "--init-expert-location"
    DRAFTER = "--speculative-algorithm", "--speculative-algo"
    DRAFT_MODEL = "--speculative-draft-model-path", "--speculative-draft-model", "--speculative-draft"
    DRAFT_STEPS = "--speculative-num-steps"
    DRAFT_BRANCHES = "--speculative-eagle-topk"
    VERIFIED_TOKENS = "--speculative-num-draft-tokens"
    DRAFT_BLOCK = "--speculative-dspark-block-size"
    NO_PREFIX_CACHE = "--disable-radix-cache"
    HOST_CACHE = "--enable-hierarchical-cache", "--enable-hicache"
    HOST_CACHE_GB = "--hicache-size"
    HOST_CACHE_RATIO = "--hicache-ratio"


class VllmFlag(Flag):
    MODEL = "--model"
    SERVED_NAME = "--served-model-name"
    CONFIG = "--config"
    PORT = "--port"
    NODES = "--nnodes", "-n"
    NODE_RANK = "--node-rank", "-r"
    HEADLESS = "--headless"
    START_RANK = "--data-parallel-start-rank", "-dpr"
    DP_RANK = "--data-parallel-rank", "-dpn"
    LOCAL_DP = "--data-parallel-size-local", "-dpl"
    ROLE = "--disaggregation-mode"  # Dynamo's, like the next two
    IS_PREFILL = "--is-prefill-worker"
    IS_DECODE = "--is-decode-worker"
    TRANSFER = "--kv-transfer-config"
    TP = "--tensor-parallel-size", "-tp", "--tensor-parallel"
    DP = "--data-parallel-size", "-dp"
    PP = "--pipeline-parallel-size", "-pp"
    PREFILL_CP = "--prefill-context-parallel-size", "-pcp"
    DECODE_CP = "--decode-context-parallel-size", "-dcp"
    EP = "--enable-expert-parallel", "-ep"
    REQUESTS = "--max-num-seqs"
    TOKENS = "--max-num-batched-tokens"
    CHUNKED = "--enable-chunked-prefill"
    COMPILATION = "--compilation-config", "-cc"
    GRAPH = (
        "--max-cudagraph-capture-size",
        "--compilation-config.max_cudagraph_capture_size",
        "-cc.max_cudagraph_capture_size",
    )
    GRAPH_SIZES = (
        "--cudagraph-capture-sizes",
        "--compilation-config.cudagraph_capture_sizes",
        "-cc.cudagraph_capture_sizes",
    )
    GRAPH_MODE = "--compilation-config.cudagraph_mode", "-cc.cudagraph_mode"
    NO_GRAPHS = "--enforce-eager"
    UNOPTIMIZED = "-O0"
    CONTEXT = "--max-model-len"
    KV_DTYPE = "--kv-cache-dtype"
    QUANTIZATION = "--quantization", "-q"
    ALL_TO_ALL = "--all2all-backend", "VLLM_ALL2ALL_BACKEND"
    OVERLAP = "--enable-dbo"
    COMM_SMS = "VLLM_DBO_COMM_SMS"
    QUEUE_DEPTH = "NVSHMEM_QP_DEPTH"
    BALANCER = "--enable-eplb"
    BALANCING = "--eplb-config"
    REDUNDANT = "--eplb-config.num_redundant_experts", "--num-redundant-experts"
    DRAFTING = "--speculative-config", "-sc"
    DRAFTER = "--speculative-config.method", "--spec-method"
    DRAFT_MODEL = "--speculative-config.model", "--spec-model", "--speculative-model"
    DRAFTS = "--speculative-config.num_speculative_tokens", "--spec-tokens", "--num-speculative-tokens"
    PREFIX_CACHE = "--enable-prefix-caching"
    HOST_CACHE_GIB = "--kv-offloading-size"


class TrtllmFlag(Flag):
    MODEL = "--model-path", "--model"  # Dynamo's
    SERVED_NAME = "--served_model_name"
    CONFIG = "--config", "--extra_llm_api_options", "--extra-engine-args"
    OVERRIDES = "--override-engine-args"  # Dynamo's
    PORT = "--port"
    ROLE = "--server_role", "--disaggregation-mode"
    TRANSFER = "cache_transceiver_config.backend"
    NO_OVERLAP = "disable_overlap_scheduler"
    TP = "tensor_parallel_size", "--tp_size"
    EP = "moe_expert_parallel_size", "--ep_size", "--expert-parallel-size"
    EXPERT_TP = "moe_tensor_parallel_size"
    ATTENTION_DP = "enable_attention_dp"
    PP = "pipeline_parallel_size", "--pp_size"
    CP = "context_parallel_size", "--cp_size"
    CP_KIND = "cp_config.cp_type"
    REQUESTS = "max_batch_size"
    TOKENS = "max_num_tokens"
    CHUNKED = "enable_chunked_prefill"
    GRAPHS = "cuda_graph_config"
    GRAPH = "cuda_graph_config.max_batch_size"
    GRAPH_SIZES = "cuda_graph_config.batch_sizes"
    GRAPH_PADDING = "cuda_graph_config.enable_padding"
    CONTEXT = "max_seq_len"
    KV_DTYPE = "kv_cache_config.dtype", "kv_cache_dtype"
    PREFIX_CACHE = "kv_cache_config.enable_block_reuse"
    HOST_CACHE_BYTES = "kv_cache_config.host_cache_size"
    ALL_TO_ALL = "TRTLLM_FORCE_COMM_METHOD"
    FP8_COMBINE = "moe_config.use_low_precision_moe_combine"
    BALANCING = "moe_config.load_balancer"
    SLOTS = "moe_config.load_balancer.num_slots"
    BALANCER = "moe_config.load_balancer.layer_updates_per_iter"
    DRAFTING = "speculative_config"
    DRAFTER = "speculative_config.decoding_type"
    DRAFT_MODEL = "speculative_config.speculative_model", "speculative_config.speculative_model_dir"
    DRAFTS = "speculative_config.max_draft_len", "speculative_config.num_nextn_predict_layers"
