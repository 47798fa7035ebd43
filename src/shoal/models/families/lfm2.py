"""LFM2: Llama with QK norms, in which most layers have a gated short convolution in place of attention."""

import dataclasses
from typing import Any

from shoal import ops
from shoal.formats.weight_conversion import Weight
from shoal.ir import Value
from shoal.models.config import Config
from shoal.models.decoder import FULL, MAX_LAYERS, Decoder
from shoal.models.params import Params, squeezed_filter
from shoal.nn.cache import Cache
from shoal.nn.recurrent import MAX_TAPS, short_conv

CONV = "conv"
_UNUSED_KEYS = """
    block_dim block_norm_eps conv_dim conv_dim_out num_heads theta default_theta block__name_mlp
    block_mlp_init_scale block_out_init_scale block_use_xavier_init conv_use_xavier_init
    ffn_te_autocast ffn_use_quantized_params sequence_parallel_norm_across_tp
    block_ffn_te_autocast block_ffn_use_quantized_params block_sequence_parallel_norm_across_tp
""".split()  # noqa: SIM905
"""The keys of published configurations that restate others or concern training."""


class Lfm2(Decoder):
    model_types = ("lfm2",)
    gguf_architecture = "lfm2"
    defaults = {
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    gguf_keys = {
        **Decoder.gguf_keys,
        "norm_eps": "attention.layer_norm_rms_epsilon",
        "conv_L_cache": "shortconv.l_cache",
    }
    hf_names = {
        **Decoder.hf_names,
        "attn_norm": "operator_norm",
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "attn_output": "self_attn.out_proj",
        "shortconv": "conv",
        "ffn_norm": "ffn_norm",
        "ffn_gate": "feed_forward.w1",
        "ffn_down": "feed_forward.w2",
        "ffn_up": "feed_forward.w3",
        "token_embd_norm": "model.embedding_norm",
    }
    output_norm = "token_embd_norm"
    qk_norm = True

    def __init__(self, config: Config) -> None:
        layers = range(config.count("num_hidden_layers", high=MAX_LAYERS))
        if config.is_gguf:  # each layer has its own number of KV heads, which is 0 for a convolution
            kv_heads = config.counts("num_key_value_heads", len(layers), low=0)
            config.override(num_key_value_heads=max(1, *kv_heads))
            is_conv = [count == 0 for count in kv_heads]
        else:
            attending = config.get("full_attn_idxs", list, list(layers))
            default = [FULL if layer in attending else CONV for layer in layers]
            is_conv = [kind == CONV for kind in config.per_layer("layer_types", default, [FULL, CONV])]
        super().__init__(config)
        config.require({"block_use_swiglu": True, "use_pos_enc": True, "sliding_window": 0})
        config.ignore(*_UNUSED_KEYS)
        self.recurrent_layers = is_conv
        self.conv_L_cache = config.count("conv_L_cache", 3, low=2, high=MAX_TAPS)
        self.rms_norm_eps = config.positive("norm_eps", 1e-5)
        self.tie_word_embeddings = config.get("tie_embedding", bool, self.tie_word_embeddings)
        size = config.count("block_ff_dim", self.intermediate_size)
        multiplier = config.positive("block_ffn_dim_multiplier", 1)
        multiple = config.count("block_multiple_of", 256)
        if config.get("block_auto_adjust_ff_dim", bool, not config.is_gguf):
            size = -(-int(multiplier * (2 * size // 3)) // multiple) * multiple
        self.intermediate_size = size

    def read_biases(self, config: Config) -> frozenset[str]:
        return frozenset({"in_proj", "conv", "out_proj"} if config.get("conv_bias", bool, False) else ())

    def from_hf(self, tensors: dict[str, Weight]) -> dict[str, Weight]:
        return {name: squeezed_filter(x) if ".conv.conv." in name else x for name, x in tensors.items()}

    def gguf_settings(self) -> dict[str, Any]:
        kv_heads = [0 if is_conv else self.num_key_value_heads for is_conv in self.recurrent_layers]
        return super().gguf_settings() | {"attention.head_count_kv": kv_heads}

    def mix_tokens(self, w: Params, layer: int, x: Value, cache: Cache) -> Value:
        if not self.recurrent_layers[layer]:
            return super().mix_tokens(w, layer, x, cache)
        size = self.hidden_size
        x_norm, w = w.rms_norm("attn_norm", size)(x), dataclasses.replace(w, prefix=f"{w.prefix}shortconv.")
        in_gate, out_gate, y = ops.split(w.linear("in_proj", size, 3 * size)(x_norm), 3, -1)
        y = short_conv(cache, f"blk.{layer}.conv", w("conv.weight", size, self.conv_L_cache), in_gate * y)
        if "conv" in self.biased:
            y = y + w("conv.bias", size)
        return x + w.linear("out_proj", size, size)(out_gate * y)
