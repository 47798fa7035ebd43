"""Small Llama configurations, for tests that need a language model's graph and no transformers."""

from shoal.models import registry


def llama_config(vocab_size, hidden_size, intermediate_size, layers, heads, kv_heads, head_dim, **settings):
    return registry.from_config(
        {
            "model_type": "llama",
            "vocab_size": vocab_size,
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_dim,
            "rope_theta": 100,
            **settings,
        }
    )
