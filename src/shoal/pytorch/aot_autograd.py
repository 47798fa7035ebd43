"""From the graph that TorchDynamo captures, through AOTAutograd, to functions that run on Shoal."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import default_partition

from shoal.pytorch.decompositions import decompositions, drop_attention_statistics
from shoal.pytorch.fx_runner import build_runner
from shoal.pytorch.partitioner import Stages
from shoal.pytorch.saved_activations import save_channels_last
from shoal.pytorch.versions import blaming_a_later_release
from shoal.system import collector_paused

Function: TypeAlias = Callable[..., Any]


@contextlib.contextmanager
def _lstms_spelled_out() -> Iterator[None]:
    """If TorchDynamo is let trace an LSTM, it would become oneDNN's op, whose gradient cannot be compiled."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(enabled and not torch._dynamo.config.allow_rnn)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


@collector_paused()
@_lstms_spelled_out()
def compile_captured(module: Any, example_inputs: Sequence[Any], *, pack_weights: bool) -> Function:
    def for_inference(graph: Any, _: object) -> Function:
        stages = Stages(graph)
        _warn_of(stages)
        return build_runner(stages, _held_by_modules(graph) if pack_weights else set())

    if any(isinstance(x, list | tuple | dict) for x in example_inputs):  # as compiled autograd passes them
        again = functools.partial(compile_captured, pack_weights=pack_weights)
        return cast(Function, flatten_graph_inputs(module, example_inputs, again))
    # TorchDynamo's own wrapper around AOTAutograd would import all of Inductor.
    compiled = aot_module_simplified(
        module,
        example_inputs,
        inference_compiler=for_inference,
        fw_compiler=_for_training,
        bw_compiler=_untraced(lambda graph, inputs: _untraced(_for_training(graph, inputs))),
        partition_fn=_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    return _untraced(compiled)


def _untraced(function: Function) -> Function:
    """A function that TorchDynamo leaves alone when it is called from code that it is tracing."""
    return cast(Function, torch.compiler.disable(function))


@collector_paused()
@blaming_a_later_release()
def _for_training(graph: Any, _: object) -> Function:
    return build_runner(Stages(graph), set())


def _partition(joint: Any, inputs: Any, **options: Any) -> Any:
    """The forward and the backward graph. The latter compiles on first use, and one warning covers both."""
    drop_attention_statistics(joint.graph)
    forward, backward = default_partition(joint, inputs, **options)
    _warn_of(stages := Stages(forward), Stages(backward))
    save_channels_last(stages, backward, options["num_fwd_outputs"])
    return forward, backward


def _held_by_modules(module: Any) -> set[Any]:
    """The placeholders that stand for parameters and buffers."""
    context = torch._guards.TracingContext.try_get()
    places = set(context.fw_metadata.static_input_indices if context else ())
    return {x for place, x in enumerate(module.graph.find_nodes(op="placeholder")) if place in places}


def _warn_of(*graphs: Stages) -> None:
    if lacking := sorted({name for stages in graphs for name in stages.lacking}):
        warnings.warn(f"Shoal lacks these ops, so they run in PyTorch: {', '.join(lacking)}", stacklevel=1)
