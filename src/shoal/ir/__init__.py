"""The graph IR: dtypes, sizes, tensor types, ops, values and graphs."""

from shoal.ir.dtypes import Array, DType, Scalar
from shoal.ir.graph import Graph, Node
from shoal.ir.op import REGISTRY, Factor, Op, RuleContext, Sample, ShardSpec
from shoal.ir.sizes import Dim, Shape, Size
from shoal.ir.tracing import apply
from shoal.ir.types import Checks, TensorType
from shoal.ir.value import Value
from shoal.ir.verify import verify

__all__ = [
    "REGISTRY",
    "Array",
    "Checks",
    "DType",
    "Dim",
    "Factor",
    "Graph",
    "Node",
    "Op",
    "RuleContext",
    "Sample",
    "Scalar",
    "Shape",
    "ShardSpec",
    "Size",
    "TensorType",
    "Value",
    "apply",
    "verify",
]
