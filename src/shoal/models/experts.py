"""The settings and weights of a mixture of experts, which every family with experts reads in the same way."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from shoal import nn, ops
from shoal.errors import ShoalError
from shoal.formats.expert_stacking import stack
from shoal.formats.weight_conversion import Weight
from shoal.models.config import Config
from shoal.models.params import Params
from shoal.nn.experts import GLU, swiglu

MAX_EXPERTS = 1 << 16

_HF_PER_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,9})(\.\w+\.weight)")
_HF_WITHOUT_SUFFIX = re.compile(r".+\.experts\.(?:gate_up|down)_proj")
_GGUF_PER_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,9})(\.weight)")


@dataclass(frozen=True)
class ExpertConfig:
    """The sizes of a model's MoE layers. Its methods build their parts from a layer's weights."""

    num_experts: int
    active: int
    """How many experts each token is routed to."""
    hidden_size: int
    intermediate_size: int
    _: KW_ONLY
    normalize: bool = True
    """Whether a token's routing weights sum to 1."""
    shared_intermediate_size: int = 0
    """The width of the shared expert, or 0 if there is none."""
    has_shared_gate: bool = False

    def moe(self, w: Params, glu: GLU = swiglu) -> nn.MoE:
        router = nn.Router(
            w.linear("ffn_gate_inp", self.hidden_size, self.num_experts), self.active, self.normalize
        )
        if not self.shared_intermediate_size:
            return nn.MoE(router, self.routed(w, glu))
        sizes = self.hidden_size, self.shared_intermediate_size
        gate, up = (w.linear(name, *sizes) for name in ("ffn_gate_shexp", "ffn_up_shexp"))
        shared = nn.MLP(up, w.linear("ffn_down_shexp", *reversed(sizes)), ops.silu, gate)
        if not self.has_shared_gate:
            return nn.MoE(router, self.routed(w, glu), shared)
        shared_gate = nn.Linear(w("ffn_gate_inp_shexp.weight", self.hidden_size)[None])
        return nn.MoE(router, self.routed(w, glu), shared, shared_gate)

    def routed(self, w: Params, glu: GLU = swiglu) -> nn.Experts:
        def grouped(name: str, inputs: int, outputs: int) -> nn.GroupedLinear:
            weight = w(f"{name}.weight", self.num_experts, outputs, inputs)
            bias = w(f"{name}.bias", self.num_experts, outputs) if name in w.biased else None
            return nn.GroupedLinear(weight, bias)

        sizes = self.hidden_size, self.intermediate_size
        gate, up = grouped("ffn_gate_exps", *sizes), grouped("ffn_up_exps", *sizes)
        return nn.Experts(gate, up, grouped("ffn_down_exps", *reversed(sizes)), glu)


def read_counts(config: Config, active_key: str = "num_experts_per_tok") -> tuple[int, int]:
    """The number of experts in a layer, and how many of them each token is routed to."""
    # transformers reads either key for the number of experts, and its versions differ in which they write.
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    config.ignore("num_experts", "router_jitter_noise")
    num_experts = config.count(key, high=MAX_EXPERTS)
    return num_experts, config.count(active_key, high=num_experts)


def is_routed(name: str) -> bool:
    """Whether the weight with this GGUF name has one slice for each routed expert."""
    return "_exps." in name


def renamed(tensors: Mapping[str, Weight], replacements: Mapping[str, str]) -> dict[str, Weight]:
    """The tensors, with each of the `replacements` made in turn in their names."""
    result: dict[str, Weight] = {}
    for name, tensor in tensors.items():
        _add(result, functools.reduce(lambda x, pair: x.replace(*pair), replacements.items(), name), tensor)
    return result


def from_hf(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    """Bring the experts of a transformers checkpoint into one stack for each projection, with names such as
    `experts.up_proj.weight`. It may have a tensor per expert, or stacks with gate and up fused."""
    named = {f"{x}.weight" if _HF_WITHOUT_SUFFIX.fullmatch(x) else x: tensors[x] for x in tensors}
    named = _as_vectors(named, ".shared_expert_gate.weight")
    return _unfused(_stacked(named, _HF_PER_EXPERT, r"\1\3"), ".experts.{}_proj.weight")


def from_gguf(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    """Bring the experts of a GGUF file into one stack for each projection. Early files have a tensor per
    expert, and the converter can fuse gate and up."""
    named = _as_vectors(tensors, ".ffn_gate_inp_shexp.weight")
    return _unfused(_stacked(named, _GGUF_PER_EXPERT, r"\1_exps\3"), ".ffn_{}_exps.weight")


def _as_vectors(tensors: Mapping[str, Weight], suffix: str) -> dict[str, Weight]:
    """Replace each one-row matrix whose name ends in `suffix` by its row. Files hold either form."""
    return {
        name: Weight(x.array[0], x.format) if name.endswith(suffix) and x.shape[:-1] == (1,) else x
        for name, x in tensors.items()
    }


def _stacked(tensors: Mapping[str, Weight], pattern: re.Pattern[str], template: str) -> dict[str, Weight]:
    """Stack the tensors that match `pattern`, whose second group is an expert's number, under the names that
    `template` makes of the matches."""
    result, groups = dict(tensors), defaultdict[str, list[tuple[int, str]]](list)
    for match in filter(None, map(pattern.fullmatch, tensors)):
        groups[match.expand(template)].append((int(match[2]), match[0]))
    for name, members in groups.items():
        members.sort()
        first = tensors[members[0][1]]
        for expected, (number, member) in enumerate(members):
            if number != expected:
                raise ShoalError(f"it has {member!r}, and no such tensor for expert {expected}")
            part = tensors[member]
            if (part.shape, part.dtype, part.format) != (first.shape, first.dtype, first.format):
                raise ShoalError(f"{member!r} differs from {members[0][1]!r} in its shape or type")
        _add(result, name, stack([result.pop(member) for _, member in members]))
    return result


def _unfused(tensors: dict[str, Weight], suffix: str) -> dict[str, Weight]:
    """Replace each stack of fused gate and up projections by views of its two halves. The tensors' names end
    in `suffix`, with the projection's name in its braces."""
    fused_suffix = suffix.format("gate_up")
    for name in [name for name in tensors if name.endswith(fused_suffix)]:
        fused = tensors.pop(name)
        if len(fused.shape) != 3:
            raise ShoalError(f"{name!r} has the shape {fused.shape}, and it must be a matrix for each expert")
        array, half = fused.array, fused.shape[1] // 2
        for part, rows in {"gate": array[:, :half], "up": array[:, half:]}.items():
            _add(tensors, name.removesuffix(fused_suffix) + suffix.format(part), Weight(rows, fused.format))
    return tensors


def _add(tensors: dict[str, Weight], name: str, weight: Weight) -> None:
    if name in tensors:
        raise ShoalError(f"it has the weight {name!r} twice, in different layouts")
    tensors[name] = weight
