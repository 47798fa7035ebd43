"""Mixtral: Mistral with a mixture of experts in place of each MLP. Its GGUF architecture is Llama's."""

from shoal.formats.weight_conversion import Weight
from shoal.models.config import Config
from shoal.models.experts import ExpertConfig, read_counts, renamed
from shoal.models.families.mistral import Mistral

_PUBLISHED_NAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}


class Mixtral(Mistral):
    model_types = ("mixtral",)
    defaults = {
        "max_position_embeddings": 131072,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    @classmethod
    def matches_gguf(cls, config: Config) -> bool:
        return config.count("num_experts", 0, low=0) > 0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.experts = ExpertConfig(*read_counts(config), self.hidden_size, self.intermediate_size)

    def from_hf(self, tensors: dict[str, Weight]) -> dict[str, Weight]:
        return renamed(tensors, _PUBLISHED_NAMES)
