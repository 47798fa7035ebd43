"""Variants of the families in which recurrent layers take the place of some attention layers."""

LFM2 = {"num_hidden_layers": 3, "block_multiple_of": 16}
LINEAR, FULL = "linear_attention", "full_attention"
QWEN3_5 = {
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "layer_types": [LINEAR, FULL],
    "mtp_num_hidden_layers": 1,
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
VARIANTS = {
    "lfm2": ("lfm2", LFM2 | {"full_attn_idxs": [1], "block_ffn_dim_multiplier": 1.3}),
    "lfm2 with layer types": (
        "lfm2",
        {
            "layer_types": ["conv", FULL],
            "conv_L_cache": 2,
            "block_auto_adjust_ff_dim": False,
            "norm_eps": 0.01,
            "tie_word_embeddings": False,
        },
    ),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | EXPERTS),
    "qwen3_5 with equal head counts": (
        "qwen3_5_text",
        QWEN3_5
        | {
            "layer_types": [FULL, LINEAR],
            "linear_num_value_heads": 2,
            "linear_value_head_dim": 20,
            "linear_conv_kernel_dim": 3,
            "rope_parameters": MROPE | {"partial_rotary_factor": 0.5},
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
}
