"""The parts of onnx.proto that the importer reads."""

from __future__ import annotations

from collections.abc import Sequence

from shoal.formats.onnx.protobuf import Message, field


class Entry(Message):
    key: str = field(1, "text", "")
    value: str = field(2, "text", "")


class Tensor(Message):
    dims: Sequence[int] = field(1, "integer", ())
    data_type: int = field(2, "integer", 0)
    segment: memoryview | None = field(3, "bytes")
    float_data: memoryview | bytearray | None = field(4, "fixed32s")
    int32_data: memoryview | bytearray | None = field(5, "varints")
    int64_data: memoryview | bytearray | None = field(7, "varints")
    name: str = field(8, "text", "")
    raw_data: memoryview | None = field(9, "bytes")
    double_data: memoryview | bytearray | None = field(10, "fixed64s")
    uint64_data: memoryview | bytearray | None = field(11, "varints")
    external_data: Sequence[Entry] = field(13, "Entry", ())
    data_location: int = field(14, "integer", 0)


class Dimension(Message):
    is_oneof = True

    value: int = field(1, "integer", -1)
    name: str = field(2, "text", "")


class TensorShape(Message):
    dims: Sequence[Dimension] = field(1, "Dimension", ())


class TensorType(Message):
    data_type: int = field(1, "integer", 0)
    shape: TensorShape | None = field(2, "TensorShape")


class Holder(Message):
    element: Type | None = field(1, "Type")


class Type(Message):
    is_oneof = True

    tensor: TensorType | None = field(1, "TensorType")
    sequence: Holder | None = field(4, "Holder")
    map: memoryview | None = field(5, "bytes")
    opaque: memoryview | None = field(7, "bytes")
    sparse_tensor: memoryview | None = field(8, "bytes")
    optional: Holder | None = field(9, "Holder")


class ValueInfo(Message):
    name: str = field(1, "text", "")
    type: Type | None = field(2, "Type")


class Attribute(Message):
    name: str = field(1, "text", "")
    real: float = field(2, "float", 0.0)
    integer: int = field(3, "integer", 0)
    text: memoryview | bytes = field(4, "bytes", b"")
    tensor: Tensor | None = field(5, "Tensor")
    graph: Graph | None = field(6, "Graph")
    reals: Sequence[float] = field(7, "float", ())
    integers: Sequence[int] = field(8, "integer", ())
    texts: Sequence[memoryview] = field(9, "bytes", ())
    held_type: Type | None = field(14, "Type")
    type: int = field(20, "integer", 0)
    reference: str = field(21, "text", "")
    """Inside a function, the caller's attribute that stands for this one."""


class Node(Message):
    inputs: Sequence[str] = field(1, "text", ())
    outputs: Sequence[str] = field(2, "text", ())
    name: str = field(3, "text", "")
    op_type: str = field(4, "text", "")
    attributes: Sequence[Attribute] = field(5, "Attribute", ())
    domain: str = field(7, "text", "")
    overload: str = field(8, "text", "")

    @property
    def subgraphs(self) -> list[Graph]:
        return [attribute.graph for attribute in self.attributes if attribute.graph]


class Graph(Message):
    nodes: Sequence[Node] = field(1, "Node", ())
    name: str = field(2, "text", "")
    initializers: Sequence[Tensor] = field(5, "Tensor", ())
    inputs: Sequence[ValueInfo] = field(11, "ValueInfo", ())
    outputs: Sequence[ValueInfo] = field(12, "ValueInfo", ())
    sparse_initializers: Sequence[memoryview] = field(15, "bytes", ())


class Opset(Message):
    domain: str = field(1, "text", "")
    version: int = field(2, "integer", 0)


class Function(Message):
    name: str = field(1, "text", "")
    inputs: Sequence[str] = field(4, "text", ())
    outputs: Sequence[str] = field(5, "text", ())
    attribute_names: Sequence[str] = field(6, "text", ())
    nodes: Sequence[Node] = field(7, "Node", ())
    opsets: Sequence[Opset] = field(9, "Opset", ())
    domain: str = field(10, "text", "")
    defaults: Sequence[Attribute] = field(11, "Attribute", ())
    overload: str = field(13, "text", "")


class Model(Message):
    graph: Graph | None = field(7, "Graph")
    opsets: Sequence[Opset] = field(8, "Opset", ())
    functions: Sequence[Function] = field(25, "Function", ())
