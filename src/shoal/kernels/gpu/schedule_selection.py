"""Which schedule carries out a template, at a run's sizes. Each template has only a few to choose from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from shoal.ir import DType, Size
from shoal.ir.sizes import ceil_divide, product
from shoal.kernels.common.builder import power_of_two_from
from shoal.kernels.gpu.attention import MergeSplitKV, QueryAttention, SplitKV, TiledAttention
from shoal.kernels.gpu.builder import THREADS, Gpu, Kernel, lanes_for
from shoal.kernels.gpu.gemm import Gemm, Gemv, QuantizedGemv, right_matrix
from shoal.kernels.gpu.map_reduce import Map, Reduce
from shoal.kernels.gpu.scatter import SharedScatter
from shoal.kernels.gpu.tiles import SQUARE
from shoal.kernels.lang.layout import Layout
from shoal.kernels.specs.attention import AttentionSpec
from shoal.kernels.specs.body import Step, body_steps
from shoal.kernels.specs.map_reduce import MapReduceSpec
from shoal.kernels.specs.matmul import MatmulSpec, QuantizedMatmulSpec
from shoal.kernels.specs.scatter import LONGEST_PLAIN_SUM, ScatterSpec
from shoal.kernels.specs.template import Access, Template

Measure: TypeAlias = Callable[[Size], int]
SCRATCH_BUFFERS = 2
_FEW_ROWS = 4
_ENOUGH_GROUPS = 128
"""About as many workgroups as a large card runs side by side."""
_LEAST_BLAS_PRODUCTS = 1 << 22
_VECTORS_A_THREAD = 5
_MOST_UNSHARED_KEYS = 2 * THREADS
_SHARES_OF_KEYS = 16


class Matrices(NamedTuple):
    """A batch of matrices in one of a launch's buffers. The offset and the strides count elements."""

    buffer: int
    offset: int
    batch_stride: int
    row_stride: int
    column_stride: int


class BlasGemm(NamedTuple):
    """A product for the vendor's library. Each matrix has a stride of 1 one way, and the other way a stride
    no less than its length. The result is row-major."""

    dtype: DType
    batch: int
    rows: int
    depth: int
    columns: int
    left: Matrices
    right: Matrices
    result: Matrices


class Choice(NamedTuple):
    steps: Sequence[Kernel | BlasGemm]
    scratch: Sequence[int] = ()
    """The bytes in each of up to `SCRATCH_BUFFERS` buffers, whose positions follow the template's own."""


@functools.singledispatch
def choose(template: Template, at: Measure, gpu: Gpu) -> Choice:
    raise NotImplementedError(f"{template.name} has no workgroup schedule")


@choose.register
def _sweep(sweep: MapReduceSpec, at: Measure, gpu: Gpu) -> Choice:
    domain = outer, span, inner = sweep.outer, sweep.span, sweep.inner
    if not body_steps(sweep.body, "reduce"):
        return Choice([Map(sweep.buffers, domain, sweep.body)])
    if inner != 1:
        columns = at(outer * inner) // lanes_for(inner)
        alone = at(span) <= 16 or columns >= _ENOUGH_GROUPS * THREADS
        team = 1 if alone else 32 if at(span) < 1024 or columns >= 8 * _ENOUGH_GROUPS else 128
    elif isinstance(span, int):
        team = _team_for(span // lanes_for(span))
    else:
        team = 32 if at(span) <= 1024 else THREADS
    return Choice([Reduce(sweep.buffers, domain, sweep.body, team)])


def _team_for(vectors: int) -> int:
    """Enough threads to read whole cache lines, and to leave each only a few vectors."""
    wanted = max(min(vectors, 32), -(-vectors // _VECTORS_A_THREAD))
    return min(power_of_two_from(wanted), THREADS)


@choose.register
def _matmul(op: MatmulSpec, at: Measure, gpu: Gpu) -> Choice:
    batch, rows, depth = op.left.layout.shape
    if at(rows) <= _FEW_ROWS:
        trial = Gemv(op.buffers, op, 32)
        fitted = trial.along_depth and isinstance(depth, int)
        team = _team_for(at(depth) // trial.lanes) if fitted else trial.team
        return Choice([Gemv(op.buffers, op, team)])
    if gpu.has_blas and at(op.flops) >= 2 * _LEAST_BLAS_PRODUCTS and (choice := _through_blas(op, at)):
        return choice
    large = min(at(rows), at(op.columns)) >= 2 * SQUARE and op.dtype.itemsize <= 4
    tiles = at(batch * ceil_divide(rows, 2 * SQUARE) * ceil_divide(op.columns, 2 * SQUARE))
    return Choice([Gemm(op.buffers, op, 2 * SQUARE if large and tiles >= _ENOUGH_GROUPS else SQUARE)])


def _through_blas(op: MatmulSpec, at: Measure) -> Choice | None:
    """The library's product, after widening any 16-bit weights, and before the fused steps."""
    batch, rows, depth = op.left.layout.shape
    domain, right = (batch, rows, op.columns), right_matrix(op)
    buffers, (results, widened) = (
        (*op.buffers, op.dtype, op.dtype),
        range(len(op.buffers), len(op.buffers) + 2),
    )
    before: list[Kernel] = []
    if (stored := op.buffers[right.buffer]) is not op.dtype:
        source = right.swapped().layout
        dense = Layout.dense(source.shape)
        load, cast = Step("load", stored, (), source, right.buffer), Step("cast", op.dtype, (0,))
        before = [Map(buffers, source.shape, (load, cast, Step("store", op.dtype, (1,), dense, widened)))]
        right = Access(widened, dense).swapped()
    target, after = Access(results, Layout.dense(domain)), []
    if [step.op for step in op.body] == ["result", "store"] and op.body[1].layout == target.layout:
        target = op.body[1].access
    else:
        load = Step("load", op.dtype, (), target.layout, results)
        after = [Map(buffers, domain, tuple(load if step.op == "result" else step for step in op.body))]
    matrices = [found for access in (op.left, right, target) if (found := _matrices(access, at))]
    if op.dtype.kind != "f" or len(matrices) < 3:
        return None
    gemm = BlasGemm(op.dtype, at(batch), at(rows), at(depth), at(op.columns), *matrices)
    counts = [product(domain) if after else 0, product(right.layout.shape) if before else 0]
    return Choice([*before, gemm, *after], [at(count) * op.dtype.itemsize for count in counts])


def _matrices(access: Access, at: Measure) -> Matrices | None:
    axes, (_, rows, columns) = access.layout.axes, map(at, access.layout.shape)
    if any(len(axis) > 1 for axis in axes):
        return None
    batch, down, along = (at(axis[0].stride) if axis else 0 for axis in axes)
    plain = batch >= 0 and ((along == 1 and down >= columns) or (down == 1 and along >= rows))
    return Matrices(access.buffer, at(access.layout.offset), batch, down, along) if plain else None


@choose.register
def _quantised(op: QuantizedMatmulSpec, at: Measure, gpu: Gpu) -> Choice:
    return Choice([QuantizedGemv(op.buffers, op, 1 if at(op.left.layout.shape[1]) <= 2 else _FEW_ROWS)])


@choose.register
def _attention(op: AttentionSpec, at: Measure, gpu: Gpu) -> Choice:
    batch, queries, _ = map(at, op.queries.layout.shape)
    if queries > _FEW_ROWS:
        return Choice([TiledAttention(op.buffers, op)])
    if batch * queries >= _ENOUGH_GROUPS or at(op.keys.layout.shape[1]) <= _MOST_UNSHARED_KEYS:
        return Choice([QueryAttention(op.buffers, op)])
    buffers, shares = (*op.buffers, op.dtype, op.dtype), SplitKV.of(op, _SHARES_OF_KEYS)
    scratch = [at(product(access.layout.shape)) * op.dtype.itemsize for access in shares]
    return Choice([QueryAttention(buffers, op, shares), MergeSplitKV(buffers, op, shares)], scratch)


@choose.register
def _scatter(op: ScatterSpec, at: Measure, gpu: Gpu) -> Choice:
    if op.can_drift and at(op.updates.layout.shape[1]) > LONGEST_PLAIN_SUM:
        kernel, scratch = SharedScatter.compensated(op)
        return Choice([kernel], [at(scratch)])
    return Choice([SharedScatter(op.buffers, op)])
