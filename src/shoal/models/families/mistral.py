"""Mistral, which is Llama with an optional sliding window in every layer."""

from shoal.models.config import Config
from shoal.models.families.llama import Llama


class Mistral(Llama):
    model_types = ("mistral",)
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

    @classmethod
    def matches_gguf(cls, config: Config) -> bool:
        return "sliding_window" in config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.windows = self.read_windows(config, [True] * self.num_hidden_layers)
