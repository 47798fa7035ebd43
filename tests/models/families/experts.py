"""Variants of the families with a mixture of experts."""

QWEN3_MOE = {
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
    "head_dim": 32,
}
GRANITE_MOE = {
    "num_local_experts": 5,
    "num_experts_per_tok": 3,
    "intermediate_size": 32,
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
GPT_OSS = {
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "intermediate_size": 32,
    "head_dim": 16,
    "sliding_window": 11,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 100.0,
        "factor": 4.0,
        "original_max_position_embeddings": 32,
        "truncate": False,
    },
}
VARIANTS = {
    "qwen3_moe": ("qwen3_moe", QWEN3_MOE),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "granitemoe": ("granitemoe", GRANITE_MOE),
    "gpt_oss": ("gpt_oss", GPT_OSS),
}
