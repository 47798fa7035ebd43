"""From a model's name to a compiled model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from shoal import progress
from shoal.errors import ShoalError
from shoal.formats.files import PathLike, as_text, error_context
from shoal.formats.quantizer import bits_per_weight, fitting_format
from shoal.formats.weight_conversion import Weight
from shoal.ir import Array, DType, Graph
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.llm import checkpoint
from shoal.llm.model import Model
from shoal.llm.validation import require_count
from shoal.session import Session
from shoal.system import cache_folder, format_bytes, usable_memory
from shoal.system.spill import spilled

if TYPE_CHECKING:
    from shoal.mesh import Mesh

DEFAULT_CONTEXT = 8192

_TYPICAL_PAST = 256
_LEAST_FOR_OUTPUT = "Q6_K"
"""The output matrix's errors reach the logits undamped, so it keeps more bits, as in llama.cpp's files."""


class Prepared(NamedTuple):
    """A model that has been read and checked, and is yet to be converted and compiled."""

    name: str
    source: checkpoint.ModelCheckpoint
    capacity: int
    """The tokens that its KV cache is to hold."""
    formats: dict[str, str | None]
    """The format that each weight will run in."""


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
    """Compile the model that a hub id, a folder, a GGUF file or its `hf://` URI names.

    `context` caps the tokens that the model can hold at once. `quantize` names a format, such as `Q8_0`, in
    which to pack the matrices that are not packed already. With a `mesh`, the model is placed on its ranks
    as by `Mesh.compile`, and again on the rest whenever one is lost.
    """
    name = as_text(model)
    session = mesh.session if mesh else Session(device, threads)
    if mesh is None and placement not in (None, "auto", "single"):
        raise ShoalError(f"the placement {placement!r} shares the work among ranks: give a mesh")
    return compile_model(prepare(name, context, quantize), session, mesh, placement)


def compile_model(prepared: Prepared, session: Session, mesh: Mesh | None, placement: str | None) -> Model:
    name, source, capacity, formats = prepared
    with error_context(f"cannot load {name}"):
        size = sum(weight.nbytes_as(formats[key]) for key, weight in source.weights.items())
        if mesh is None:  # in a mesh, each node answers for its own stage
            _require_room(size, source.architecture.cache_bytes(capacity), capacity)
        source = source._replace(weights=_converted(source.weights, formats))
    graph, sizes = source.architecture.graph(source.weights, capacity), decoding_sizes(capacity)
    if mesh is None:
        program = session.compile(graph, sizes)
        graph.arrays = {}  # a graph is a reference cycle, so it would hold the weights after `del model`
        return Model(name, source, session, program, capacity)
    from shoal.mesh.parallel.placement import fallback_for

    recover = functools.partial(fallback_for, mesh.crew, graph, sizes, placement)
    return Model(name, source, session, mesh.compile(graph, sizes, placement=placement), capacity, recover)


def outline(model: PathLike, context: int | None = None, quantize: str | None = None) -> tuple[Graph, int]:
    """The graph that `load` compiles, and its context, for planning. It fetches and converts no weights."""
    _, source, capacity, formats = prepare(as_text(model), context, quantize, outline=True)
    weights = {
        key: x if x.format == formats[key] else checkpoint.blank(x.shape, DType.float32, formats[key])
        for key, x in source.weights.items()
    }
    return source.architecture.graph(weights, capacity), capacity


def decoding_sizes(capacity: int) -> dict[str, int]:
    """Those of a typical step of generation, which is what a plan is made for."""
    return {"seq": 1, "past": min(_TYPICAL_PAST, capacity - 1), "keep": 1}


def prepare(name: str, context: int | None, quantize: str | None, *, outline: bool = False) -> Prepared:
    format = _format(quantize)
    require_count("context", context, 1)
    with error_context(f"cannot load {name}"):
        source = checkpoint.read(name, outline=outline)
    capacity = min(int(context or DEFAULT_CONTEXT), source.architecture.context)
    return Prepared(name, source, capacity, _plan_formats(source, format))


def _format(quantize: object) -> str | None:
    if quantize is not None and str(quantize).upper() not in BLOCK_FORMATS:
        raise ShoalError(f"quantize must be one of {', '.join(BLOCK_FORMATS)}, and it is {quantize!r}")
    return None if quantize is None else str(quantize).upper()


def _plan_formats(source: checkpoint.ModelCheckpoint, wanted: str | None) -> dict[str, str | None]:
    def planned(name: str, weight: Weight) -> str | None:
        if wanted is None or weight.runnable_format or weight.array.ndim < 2:
            return weight.runnable_format
        least = _LEAST_FOR_OUTPUT if name == source.architecture.output_matrix else wanted
        return fitting_format(max(wanted, least, key=bits_per_weight), weight.shape[-1])

    return {name: planned(name, weight) for name, weight in source.weights.items()}


def _require_room(weights: int, cache: int, capacity: int) -> None:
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
    """A program keeps its params beside what its kernels read. On disk, they take no memory while it runs."""
    if not (changing := [name for name, weight in weights.items() if weight.format != formats[name]]):
        return dict(weights)

    def convert() -> Generator[Array]:
        total = sum(weights[name].array.nbytes for name in changing)
        with progress.task("Converting weights", total, "B") as advance:
            for name in changing:
                with error_context(f"the weight {name!r}"):
                    array = weights[name].converted(formats[name]).array
                advance(weights[name].array.nbytes)
                yield array

    try:
        with contextlib.closing(convert()) as converting:
            arrays = spilled(converting, cache_folder())
    except OSError:  # a full or read-only folder
        arrays = list(convert())
    return {**weights, **{name: Weight(array, formats[name]) for name, array in zip(changing, arrays)}}
