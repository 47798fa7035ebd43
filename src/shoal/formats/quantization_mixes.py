"""The mixes of `llama-quantize`, such as Q4_K_M, which give a model's sensitive tensors more bits."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from shoal.errors import ShoalError
from shoal.formats.weight_conversion import FLOAT_TYPES
from shoal.ir.block_formats import BLOCK_FORMATS


class Mix(NamedTuple):
    name: str
    base: str
    """The tensor type of most matrices."""
    file_type: int
    """The number that stands for the mix in a GGUF file's `general.file_type`."""


_MIXES = {
    mix.name: mix
    for mix in (
        Mix("Q2_K", "Q2_K", 10),
        Mix("Q3_K_S", "Q3_K", 11),
        Mix("Q3_K_M", "Q3_K", 12),
        Mix("Q3_K_L", "Q3_K", 13),
        Mix("Q4_0", "Q4_0", 2),
        Mix("Q4_1", "Q4_1", 3),
        Mix("Q4_K_S", "Q4_K", 14),
        Mix("Q4_K_M", "Q4_K", 15),
        Mix("Q5_0", "Q5_0", 8),
        Mix("Q5_1", "Q5_1", 9),
        Mix("Q5_K_S", "Q5_K", 16),
        Mix("Q5_K_M", "Q5_K", 17),
        Mix("Q6_K", "Q6_K", 18),
        Mix("Q8_0", "Q8_0", 7),
        Mix("IQ4_NL", "IQ4_NL", 25),
        Mix("IQ4_XS", "IQ4_XS", 30),
        Mix("MXFP4_MOE", "MXFP4", 38),
        Mix("F16", "F16", 1),
        Mix("BF16", "BF16", 32),
        Mix("F32", "F32", 0),
    )
}
MIX_NAMES = tuple(_MIXES)
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}

_SHORT_BLOCKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
"""The format that replaces each one with blocks of 256, in rows that are not a multiple of that long."""
_STAYS_FLOAT = re.compile(r"_norm\.|ffn_gate_inp|ssm_conv1d|shortconv\.conv\.|per_layer_model_proj")
"""Matches the names of norms, routers and convolution taps, which are small or sensitive."""
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_OUTPUT = "output.weight"
_VALUES = re.compile(r"\.attn_(?:v|qkv|kv_b)\.weight")
_LAYER = re.compile(r"blk\.(\d{1,9})\.")
_EXPERTS_OF_MIXTRAL, _LAYERS_OF_70B = 8, 80


def find_mix(name: object) -> Mix:
    """Look a mix up by its name, in any case. As in llama-quantize, Q4_K is short for Q4_K_M."""
    upper = str(name).upper()
    if (mix := _MIXES.get(_ALIASES.get(upper, upper))) is None:
        raise ShoalError(f"quantize must be one of {', '.join(MIX_NAMES)}, and it is {name!r}")
    return mix


def choose_types(mix: Mix, shapes: Mapping[str, tuple[int, ...]], query_groups: int) -> dict[str, str]:
    """Choose the type of each matrix, given all of a model's tensors by their GGUF names.

    Tensors that must keep their precision are left out. `query_groups` is the number of query heads that
    share a KV head.
    """
    chooser = _Chooser(mix, shapes, query_groups)
    return {
        name: mix.base if mix.base in FLOAT_TYPES else _fitted(chooser.preferred(name), shape[-1])
        for name, shape in shapes.items()
        if max(shape[:-1], default=1) > 1 and name.endswith("weight") and not _STAYS_FLOAT.search(name)
    }


def _fitted(format: str, columns: int) -> str:
    """Return `format`, or its substitute if rows of this length are not whole blocks of it."""
    candidates = (format, _SHORT_BLOCKS.get(format, format))
    return next((each for each in candidates if columns % BLOCK_FORMATS[each].size == 0), "F16")


class _Chooser:
    """llama-quantize's rules for one model, as they are without an importance matrix."""

    def __init__(self, mix: Mix, shapes: Mapping[str, tuple[int, ...]], query_groups: int) -> None:
        self._mix, self._query_groups = mix, query_groups
        self._outputs = (_OUTPUT,) if _OUTPUT in shapes else _EMBEDDINGS
        self._layers = 1 + max(map(_layer, shapes), default=0)
        self._values = sorted(filter(_VALUES.search, shapes), key=lambda name: (_layer(name), name))
        experts = {shape[0] for name, shape in shapes.items() if "_exps." in name and len(shape) == 3}
        self._has_few_experts = experts == {_EXPERTS_OF_MIXTRAL}
        """With few large experts, attention is so small a part of the model that more bits cost little."""

    def preferred(self, name: str) -> str:
        mix = self._mix
        if mix.name == "MXFP4_MOE":
            return mix.base if "_exps." in name else "Q8_0"
        if name in self._outputs:  # its errors go straight into the logits
            return "Q8_0" if mix.base == "Q8_0" else "Q6_K"
        if self._has_few_experts and (name in self._values or ".attn_k." in name):
            return "Q8_0"
        if name in self._values:
            return self._for_values(self._values.index(name))
        if ".ffn_down" in name:
            return self._for_down_projection(_layer(name))
        return self._for_attention_output() if ".attn_output." in name else mix.base

    def _for_values(self, index: int) -> str:
        is_shared = self._query_groups >= 4
        upgrades = {
            "Q2_K": "Q4_K" if is_shared else "Q3_K",
            "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
            "Q3_K_L": "Q5_K",
        }
        if index < 4:
            upgrades["Q4_K_S"] = "Q5_K"
        if is_shared:
            upgrades |= dict.fromkeys(["IQ4_NL", "IQ4_XS"], "Q5_K")
        if _is_sensitive(index, len(self._values)):
            upgrades |= dict.fromkeys(["Q4_K_M", "Q5_K_M"], "Q6_K")
        format = upgrades.get(self._mix.name, self._mix.base)
        is_70b = self._layers == _LAYERS_OF_70B and self._query_groups > 1
        return "Q5_K" if is_70b and format in ("Q3_K", "Q4_K") else format

    def _for_down_projection(self, layer: int) -> str:
        upgrades = {
            "Q2_K": "Q3_K",
            "Q3_K_M": "Q5_K" if layer < self._layers // 16 else "Q4_K",
            "Q3_K_L": "Q5_K",
        }
        if layer < self._layers // 8:
            upgrades |= dict.fromkeys(["Q4_K_S", "IQ4_NL", "IQ4_XS"], "Q5_K")
        if _is_sensitive(layer, self._layers):
            upgrades |= dict.fromkeys(["Q4_K_M", "Q5_K_M"], "Q6_K")
        return upgrades.get(self._mix.name, self._mix.base)

    def _for_attention_output(self) -> str:
        upgrades = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}
        if self._has_few_experts:
            coarse = ["Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", "IQ4_NL", "IQ4_XS"]
            upgrades = dict.fromkeys(coarse, "Q5_K")
        return upgrades.get(self._mix.name, self._mix.base)


def _is_sensitive(index: int, count: int) -> bool:
    """Whether a layer gets more bits: those in the first and last eighth do, and every third in between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _layer(name: str) -> int:
    """The number of the layer that a tensor belongs to, or -1."""
    return int(match[1]) if (match := _LAYER.match(name)) else -1
