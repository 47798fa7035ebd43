"""Loads a language model by name: reads its checkpoint, quantises its weights if asked, and compiles it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING

from shoal.backends import device_traits
from shoal.errors import ShoalError
from shoal.formats.file_io import PathLike, error_context, path_str
from shoal.formats.weight_conversion import FLOAT_TYPES, Weight
from shoal.ir import DType, Graph
from shoal.llm import quantized_cache
from shoal.llm.block_manager import BlockManager
from shoal.llm.checkpoint import ModelCheckpoint
from shoal.llm.engine import Engine
from shoal.llm.generator import TextGenerator
from shoal.llm.load_plan import LoadPlan, conversions, prepare, prepare_draft
from shoal.llm.memory_budget import CacheSize, ServingLimits, choose_cache_size, require_fit
from shoal.llm.model import Model
from shoal.llm.prompts import PromptEncoder
from shoal.llm.runner import ModelRunner
from shoal.llm.speculation.draft_model import DraftModel
from shoal.llm.speculation.speculator import Speculator
from shoal.models.params import placeholder_weight
from shoal.nn.cache import step_sizes
from shoal.runtime.program import Program
from shoal.session import Session
from shoal.system import format_bytes

if TYPE_CHECKING:
    from shoal.mesh import Mesh

_TYPICAL_PAST = 256
"""The number of tokens already in the KV cache that the planner assumes for a decode step."""


def load(
    model: PathLike,
    device: str = "auto",
    threads: int | None = None,
    *,
    context: int | None = None,
    quantize: str | None = None,
    kv_dtype: str = "auto",
    draft: PathLike | None = None,
    speculate: bool = True,
    mesh: Mesh | None = None,
    placement: str | None = None,
) -> Model:
    """Load and compile the language model that a hub id, a folder, a GGUF file or its `hf://` URI names.

    `context` caps the tokens of a prompt and its reply. `quantize` names a mix, such as `Q4_K_M`, for the
    matrices that are not quantised already. `kv_dtype` is the type of the KV cache: `float32`, `float16`
    or `q8_0`, where `auto` is float16 for block-quantised weights and float32 otherwise. `draft` names a
    smaller model with the same vocabulary, whose guesses speed decoding up without changing its results.
    Guesses are also looked up in the context, unless `speculate` is False. With a `mesh`, the model is placed
    on its ranks as by `Mesh.compile`, and is placed again on the remaining ranks whenever one is lost.
    """
    name, draft = path_str(model), None if draft is None else path_str(draft)
    session = mesh.session if mesh else Session(device, threads)
    if mesh is None and placement not in (None, "auto", "single"):
        raise ShoalError(f"the placement {placement!r} shares the work among ranks: give a mesh")
    if draft is not None and not speculate:
        raise ShoalError("a draft model is for speculation: leave out speculate=False")
    prepared = prepare(name, context, quantize, kv_dtype)
    draft_plan = prepare_draft(draft, prepared)
    return Model(start_engine(prepared, session, mesh, placement, draft_plan, speculate=speculate))


def start_engine(
    prepared: LoadPlan,
    session: Session,
    mesh: Mesh | None = None,
    placement: str | None = None,
    draft: LoadPlan | None = None,
    serving: ServingLimits | None = None,
    *,
    speculate: bool = True,
) -> TextGenerator:
    """Compile a model, and its draft model if it has one, and put an engine over them."""
    with error_context(f"cannot load {prepared.name}"):
        if mesh is None:  # in a mesh, each node checks the memory for its own stage
            require_fit(prepared)
        is_lazy = mesh is None and device_traits(session.device).is_host
        size = choose_cache_size(prepared, serving, is_lazy=is_lazy)
    checkpoint, graph, blocks = _build_step(prepared, size, session)
    sizes, recover = step_sizes(**typical_step(prepared.capacity)), None
    if mesh is None:
        runner = ModelRunner(_compile(graph, sizes, session), blocks)
    else:
        from shoal.mesh.parallel.apply_placement import replan_after_loss

        recover = functools.partial(replan_after_loss, mesh.client, graph, sizes, placement)
        runner = ModelRunner(mesh.compile(graph, sizes, placement=placement), blocks)
    draft_model = draft and _start_draft_model(draft, checkpoint, size, session)
    engine = Engine(runner, size.max_running, Speculator(blocks, draft_model, speculate), recover)
    return TextGenerator(PromptEncoder(prepared.name, checkpoint, prepared.capacity), engine, session)


def _build_step(
    prepared: LoadPlan, size: CacheSize, session: Session
) -> tuple[ModelCheckpoint, Graph, BlockManager]:
    """Convert the weights that need it, and return them with the graph of a step and its cache's manager."""
    name, checkpoint, capacity, _, kv_dtype = prepared
    with error_context(f"cannot load {name}"):
        if types := conversions(prepared):
            _warn_of_repacking(checkpoint.weights, types)
            converted = quantized_cache.converted(checkpoint.weights, types, session.threads)
            checkpoint = checkpoint._replace(weights=checkpoint.weights | converted)
    model = checkpoint.architecture
    graph, layout = model.step(checkpoint.weights, capacity, kv_dtype, size.sequences, size.tokens)
    return checkpoint, graph, BlockManager(layout, frugal=size.is_frugal)


def _compile(graph: Graph, sizes: Mapping[str, int], session: Session) -> Program:
    program = session.compile(graph, sizes)
    graph.arrays = {}  # the graph has reference cycles, so it would keep the weights after `del model`
    return program


def _start_draft_model(
    draft: LoadPlan, main: ModelCheckpoint, size: CacheSize, session: Session
) -> DraftModel:
    with error_context(f"cannot load {draft.name}"):
        require_fit(draft)
    checkpoint, graph, blocks = _build_step(draft, size, session)
    runner = ModelRunner(_compile(graph, step_sizes(**typical_step(draft.capacity)), session), blocks)
    draft_bytes, main_bytes = (x.architecture.bytes_per_token(x.weights) for x in (checkpoint, main))
    vocabulary = min(x.architecture.vocab_size for x in (checkpoint, main))
    return DraftModel(runner, vocabulary, draft_bytes / main_bytes)


def outline(
    model: PathLike, context: int | None = None, quantize: str | None = None, kv_dtype: str = "auto"
) -> tuple[Graph, int]:
    """The graph that `load` would compile, and its context length, for planning.

    No safetensors are downloaded, and no weights are converted.
    """
    prepared = prepare(path_str(model), context, quantize, kv_dtype, outline=True)
    weights = dict(prepared.checkpoint.weights)
    for key, target in conversions(prepared).items():
        dtype, format = FLOAT_TYPES.get(target, DType.float32), None if target in FLOAT_TYPES else target
        weights[key] = placeholder_weight(weights[key].shape, dtype, format)
    graph = prepared.checkpoint.architecture.graph(weights, prepared.capacity, prepared.kv_dtype)
    return graph, prepared.capacity


def typical_step(capacity: int) -> dict[str, int]:
    """The arguments of `step_sizes` for a typical decode, which the planner optimises a model for."""
    return {"seq": 1, "past": min(_TYPICAL_PAST, capacity - 1), "keep": 1}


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
