"""Loads a language model by name: reads its checkpoint, quantises its weights if asked, and compiles it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from shoal import progress
from shoal.errors import ShoalError
from shoal.formats.file_io import PathLike, error_context, path_str
from shoal.formats.quantizer import bits_per_weight, format_for_row_length
from shoal.formats.weight_conversion import QUANTIZABLE_FORMATS, Weight
from shoal.ir import Array, DType, Graph
from shoal.llm.argument_checks import require_count
from shoal.llm.checkpoint import ModelCheckpoint, read
from shoal.llm.model import Model
from shoal.models.params import placeholder_weight
from shoal.session import Session
from shoal.system import cache_folder, format_bytes, usable_memory
from shoal.system.spill_to_disk import spilled

if TYPE_CHECKING:
    from shoal.mesh import Mesh

DEFAULT_CONTEXT = 8192

_TYPICAL_PAST = 256
"""The number of tokens already in the KV cache that the planner assumes for a decode step."""
_MIN_OUTPUT_FORMAT = "Q6_K"
"""The coarsest quantisation of the output projection. Its errors go straight into the logits, so it keeps
more bits than other weights, as in llama.cpp's files."""


class LoadPlan(NamedTuple):
    """A model that has been read and validated, but not yet quantised or compiled."""

    name: str
    checkpoint: ModelCheckpoint
    capacity: int
    """The number of tokens that the model's KV cache will hold."""
    formats: dict[str, str | None]
    """The block format in which each weight will run, or None for a weight that stays in floats."""


def load(
    model: PathLike,
    device: str = "auto",
    threads: int | None = None,
    *,
    context: int | None = None,
    quantize: str | None = None,
    mesh: Mesh | None = None,
    placement: str | None = None,
) -> Model:
    """Load and compile the language model that a hub id, a folder, a GGUF file or its `hf://` URI names.

    `context` caps the tokens that the KV cache holds. `quantize` names a format, such as `Q8_0`, for the
    matrices that are not quantised already. With a `mesh`, the model is placed on its ranks as by
    `Mesh.compile`, and is placed again on the remaining ranks whenever one is lost.
    """
    name = path_str(model)
    session = mesh.session if mesh else Session(device, threads)
    if mesh is None and placement not in (None, "auto", "single"):
        raise ShoalError(f"the placement {placement!r} shares the work among ranks: give a mesh")
    return compile_model(prepare(name, context, quantize), session, mesh, placement)


def compile_model(prepared: LoadPlan, session: Session, mesh: Mesh | None, placement: str | None) -> Model:
    name, checkpoint, capacity, formats = prepared
    with error_context(f"cannot load {name}"):
        size = sum(weight.nbytes_as(formats[key]) for key, weight in checkpoint.weights.items())
        if mesh is None:  # in a mesh, each node checks the memory for its own stage
            _require_memory(size, checkpoint.architecture.cache_bytes(capacity), capacity)
        checkpoint = checkpoint._replace(weights=_converted(checkpoint.weights, formats))
    graph, sizes = checkpoint.architecture.graph(checkpoint.weights, capacity), decode_sizes(capacity)
    if mesh is None:
        program = session.compile(graph, sizes)
        graph.arrays = {}  # the graph has reference cycles, so it would keep the weights after `del model`
        return Model(name, checkpoint, session, program, capacity)
    from shoal.mesh.parallel.apply_placement import replan_after_loss

    recover = functools.partial(replan_after_loss, mesh.client, graph, sizes, placement)
    pipeline = mesh.compile(graph, sizes, placement=placement)
    return Model(name, checkpoint, session, pipeline, capacity, recover)


def outline(model: PathLike, context: int | None = None, quantize: str | None = None) -> tuple[Graph, int]:
    """The graph that `load` would compile, and its context length, for planning.

    No safetensors are downloaded, and no weights are converted.
    """
    _, checkpoint, capacity, formats = prepare(path_str(model), context, quantize, outline=True)
    weights = {
        key: x if x.format == formats[key] else placeholder_weight(x.shape, DType.float32, formats[key])
        for key, x in checkpoint.weights.items()
    }
    return checkpoint.architecture.graph(weights, capacity), capacity


def decode_sizes(capacity: int) -> dict[str, int]:
    """The dynamic sizes of a typical decode step, which is what the planner optimises a model for."""
    return {"seq": 1, "past": min(_TYPICAL_PAST, capacity - 1), "keep": 1}


def prepare(name: str, context: int | None, quantize: str | None, *, outline: bool = False) -> LoadPlan:
    """Read and validate a model, and choose its context length and the format of each weight."""
    format = None if quantize is None else str(quantize).upper()
    if format not in (None, *QUANTIZABLE_FORMATS):
        raise ShoalError(f"quantize must be one of {', '.join(QUANTIZABLE_FORMATS)}, and it is {quantize!r}")
    require_count("context", context, 1)
    with error_context(f"cannot load {name}"):
        checkpoint = read(name, outline=outline)
    model = checkpoint.architecture
    capacity = min(int(context or min(DEFAULT_CONTEXT, model.rope.unextended_context)), model.context)
    return LoadPlan(name, checkpoint, capacity, _choose_formats(checkpoint, format))


def _choose_formats(checkpoint: ModelCheckpoint, requested: str | None) -> dict[str, str | None]:
    def planned(name: str, weight: Weight) -> str | None:
        if requested is None or weight.runnable_format or weight.array.ndim < 2:
            return weight.runnable_format
        minimum = _MIN_OUTPUT_FORMAT if name == checkpoint.architecture.output_matrix else requested
        return format_for_row_length(max(requested, minimum, key=bits_per_weight), weight.shape[-1])

    return {name: planned(name, weight) for name, weight in checkpoint.weights.items()}


def _require_memory(weights: int, cache: int, capacity: int) -> None:
    """Raise an error, with advice, if the weights and the KV cache will not fit in this machine's memory."""
    spare = usable_memory() - weights
    if cache <= spare:
        return
    advice = "use a smaller model, or pack this one with quantize (--quantize Q4_0)"
    if (fitting := capacity * spare // cache) > 0:
        advice = f"set context (--context) to {fitting} or less, {advice}"
    raise ShoalError(
        f"it needs {format_bytes(weights)} of memory for its weights and {format_bytes(cache)} for a context "
        f"of {capacity} tokens, and this machine has {format_bytes(usable_memory())}: {advice}"
    )


def _converted(weights: Mapping[str, Weight], formats: Mapping[str, str | None]) -> dict[str, Weight]:
    """Convert weights to their run-time formats, into a memory-mapped file if possible.

    A program keeps its params as well as the packed copies that its kernels read. Params that are mapped from
    disk take no memory while it runs.
    """
    if not (pending := [name for name, weight in weights.items() if weight.format != formats[name]]):
        return dict(weights)

    def convert() -> Generator[Array]:
        total = sum(weights[name].array.nbytes for name in pending)
        with progress.task("Converting weights", total, "B") as advance:
            for name in pending:
                with error_context(f"the weight {name!r}"):
                    array = weights[name].converted(formats[name]).array
                advance(weights[name].array.nbytes)
                yield array

    try:
        with contextlib.closing(convert()) as converting:
            arrays = spilled(converting, cache_folder())
    except OSError:  # the cache folder is full or read-only, so the weights stay in memory
        arrays = list(convert())
    return {**weights, **{name: Weight(array, formats[name]) for name, array in zip(pending, arrays)}}
