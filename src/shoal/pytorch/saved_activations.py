"""What the forward graph saves for the backward one, kept in the layout that Shoal computes it in.

Whatever follows a convolution has its channels last, and PyTorch's strides would cost two transposes.
Both graphs get a permutation instead, which costs Shoal nothing and leaves them true for PyTorch too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false

from shoal.pytorch.partitioner import Side, Stages

aten = torch.ops.aten
_ALIASES = (aten.alias.default, aten.detach.default)


def save_channels_last(forward: Stages, backward: Any, results: int) -> None:
    """Edits both modules. The forward one returns so many `results`, and then what it saves."""
    graph, last = forward.module.graph, _with_channels_last(forward)
    outputs = list(graph.output_node().args[0])
    last -= set(map(_original, outputs[:results]))
    if not last:
        return
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    start = next(node for node in backward.graph.nodes if node.op != "placeholder")
    permuted: dict[Any, Any] = {}
    for place, node in list(enumerate(outputs))[results:]:
        if (source := _original(node)) not in last or not is_contiguous_or_false(source.meta["val"]):
            continue
        ndim, reader = source.meta["val"].ndim, readers[node.name]
        if source not in permuted:
            with graph.inserting_before(source.next):
                permuted[source] = _permuted(source, [0, *range(2, ndim), 1])
        outputs[place], users = permuted[source], list(reader.users)
        reader.meta = reader.meta | {"val": permuted[source].meta["val"]}
        with backward.graph.inserting_before(start):
            restored = _permuted(reader, [0, ndim - 1, *range(1, ndim - 1)])
        for user in users:
            user.replace_input_with(reader, restored)
    graph.output_node().args = (tuple(outputs),)
    for module in (forward.module, backward):
        module.recompile()


def _with_channels_last(stages: Stages) -> set[Any]:
    """The convolutions, and what Shoal computes from them without changing the number of axes."""
    ranks: dict[Any, int] = {}
    for node in stages.nodes:
        if stages.sides[node] is Side.SHOAL or node.target in _ALIASES:
            fake = node.meta["val"]
            ndim = (fake[0] if isinstance(fake, tuple | list) else fake).ndim
            if node.target is aten.convolution.default or ndim in map(ranks.get, node.all_input_nodes):
                ranks[node] = ndim
    return {node for node in ranks if isinstance(node.meta["val"], torch.Tensor)}


def _original(node: Any) -> Any:
    while getattr(node, "target", None) in _ALIASES:
        node = node.args[0]
    return node


def _permuted(node: Any, axes: Sequence[int]) -> Any:
    """A contiguous copy."""
    options = {"memory_format": torch.contiguous_format}
    view = node.graph.call_function(aten.permute.default, (node, axes))
    copy = node.graph.call_function(aten.clone.default, (view,), options)
    with (fake := node.meta["val"]).fake_mode:
        view.meta["val"] = fake.permute(axes)
        copy.meta["val"] = view.meta["val"].clone(**options)
    return copy
