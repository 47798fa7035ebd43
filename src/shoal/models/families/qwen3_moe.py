"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP, in all of its layers or some."""

from typing import Any

from shoal.errors import ShoalError
from shoal.models.config import Config
from shoal.models.decoder import Decoder
from shoal.models.experts import ExpertConfig, read_counts


class Qwen3Moe(Decoder):
    model_types = ("qwen3_moe",)
    gguf_architecture = "qwen3moe"
    defaults = {
        "intermediate_size": 6144,
        "max_position_embeddings": 32768,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
    }
    qk_norm = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.ignore("max_window_layers", "qkv_bias", "use_qk_norm", "shared_expert_intermediate_size")
        layers, slides = range(self.num_hidden_layers), config.get("use_sliding_window", bool, False)
        self.windows = self.read_windows(config, [slides] * len(layers))
        self.experts = ExpertConfig(
            *read_counts(config),
            self.hidden_size,
            config.count("moe_intermediate_size"),
            normalize=config.get("norm_topk_prob", bool, config.is_gguf),  # llama.cpp always normalises
        )
        step, dense = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", list, [])
        self.is_sparse = [n not in dense and (n + 1) % step == 0 for n in layers]

    def gguf_settings(self) -> dict[str, Any]:
        if not all(self.is_sparse):
            raise ShoalError("llama.cpp needs experts in every layer of this family")
        return super().gguf_settings()

    def has_experts(self, layer: int) -> bool:
        return self.is_sparse[layer]
