"""Qwen3: Qwen2 with an RMS norm on each head's queries and keys, in place of the biases."""

from shoal.models.config import Config
from shoal.models.decoder import Decoder
from shoal.models.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    model_types = ("qwen3",)
    gguf_architecture = "qwen3"
    defaults = {**Qwen2.defaults, "head_dim": 128}
    qk_norm = True

    def read_biases(self, config: Config) -> frozenset[str]:
        return Decoder.read_biases(self, config)
