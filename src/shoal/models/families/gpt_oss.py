"""gpt-oss: attention with sinks and a window in every other layer, and experts with a clamped SwiGLU."""

import dataclasses
import functools
import re
from typing import Any

from shoal import nn, ops
from shoal.formats import mxfp4
from shoal.formats.weight_conversion import Weight
from shoal.ir import Value
from shoal.models.config import Config
from shoal.models.decoder import Decoder
from shoal.models.experts import ExpertConfig, read_counts
from shoal.models.params import Params
from shoal.nn.cache import Cache

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_EXPERT_TENSOR = re.compile(r"(.+\.experts)\.(gate_up|down)_proj(?:_(bias|blocks|scales))?")


class GptOss(Decoder):
    model_types = ("gpt_oss",)
    gguf_architecture = "gpt-oss"
    defaults = {
        "attention_bias": True,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _YARN,
        "rope_theta": 150000.0,
        "sliding_window": 128,
    }
    gguf_defaults = {"rope.scaling.yarn_truncate": False}  # the published files are older than this key
    experts: ExpertConfig
    hf_names = {
        **Decoder.hf_names,
        "attn_sinks": "self_attn.sinks",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.router",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.ignore("experts_per_token", "initial_context_length", "moe_intermediate_size")
        self.windows = self.read_windows(config, [n % 2 == 0 for n in range(self.num_hidden_layers)])
        self.experts = ExpertConfig(*read_counts(config), self.hidden_size, self.intermediate_size)
        self.swiglu_alpha = config.positive("swiglu_alpha", 1.702)
        self.swiglu_limit = config.positive("swiglu_limit", 7)
        self.is_mxfp4 = "quantization_config" in config
        if self.is_mxfp4:
            quantization = config.section("quantization_config")
            quantization.choice("quant_method", ["mxfp4"])
            quantization.ignore("modules_to_not_convert", "dequantize")

    def read_biases(self, config: Config) -> frozenset[str]:
        return super().read_biases(config) | {"ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}

    def hf_format(self, name: str) -> str | None:
        return "MXFP4" if self.is_mxfp4 and name.endswith("_exps.weight") else None

    def from_hf(self, tensors: dict[str, Weight]) -> dict[str, Weight]:
        """The rows of the experts' gate and up alternate, and their float matrices are stored transposed."""
        result = {}
        for name, tensor in tensors.items():
            if not (match := _EXPERT_TENSOR.fullmatch(name)) or len(tensor.shape) < 2:
                result[f"{name}.weight" if name.endswith(".sinks") else name] = tensor
                continue
            prefix, projection, kind = match.groups("weight")
            array = tensor.array.swapaxes(-1, -2) if kind == "weight" else tensor.array
            parts = {"down": array} if projection == "down" else {"gate": array[:, ::2], "up": array[:, 1::2]}
            result |= {f"{prefix}.{part}_proj.{kind}": Weight(rows) for part, rows in parts.items()}
        return mxfp4.join_blocks_and_scales(result)

    def gguf_settings(self) -> dict[str, Any]:
        return super().gguf_settings() | {"expert_feed_forward_length": self.intermediate_size}

    def attention(self, w: Params, layer: int, cache: Cache) -> nn.Attention:
        attention = super().attention(w, layer, cache)
        sinks = w("attn_sinks.weight", self.num_attention_heads)
        return dataclasses.replace(attention, attend=functools.partial(attention.attend, sinks=sinks))

    def feed_forward(self, w: Params, layer: int, x: Value) -> Value:
        x_norm = w.rms_norm("post_attention_norm", self.hidden_size)(x)
        return x + self.experts.moe(w, self.clamped_swiglu)(x_norm)

    def clamped_swiglu(self, gate: Value, up: Value) -> Value:
        limit = self.swiglu_limit
        gate, up = ops.clip(gate, None, limit), ops.clip(up, -limit, limit)
        return gate * ops.sigmoid(gate * self.swiglu_alpha) * (up + 1)
