"""Qwen3.5: Qwen3 in which most layers are Gated DeltaNets, and the rest gate their attention's result."""

import dataclasses
import functools
from typing import Any, ClassVar

import numpy as np

from shoal import nn, ops
from shoal.errors import ShoalError
from shoal.formats.weight_conversion import Weight
from shoal.ir import Value
from shoal.models import rope_config
from shoal.models.config import Config
from shoal.models.decoder import FULL, Decoder
from shoal.models.params import Params, squeezed_filter
from shoal.nn.cache import Cache
from shoal.nn.recurrent import MAX_TAPS, GatedDeltaNet, gated_delta_rule, short_conv
from shoal.ops.delta_rule import MAX_HEAD_DIM

LINEAR = "linear_attention"
_PER_VALUE_HEAD = {
    **dict.fromkeys(("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"), True),
    **dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), False),
}
"""The weights that end in an entry for each value head, and whether that entry is a whole head wide."""


class Qwen35(Decoder):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_text", "qwen3_5")
    gguf_architecture = "qwen35"
    defaults = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    }
    gguf_keys = {
        **Decoder.gguf_keys,
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "layer_types": "attention.recurrent_layers",
    }
    hf_names = {
        **Decoder.hf_names,
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt": "linear_attn.dt",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "post_attention_norm": "post_attention_layernorm",
    }
    qk_norm = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require({"attn_output_gate": True})
        config.ignore(
            "mamba_ssm_dtype", "mlp_only_layers", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"
        )
        self.linear_conv_kernel_dim = config.count("linear_conv_kernel_dim", 4, low=2, high=MAX_TAPS)
        self.linear_key_head_dim = config.count("linear_key_head_dim", 128, high=MAX_HEAD_DIM)
        self.linear_num_key_heads = key_heads = config.count("linear_num_key_heads", 16)
        self.linear_num_value_heads = heads = config.count("linear_num_value_heads", 32)
        if heads % key_heads:
            raise ShoalError(f"its {heads} value heads cannot share {key_heads} key heads evenly")
        default = config.count("ssm.inner_size") // heads if config.is_gguf else 128
        self.linear_value_head_dim = config.count("linear_value_head_dim", default)
        self.tiled_heads = config.is_permuted
        """Whether the value heads are in the order that llama.cpp's converter gives them."""
        self.full_attention_interval = interval = config.count("full_attention_interval", 4)
        known: list[object] = [False, True] if config.is_gguf else [FULL, LINEAR]
        pattern = [known[(layer + 1) % interval > 0] for layer in range(self.num_hidden_layers)]
        self.recurrent_layers = [kind == known[1] for kind in config.per_layer("layer_types", pattern, known)]
        if config.is_gguf:
            mtp_layers = config.count("nextn_predict_layers", 0, low=0, high=self.num_hidden_layers - 1)
            self._rearrange_gguf(config.tensors, mtp_layers)

    def _rearrange_gguf(self, tensors: dict[str, Weight], mtp_layers: int) -> None:
        """Drop the last layers, which are for multi-token prediction, and split the merged projections."""
        self.num_hidden_layers = layers = self.num_hidden_layers - mtp_layers
        self.recurrent_layers = self.recurrent_layers[:layers]
        dropped = tuple(f"blk.{layers + n}." for n in range(mtp_layers))
        for name in [name for name in tensors if name.startswith(dropped)]:
            del tensors[name]
        heads = self.linear_num_value_heads
        for merged, first, second, rows in (
            ("attn_qkv_gate", "attn_qkv", "attn_gate", heads * self.linear_value_head_dim),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads),
        ):
            for name in [name for name in tensors if f".{merged}." in name and tensors[name].array.ndim]:
                array, format = tensors.pop(name)
                tensors[name.replace(merged, first)] = Weight(array[:-rows], format)
                tensors[name.replace(merged, second)] = Weight(array[-rows:], format)

    def read_rope(self, config: Config) -> rope_config.ScaledRope:
        """Multimodal RoPE gives an image's patches three positions each. For text it is plain RoPE."""
        config.ignore("rope.dimension_sections")
        for key in ("rope_parameters", "rope_scaling"):
            plain = {name: x for name, x in config.get(key, dict, {}).items() if "mrope_" not in name}
            config.override(**{key: plain})
        return rope_config.read(config, self.head_dim, partial=True)

    def from_hf(self, tensors: dict[str, Weight]) -> dict[str, Weight]:
        def converted(name: str, weight: Weight) -> Weight:
            if name.endswith(".A_log"):
                return Weight(-np.exp(weight.array.astype(np.float32)))
            if name.endswith("norm.weight") and ".linear_attn." not in name:
                return Weight(weight.array.astype(np.float32) + 1)
            return squeezed_filter(weight) if ".conv1d." in name else weight

        kept = (item for item in tensors.items() if not item[0].startswith(("mtp.", "model.mtp.")))
        return {name.replace(".dt_bias", ".dt.bias"): converted(name, weight) for name, weight in kept}

    def gguf_settings(self) -> dict[str, Any]:
        # Multimodal RoPE deals its frequencies in turn to time, height and width. Text is the same in all.
        sections = np.bincount(np.arange(len(self.rope.rope.frequencies)) % 3, minlength=4)
        return super().gguf_settings() | {
            "attention.recurrent_layers": list(self.recurrent_layers),
            "full_attention_interval": self.full_attention_interval,
            "ssm.inner_size": self.linear_num_value_heads * self.linear_value_head_dim,
            "rope.dimension_sections": sections.astype(np.int32),
        }

    def to_gguf(self, name: str, weight: Weight) -> Weight:
        """Reorder the value heads so that those which share a key head lie `key_heads` apart."""
        kind, heads = name.split(".")[2] if name.startswith("blk.") else "", self.linear_num_value_heads
        if kind not in _PER_VALUE_HEAD:
            return weight
        size = heads * (self.linear_value_head_dim if _PER_VALUE_HEAD[kind] else 1)
        axis = int(kind == "ssm_out")
        order = np.arange(weight.shape[axis])
        order[-size:] = (
            order[-size:].reshape(self.linear_num_key_heads, -1, size // heads).swapaxes(0, 1).flat
        )
        return Weight(weight.array.take(order, axis))

    def mix_tokens(self, w: Params, layer: int, x: Value, cache: Cache) -> Value:
        mixer = self.delta_net if self.recurrent_layers[layer] else self.attention
        return x + mixer(w, layer, cache)(w.rms_norm("attn_norm", self.hidden_size)(x))

    def feed_forward(self, w: Params, layer: int, x: Value) -> Value:
        return x + self.mlp(w, layer)(w.rms_norm("post_attention_norm", self.hidden_size)(x))

    def attention(self, w: Params, layer: int, cache: Cache) -> nn.Attention:
        """The query projection gives each head's queries followed by its gate."""
        attention, heads = super().attention(w, layer, cache), self.num_attention_heads
        project = functools.cache(attention.qkv)

        def half(x: Value, index: int) -> Value:
            both = project(x)[0].reshape(x.shape[0], heads, 2, self.head_dim)
            return both[:, :, index].reshape(x.shape[0], heads * self.head_dim)

        return dataclasses.replace(
            attention, qkv=lambda x: [half(x, 0), *project(x)[1:]], gate=lambda x: half(x, 1)
        )

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        q_size, k_size, v_size = super().qkv_sizes
        return 2 * q_size, k_size, v_size

    def delta_net(self, w: Params, layer: int, cache: Cache) -> GatedDeltaNet:
        hidden_size, heads = self.hidden_size, self.linear_num_value_heads
        value_size = heads * self.linear_value_head_dim
        channels = 2 * self.linear_num_key_heads * self.linear_key_head_dim + value_size
        qkv, alpha = w.linear("attn_qkv", hidden_size, channels), w.linear("ssm_alpha", hidden_size, heads)
        filters = w("ssm_conv1d.weight", channels, self.linear_conv_kernel_dim)
        return GatedDeltaNet(
            qkv=lambda x: ops.silu(short_conv(cache, f"blk.{layer}.conv", filters, qkv(x))),
            log_decay=lambda x: ops.softplus(alpha(x) + w("ssm_dt.bias", heads)) * w("ssm_a", heads),
            beta=w.linear("ssm_beta", hidden_size, heads),
            gate=w.linear("attn_gate", hidden_size, value_size),
            norm=w.rms_norm("ssm_norm", self.linear_value_head_dim),
            out=w.linear("ssm_out", value_size, hidden_size),
            delta_rule=functools.partial(gated_delta_rule, cache, f"blk.{layer}.delta"),
            key_heads=self.linear_num_key_heads,
            key_dim=self.linear_key_head_dim,
            tiled=self.tiled_heads,
        )
