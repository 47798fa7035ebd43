"""Loads a language model by name: reads its checkpoint, quantises its weights if asked, and compiles it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from shoal.errors import ShoalError
from shoal.formats.expert_stacking import DeferredWeight
from shoal.formats.file_io import PathLike, error_context, path_str
from shoal.formats.quantization_mixes import Mix, choose_types, find_mix
from shoal.formats.weight_conversion import FLOAT_TYPES, Weight
from shoal.ir import DType, Graph
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.llm import quantized_cache
from shoal.llm.argument_checks import require_count
from shoal.llm.checkpoint import ModelCheckpoint, read
from shoal.llm.model import Model
from shoal.models.params import placeholder_weight
from shoal.nn.cache import KV_DTYPES, step_sizes
from shoal.session import Session
from shoal.system import format_bytes, usable_memory

if TYPE_CHECKING:
    from shoal.mesh import Mesh

DEFAULT_CONTEXT = 8192

_REPACKED_FORMAT = "Q8_0"
"""What a block format without kernels runs as. It adds about 0.5% of error, and is quick to encode."""
_TYPICAL_PAST = 256
"""The number of tokens already in the KV cache that the planner assumes for a decode step."""
_ADVISED_FRACTION = 0.8
"""Advice on memory fills only this much of it, since the system and other programs need the rest."""
_ADVISED_MIXES = ("Q8_0", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K")
_MIN_ADVISED_CONTEXT = 16


class LoadPlan(NamedTuple):
    """A model that has been read and validated, but not yet quantised or compiled."""

    name: str
    checkpoint: ModelCheckpoint
    capacity: int
    """The number of tokens that the model's KV cache will hold."""
    formats: dict[str, str | None]
    """The block format or float type in which each weight will run, or None to leave it in floats."""
    kv_dtype: str


def load(
    model: PathLike,
    device: str = "auto",
    threads: int | None = None,
    *,
    context: int | None = None,
    quantize: str | None = None,
    kv_dtype: str = "auto",
    mesh: Mesh | None = None,
    placement: str | None = None,
) -> Model:
    """Load and compile the language model that a hub id, a folder, a GGUF file or its `hf://` URI names.

    `context` caps the tokens that the KV cache holds. `quantize` names a mix, such as `Q4_K_M`, for the
    matrices that are not quantised already. `kv_dtype` is the type of the KV cache: `float32`, `float16`
    or `q8_0`, where `auto` is float16 for block-quantised weights and float32 otherwise. With a `mesh`, the
    model is placed on its ranks as by `Mesh.compile`, and is placed again on the remaining ranks whenever one
    is lost.
    """
    name = path_str(model)
    session = mesh.session if mesh else Session(device, threads)
    if mesh is None and placement not in (None, "auto", "single"):
        raise ShoalError(f"the placement {placement!r} shares the work among ranks: give a mesh")
    return compile_model(prepare(name, context, quantize, kv_dtype), session, mesh, placement)


def compile_model(prepared: LoadPlan, session: Session, mesh: Mesh | None, placement: str | None) -> Model:
    name, checkpoint, capacity, _, kv_dtype = prepared
    with error_context(f"cannot load {name}"):
        if mesh is None:  # in a mesh, each node checks the memory for its own stage
            _require_memory(prepared)
        if types := _conversions(prepared):
            _warn_of_repacking(checkpoint.weights, types)
            converted = quantized_cache.converted(checkpoint.weights, types, session.threads)
            checkpoint = checkpoint._replace(weights=checkpoint.weights | converted)
    graph, layout = checkpoint.architecture.step(checkpoint.weights, capacity, kv_dtype)
    sizes = step_sizes(**typical_step(capacity))
    if mesh is None:
        program = session.compile(graph, sizes)
        graph.arrays = {}  # the graph has reference cycles, so it would keep the weights after `del model`
        return Model(name, checkpoint, session, program, layout)
    from shoal.mesh.parallel.apply_placement import replan_after_loss

    recover = functools.partial(replan_after_loss, mesh.client, graph, sizes, placement)
    pipeline = mesh.compile(graph, sizes, placement=placement)
    return Model(name, checkpoint, session, pipeline, layout, recover)


def outline(
    model: PathLike, context: int | None = None, quantize: str | None = None, kv_dtype: str = "auto"
) -> tuple[Graph, int]:
    """The graph that `load` would compile, and its context length, for planning.

    No safetensors are downloaded, and no weights are converted.
    """
    prepared = prepare(path_str(model), context, quantize, kv_dtype, outline=True)
    weights = dict(prepared.checkpoint.weights)
    for key, target in _conversions(prepared).items():
        dtype, format = FLOAT_TYPES.get(target, DType.float32), None if target in FLOAT_TYPES else target
        weights[key] = placeholder_weight(weights[key].shape, dtype, format)
    graph = prepared.checkpoint.architecture.graph(weights, prepared.capacity, prepared.kv_dtype)
    return graph, prepared.capacity


def typical_step(capacity: int) -> dict[str, int]:
    """The arguments of `step_sizes` for a typical decode, which the planner optimises a model for."""
    return {"seq": 1, "past": min(_TYPICAL_PAST, capacity - 1), "keep": 1}


def prepare(
    name: str, context: int | None, quantize: str | None, kv_dtype: str = "auto", *, outline: bool = False
) -> LoadPlan:
    """Read and validate a model, and choose its context length and the format of each weight."""
    mix = None if quantize is None else find_mix(quantize)
    require_count("context", context, 1)
    if not isinstance(kv_dtype, str) or kv_dtype.lower() not in ("auto", *KV_DTYPES):
        raise ShoalError(f"kv_dtype must be one of auto, {', '.join(KV_DTYPES)}, and it is {kv_dtype!r}")
    with error_context(f"cannot load {name}"):
        checkpoint = read(name, outline=outline)
    model = checkpoint.architecture
    capacity = min(int(context or min(DEFAULT_CONTEXT, model.rope.unextended_context)), model.context)
    formats = _choose_formats(checkpoint, mix)
    if (kv_dtype := kv_dtype.lower()) == "auto":
        kv_dtype = "float16" if any(format in BLOCK_FORMATS for format in formats.values()) else "float32"
    return LoadPlan(name, checkpoint, capacity, formats, kv_dtype)


def _choose_formats(checkpoint: ModelCheckpoint, mix: Mix | None) -> dict[str, str | None]:
    model, weights, chosen = checkpoint.architecture, checkpoint.weights, {}
    if mix is not None:
        shapes = {name: weight.shape for name, weight in weights.items()}
        chosen = choose_types(mix, shapes, model.num_attention_heads // model.num_key_value_heads)
        if mix.base not in FLOAT_TYPES:  # a matrix whose rows fit no block format keeps its own floats
            chosen = {name: target for name, target in chosen.items() if target not in FLOAT_TYPES}
    return {
        name: weight.runnable_format or chosen.get(name) or (weight.format and _REPACKED_FORMAT)
        for name, weight in weights.items()
    }


def _conversions(prepared: LoadPlan) -> dict[str, str]:
    """The type to convert each weight to, for those that do not run as they are stored.

    A weight that must be assembled from parts of a file is among them, so that the cache keeps it whole.
    """
    types = {}
    for name, format in prepared.formats.items():
        weight = prepared.checkpoint.weights[name]
        if format not in (weight.format, weight.type):
            types[name] = format or "F32"
        elif isinstance(weight, DeferredWeight) and (weight.format or weight.type in FLOAT_TYPES):
            types[name] = weight.type
    return types


def _warn_of_repacking(weights: Mapping[str, Weight], types: Mapping[str, str]) -> None:
    repacked = {name: x for name in types if (x := weights[name]).format and not x.runnable_format}
    if not repacked:
        return
    sources = ", ".join(sorted({weight.type for weight in repacked.values()}))
    targets = ", ".join(sorted({types[name] for name in repacked}))
    before = sum(weight.nbytes for weight in repacked.values())
    after = sum(weight.nbytes_as(types[name]) for name, weight in repacked.items())
    warnings.warn(
        f"Shoal has no kernels for {sources}, so those weights are repacked as {targets}, which takes "
        f"{format_bytes(after)} in place of {format_bytes(before)}",
        stacklevel=1,
    )


def _weight_bytes(checkpoint: ModelCheckpoint, formats: dict[str, str | None]) -> int:
    return sum(weight.nbytes_as(formats[name]) for name, weight in checkpoint.weights.items())


def _require_memory(prepared: LoadPlan) -> None:
    """Raise an error, with advice, if the weights and the KV cache will not fit in this machine's memory."""
    _, checkpoint, capacity, formats, kv_dtype = prepared
    weights = _weight_bytes(checkpoint, formats)
    cache = checkpoint.architecture.cache_bytes(capacity, kv_dtype)
    if weights + cache > usable_memory():
        raise ShoalError(
            f"it needs {format_bytes(weights)} of memory for its weights and {format_bytes(cache)} for a "
            f"context of {capacity} tokens, and this machine has {format_bytes(usable_memory())}: "
            + ", or ".join(_memory_advice(prepared))
        )


def _memory_advice(prepared: LoadPlan) -> Iterator[str]:
    """Yield ways to run a model that is too large, each of which leaves the machine memory to spare."""
    _, checkpoint, capacity, formats, kv_dtype = prepared
    budget, weights = _ADVISED_FRACTION * usable_memory(), _weight_bytes(checkpoint, formats)
    halvings = (capacity >> n for n in range(capacity.bit_length()) if capacity >> n >= _MIN_ADVISED_CONTEXT)
    caches = {context: checkpoint.architecture.cache_bytes(context, kv_dtype) for context in halvings}

    def longest_context(weights: int) -> int:
        return max((context for context, cache in caches.items() if weights + cache <= budget), default=0)

    if context := longest_context(weights):
        yield f"set context (--context) to {context} or less"
    sizes = {x: _weight_bytes(checkpoint, _choose_formats(checkpoint, find_mix(x))) for x in _ADVISED_MIXES}
    contexts = {mix: longest_context(size) for mix, size in sizes.items() if size < weights}
    # The finest mix with room for a useful context is advised, or failing that, the one with the most room.
    mix = max(contexts, key=lambda mix: min(contexts[mix], DEFAULT_CONTEXT // 4), default="")
    if contexts.get(mix):
        shorter = f" --context {contexts[mix]}" * (contexts[mix] < capacity)
        yield f"pack it with quantize (--quantize {mix}{shorter})"
    yield "share it among machines (--world), or use a smaller model or file"
