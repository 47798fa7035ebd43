"""Granite 3 MoE: Granite with a mixture of experts in place of each MLP."""

from shoal.formats.weight_conversion import Weight
from shoal.models.config import Config
from shoal.models.experts import ExpertConfig, read_counts, renamed
from shoal.models.families.granite import Granite

_PUBLISHED_NAMES = {
    ".block_sparse_moe.": ".mlp.",
    ".router.layer.": ".gate.",
    ".router.": ".gate.",
    ".input_linear.": ".experts.gate_up_proj.",
    ".output_linear.": ".experts.down_proj.",
}


class GraniteMoe(Granite):
    model_types = ("granitemoe",)
    gguf_architecture = "granitemoe"
    defaults = {**Granite.defaults, "num_experts": 8, "num_experts_per_tok": 2}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require({"activation_function": "silu", "shared_expert_intermediate_size": 0})
        self.experts = ExpertConfig(*read_counts(config), self.hidden_size, self.intermediate_size)

    def from_hf(self, tensors: dict[str, Weight]) -> dict[str, Weight]:
        return renamed(tensors, _PUBLISHED_NAMES)
