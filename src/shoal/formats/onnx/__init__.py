"""Reading ONNX. The `onnx` package takes longer to import than a model takes to load, so it is not used."""

from shoal.formats.onnx import converters, protobuf, schema
from shoal.formats.onnx.importer import Importer
from shoal.formats.onnx.scope import convert_model
from shoal.formats.onnx.tensors import Locate
from shoal.ir import Graph

__all__ = ["converters", "read"]


def read(data: memoryview, locate: Locate) -> Graph:
    """The graph of a serialised model. Its weights are views of `data` and of its external data files."""
    return convert_model(Importer(protobuf.decode(schema.Model, data), locate))
