"""Qwen3.5-MoE: Qwen3.5 with routed experts and a gated shared expert in place of the MLP."""

from shoal.models.config import Config
from shoal.models.experts import ExpertConfig, read_counts
from shoal.models.families.qwen3_5 import Qwen35


class Qwen35Moe(Qwen35):
    model_types = ("qwen3_5_moe_text", "qwen3_5_moe")
    gguf_architecture = "qwen35moe"
    defaults = {
        **Qwen35.defaults,
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
    }

    def __init__(self, config: Config) -> None:
        shared_size = config.count("shared_expert_intermediate_size")
        config.override(intermediate_size=shared_size)  # no layer has a plain MLP, so files leave this out
        super().__init__(config)
        config.require({"norm_topk_prob": True, "decoder_sparse_step": 1})
        self.experts = ExpertConfig(
            *read_counts(config),
            self.hidden_size,
            config.count("moe_intermediate_size"),
            shared_intermediate_size=shared_size,
            has_shared_gate=True,
        )
