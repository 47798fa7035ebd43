"""Variants of Gemma 3 and 4. Settings that GGUF cannot hold are in tests/models/test_gemma.py."""

FULL, SLIDING = "full_attention", "sliding_attention"
GEMMA3 = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 11, "num_hidden_layers": 6}
GEMMA3_ROPES = {
    FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 11,
    "layer_types": [SLIDING, FULL],
}
SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 288,
    "final_logit_softcapping": 3.0,
}
K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
VARIANTS = {
    "gemma3": ("gemma3_text", GEMMA3 | {"rope_parameters": GEMMA3_ROPES, "final_logit_softcapping": 3.0}),
    "gemma4 with shared KV and per-layer embeddings": ("gemma4_text", GEMMA4 | SHARED_KV),
    "gemma4 with K = V": ("gemma4_unified_text", GEMMA4 | K_EQ_V | {"tie_word_embeddings": False}),
    "gemma4 with experts": ("gemma4_text", GEMMA4 | K_EQ_V | EXPERTS | {"hidden_size_per_layer_input": 0}),
}
