"""Keeps the activations that are saved for the backward pass in channels-last layout.

Shoal computes a convolution, and the ops after it, channels-last. Saving such a tensor with the contiguous
strides that PyTorch expects would cost one transpose in each pass. So the forward graph saves a permuted
tensor and the backward graph permutes it back. The permutations are free in Shoal, and both graphs stay
correct for any nodes that PyTorch runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false

from shoal.pytorch.partitioner import FxPartitioning, RunsOn

aten = torch.ops.aten
_ALIASES = (aten.alias.default, aten.detach.default)


def save_channels_last(forward: FxPartitioning, backward: Any, num_outputs: int) -> None:
    """Rewrite the forward and backward FX modules in place, so that saved activations are channels-last.

    The forward graph returns `num_outputs` results for the user, followed by the saved activations.
    """
    graph, candidates = forward.module.graph, _channels_last_nodes(forward)
    outputs = list(graph.output_node().args[0])
    candidates -= set(map(_strip_aliases, outputs[:num_outputs]))
    if not candidates:
        return
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    start = next(node for node in backward.graph.nodes if node.op != "placeholder")
    permuted: dict[Any, Any] = {}
    for i, node in list(enumerate(outputs))[num_outputs:]:
        source = _strip_aliases(node)
        if source not in candidates or not is_contiguous_or_false(source.meta["val"]):
            continue
        ndim, placeholder = source.meta["val"].ndim, placeholders[node.name]
        if source not in permuted:
            with graph.inserting_before(source.next):
                permuted[source] = _permuted_copy(source, [0, *range(2, ndim), 1])
        outputs[i], users = permuted[source], list(placeholder.users)
        placeholder.meta = placeholder.meta | {"val": permuted[source].meta["val"]}
        with backward.graph.inserting_before(start):
            restored = _permuted_copy(placeholder, [0, ndim - 1, *range(1, ndim - 1)])
        for user in users:
            user.replace_input_with(placeholder, restored)
    graph.output_node().args = (tuple(outputs),)
    for module in (forward.module, backward):
        module.recompile()


def _channels_last_nodes(partitioning: FxPartitioning) -> set[Any]:
    """Return the convolution nodes, and the nodes that Shoal computes from them at the same tensor rank."""
    ranks: dict[Any, int] = {}
    for node in partitioning.nodes:
        if partitioning.runs_on[node] is RunsOn.SHOAL or node.target in _ALIASES:
            fake = node.meta["val"]
            ndim = (fake[0] if isinstance(fake, tuple | list) else fake).ndim
            if node.target is aten.convolution.default or ndim in map(ranks.get, node.all_input_nodes):
                ranks[node] = ndim
    return {node for node in ranks if isinstance(node.meta["val"], torch.Tensor)}


def _strip_aliases(node: Any) -> Any:
    while getattr(node, "target", None) in _ALIASES:
        node = node.args[0]
    return node


def _permuted_copy(node: Any, axes: Sequence[int]) -> Any:
    """Insert FX nodes that permute a tensor and make it contiguous, and return the last of them."""
    options = {"memory_format": torch.contiguous_format}
    view = node.graph.call_function(aten.permute.default, (node, axes))
    copy = node.graph.call_function(aten.clone.default, (view,), options)
    with (fake := node.meta["val"]).fake_mode:
        view.meta["val"] = fake.permute(axes)
        copy.meta["val"] = view.meta["val"].clone(**options)
    return copy
