"""The names that configs give to one size. The first is the commonest."""

LAYERS = ("num_hidden_layers", "n_layers", "num_layers", "n_layer")
HIDDEN = ("hidden_size", "d_model", "n_embd")
CONTEXT = ("max_position_embeddings", "max_seq_len", "max_position_embedding", "model_max_length")

HEADS = ("num_attention_heads", "n_heads", "n_head")
KV_HEADS = ("num_key_value_heads", "kv_n_heads", "n_kv_heads", "num_kv_heads", "num_attention_groups")
HEAD_DIM = ("head_dim", "attention_head_dim", "kv_channels")
WINDOW = ("sliding_window", "sliding_window_size")

EXPERTS = ("n_routed_experts", "num_routed_experts", "num_experts", "num_local_experts", "moe_num_experts", "n_experts")
TOP_K = (
    *("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "num_selected_experts"),
    *("moe_k", "moe_topk", "moe_top_k", "top_k_experts", "moe_router_topk", "n_activated_experts"),
)
EXPERT_WIDTH = ("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size", "moe_ffn_hidden_size")
WIDTH = ("intermediate_size", "ffn_hidden_size")  # the dense layers', or the experts' where they have no key
DENSE_WIDTH = ("intermediate_size_mlp", "dense_intermediate_size", "prefix_dense_intermediate_size")
SHARED_EXPERTS = ("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts")
SHARED_WIDTH = (
    *("shared_expert_intermediate_size", "shared_intermediate_size"),
    *("moe_shared_expert_intermediate_size", "share_expert_dim"),
)
GROUPS = ("n_group", "num_expert_group")
FIRST_MOE_LAYER = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", "moe_layer_num_skipped")
MOE_INTERVAL = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "moe_every_n_layer")
MTP_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
