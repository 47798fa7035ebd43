"""Ops whose result shapes depend on their operands' values: nonzero, unique rows and non-maximum
suppression."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shoal.ir import Array, Checks, DType, Sample, TensorType, Value, apply
from shoal.ir.dtypes import ALL, HALF_FLOATS
from shoal.ops.dynamic_shape import DataDependentShape, sample_name

_COMPUTED = tuple(dtype for dtype in ALL if dtype not in HALF_FLOATS)


@dataclass(frozen=True)
class Nonzero(DataDependentShape, stored_as="nonzero"):
    """The coordinates of the true elements, in row-major order, as [axes, count]."""

    samples = (Sample(lambda x: nonzero(x > 0, sample_name(x)).sum(1), [(3, 19)], ALL),)

    def infer(self, check: Checks, x: TensorType) -> TensorType:
        check.dtype([DType.bool], x)
        return TensorType(DType.int64, (x.ndim, self.only_dimension(check)))

    def reference(self, x: Array) -> Array:
        return np.argwhere(x).T


def nonzero(x: Value, name: str) -> Value:
    return apply(Nonzero((name,)), x.astype(DType.bool))


def _unique_sample(x: Value) -> list[Value]:
    first, inverse, counts = unique_rows(x, sample_name(x), False)
    return [first[inverse], counts[inverse]]


@dataclass(frozen=True)
class UniqueRows(DataDependentShape, stored_as="unique_rows"):
    """NumPy's `unique` over a matrix's rows: each distinct row's first index, the inverse indices, and the
    counts.

    The distinct rows are in sorted order if `sorted` is set, and otherwise in order of first appearance.
    """

    sorted: bool

    samples = (Sample(_unique_sample, [(19, 2)], ALL, 0, 2),)

    def infer(self, check: Checks, x: TensorType) -> tuple[TensorType, ...]:
        check.dtype(_COMPUTED, x)
        check.that(x.ndim == 2, "it takes a matrix")
        distinct = TensorType(DType.int64, (self.only_dimension(check),))
        return distinct, TensorType(DType.int64, x.shape[:1]), distinct

    def reference(self, x: Array) -> tuple[Array, ...]:
        rows, axis = (x[:, 0], None) if x.shape[1] == 1 else (x, 0)
        _, first, inverse, counts = np.unique(rows, True, True, True, axis)
        order = np.arange(len(first)) if self.sorted else np.argsort(first)
        return first[order], np.argsort(order)[inverse.ravel()], counts[order]


def unique_rows(x: Value, name: str, sorted: bool) -> tuple[Value, ...]:
    return x.graph.apply(UniqueRows((name,), sorted), x.astype(x.dtype.widened))


def _suppression_sample(corners: Value, scores: Value) -> tuple[Value, ...]:
    graph = corners.graph
    settings = graph.constant(4), graph.constant(0.3), graph.constant(-1.0)
    return graph.apply(NonMaxSuppression((sample_name(corners),)), corners, scores, *settings)


@dataclass(frozen=True)
class NonMaxSuppression(DataDependentShape, stored_as="suppress_overlaps"):
    """Non-maximum suppression, as in ONNX. The result is [count, 3]: the image, class and box index of each
    box kept.

    The operands are the boxes [images, boxes, 4] as two opposite corners, the scores [images, classes,
    boxes], the maximum number of boxes per class, the IoU threshold and the score threshold.
    """

    samples = (Sample(_suppression_sample, [(2, 19, 4), (2, 3, 19)], (DType.float32,)),)

    def infer(
        self, check: Checks, corners: TensorType, scores: TensorType, *settings: TensorType
    ) -> TensorType:
        check.dtype([DType.float32], corners, scores)
        check.that(corners.ndim == scores.ndim == 3, "the boxes and the scores must have three axes")
        for size, wanted in zip(corners.shape, (scores.shape[0], scores.shape[2], 4)):
            check.equal(size, wanted, "the boxes do not match the scores")
        scalars = tuple(TensorType(dtype, ()) for dtype in (DType.int64, DType.float32, DType.float32))
        check.that(settings == scalars, "the settings must be an int64 and two float32 scalars")
        return TensorType(DType.int64, (self.only_dimension(check), 3))

    def reference(
        self, corners: Array, scores: Array, max_boxes: Array, iou_threshold: Array, min_score: Array
    ) -> Array:
        low, high = (pick(corners[..., :2], corners[..., 2:]) for pick in (np.minimum, np.maximum))
        areas, kept = (high - low).prod(-1), []
        for image, kind in np.argwhere((scores > min_score).any(-1)).tolist():
            left = np.flatnonzero(scores[image, kind] > min_score)
            left = left[np.argsort(-scores[image, kind, left], kind="stable")]
            for _ in range(int(max_boxes)):
                if not len(left):
                    break
                best, left = left[0], left[1:]
                kept.append((image, kind, best))
                ends = np.minimum(high[image, left], high[image, best])
                shared = np.maximum(ends - np.maximum(low[image, left], low[image, best]), 0).prod(-1)
                left = left[~(shared / (areas[image, left] + areas[image, best] - shared) > iou_threshold)]
        return np.array(kept, np.int64).reshape(-1, 3)
