"""The table of converters, and what each is told about its node.

A converter takes a `FxNodeContext` and then the op's own arguments, with Values for tensors and sizes for
symbolic integers. Its results are given PyTorch's dtypes and axes of size 1 afterwards, so it need not mind
those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from shoal import ops
from shoal.ir import Dim, DType, Graph, Shape, Size, TensorType, Value
from shoal.ir.rewrite import inline
from shoal.ir.sizes import evaluate, names_in
from shoal.ops.views import narrow
from shoal.transforms.reverse_mode import pull_back

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


class Unsupported(Exception):
    """A node must run in PyTorch. Any argument ends the phrase that begins with the op's name."""


class Operands(Protocol):
    def common_dtype(self) -> DType:
        """The dtype in which PyTorch lets the first two meet."""

    def storage_order(self) -> list[int]:
        """The axes of the first as they lie in its storage, which it must fill."""


class FxNodeContext(NamedTuple):
    graph: Graph
    types: Sequence[Any]
    """Each result's type, or None for one that is not wanted."""
    examples: Mapping[str, int]
    operands: Operands
    origin: str

    @property
    def shape(self) -> Shape:
        shape: Shape = self.types[0].shape
        return shape

    @property
    def dtype(self) -> DType:
        dtype: DType = self.types[0].dtype
        return dtype

    def value(self, x: Any, dtype: DType | None = None) -> Value:
        """A tensor or a number as `dtype`, or else as the type that the result is computed in."""
        dtype = dtype or self.dtype.widened
        if isinstance(x, complex):
            raise Unsupported("on complex numbers")
        if not isinstance(x, Value):
            exact = DType.float64 if isinstance(x, float) else None
            x = self.graph.constant(x, dtype if dtype.kind == "f" and not isinstance(x, Dim) else exact)
        if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
            x = ops.cast(x, DType.int64)  # PyTorch wraps where Shoal would saturate
        return ops.cast(x, dtype)

    def filled(self, number: Any, tensor: TensorType) -> Value:
        return ops.broadcast_to(self.value(number, tensor.dtype), tensor.shape)

    def is_negative(self, position: Size) -> bool:
        """Whether a position counts from the end. PyTorch traces again if the sign of one changes."""
        if not isinstance(position, int | Dim) or not names_in(position) <= self.examples.keys():
            raise Unsupported("at a position that depends on data")
        return evaluate(position, self.examples) < 0

    def gradients(self, function: Callable[..., Value], operands: Sequence[Value], d: Value) -> list[Value]:
        """What Shoal's own derivatives give each operand, if `d` is the gradient of the function's result."""
        forward = Graph()
        with forward.building(self.origin):
            inputs = [forward.input(f"x{n}", x.shape, x.dtype.widened) for n, x in enumerate(operands)]
            forward.set_outputs(y=function(*inputs))
        backward, found = pull_back(forward, list(forward.inputs), {"y": "d"})
        backward.set_outputs(*found)
        seed = conformed(wide(d), forward.outputs["y"].type)
        return inline(backward, self.graph, [*map(wide, operands), seed])


def converts(names: str) -> Callable[[Converter], Converter]:
    """Register for ops such as `add`, with all its overloads, `max.dim` or `prims.iota`."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names.split(), converter))
        return converter

    return register


def converter_for(target: Any) -> Callable[..., Any] | None:
    if not hasattr(target, "overloadpacket"):
        ours = getattr(target, "__module__", "").startswith("shoal.")
        return CONVERTERS.get(target.__name__) if ours else None
    if target._schema.is_mutable:
        return None
    names = (str(each).removeprefix("aten.") for each in (target, target.overloadpacket))
    return next(filter(None, map(CONVERTERS.get, names)), None)


def wide(x: Value) -> Value:
    """16-bit floats as float32, so that an op of several steps rounds once, as it does in PyTorch."""
    return ops.cast(x, x.dtype.widened)


def conformed(x: Value, wanted: TensorType) -> Value:
    """`x` with another dtype, other axes of size 1, and another spelling of its dynamic sizes."""
    x = ops.cast(x, wanted.dtype)
    long, sizes = ([n for n in shape if n != 1] for shape in (x.shape, wanted.shape))
    if long != sizes and len(long) == len(sizes):
        x = x.reshape(long)
        for axis, (ours, theirs) in enumerate(zip(long, sizes)):
            x = x if isinstance(ours - theirs, int) else narrow(x, axis, 0, theirs)
    return x.reshape(wanted.shape)
