"""Qwen2 and Qwen2.5: Llama with biases on Q, K and V, and optional sliding windows in the later layers."""

from shoal.models.config import Config
from shoal.models.decoder import QKV, Decoder


class Qwen2(Decoder):
    model_types = ("qwen2",)
    gguf_architecture = "qwen2"
    defaults = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require({"use_mrope": False})
        first = config.count("max_window_layers", 28, low=0)
        slides = config.get("use_sliding_window", bool, False)
        self.windows = self.read_windows(
            config, [slides and n >= first for n in range(self.num_hidden_layers)]
        )

    def read_biases(self, config: Config) -> frozenset[str]:
        config.ignore("attention_bias", "mlp_bias")
        return QKV
