"""Random numbers, as a pure function of a key."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from shoal.ir import Array, Checks, DType, Sample, Shape, TensorType, apply
from shoal.ir.op import RuleName
from shoal.ir.sizes import evaluate, product
from shoal.ops.control_flow import HostOp
from shoal.ops.views import fixed
from shoal.system import require_memory


@dataclass(frozen=True)
class Draw(HostOp, stored_as="draw"):
    """float32 from [0, 1), or from the standard normal distribution. The key is a vector of int64."""

    distribution: Literal["uniform", "normal"]
    shape: Shape

    samples = (Sample(lambda key: apply(Draw("normal", (2, 5)), key), [(3,)], (DType.int64,)),)
    missing_rules: ClassVar[Mapping[RuleName, str]] = {"batch": "it takes one key"}

    def infer(self, check: Checks, key: TensorType) -> TensorType:
        check.that(key.dtype is DType.int64 and key.ndim == 1, "the key must be a vector of int64")
        return TensorType(DType.float32, self.shape)

    def reference(self, key: Array) -> Array:
        require_memory(evaluate(product(self.shape), {}) * DType.float32.itemsize, "a draw")
        generator = np.random.default_rng(key.astype(np.uint64))
        draw = generator.random if self.distribution == "uniform" else generator.standard_normal
        return np.asarray(draw(fixed(self.shape), np.float32))
