"""Variants of the families that differ from Llama in details."""

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [1.0, 2.0, 4.0, 8.0],
}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
}
VARIANTS = {
    "llama": ("llama", {}),
    "tied, one KV head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "biases, no groups": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 11, "head_dim": 8}),
    "qwen2": ("qwen2", {}),
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "yarn with a factor": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 0.9, "truncate": False}}),
    "yarn with attn_factor": ("qwen3", {"rope_parameters": YARN | {"attn_factor": 0.8782488562869419}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "phi3": ("phi3", {"sliding_window": 13, "pad_token_id": 0, "original_max_position_embeddings": 128}),
    "phi3 with longrope": (
        "phi3",
        {
            "rope_parameters": LONGROPE,
            "original_max_position_embeddings": 96,
            "max_position_embeddings": 512,
            "pad_token_id": 0,
            "tie_word_embeddings": True,
        },
    ),
    "granite": ("granite", GRANITE),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "olmo2": ("olmo2", {}),
}
