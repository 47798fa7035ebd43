"""SmolLM3: Llama in which every fourth layer has no position embedding (NoPE)."""

import dataclasses

from shoal import nn
from shoal.models.config import Config
from shoal.models.decoder import Decoder
from shoal.models.params import Params
from shoal.nn.cache import Cache


class SmolLM3(Decoder):
    model_types = ("smollm3",)
    gguf_architecture = "smollm3"
    gguf_interleaved = True
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    gguf_keys = {**Decoder.gguf_keys, "no_rope_layers": "attention.rope_pattern"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.ignore("max_window_layers")
        interval, layers = config.count("no_rope_layer_interval", 4), range(self.num_hidden_layers)
        # Despite its name, `no_rope_layers` is 1 for the layers that do have RoPE.
        self.has_rope = config.per_layer("no_rope_layers", [(n + 1) % interval > 0 for n in layers], [0, 1])
        slides = config.get("use_sliding_window", bool, False)
        self.windows = self.read_windows(config, [slides and not has_rope for has_rope in self.has_rope])

    def attention(self, w: Params, layer: int, cache: Cache) -> nn.Attention:
        attention = super().attention(w, layer, cache)
        return attention if self.has_rope[layer] else dataclasses.replace(attention, rope=None)
