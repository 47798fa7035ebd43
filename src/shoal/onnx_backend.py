"""ONNX's standard Backend interface, which `onnx.backend.test` drives: `prepare(model).run(inputs)`.

ONNX's device `CPU` means Shoal's `cpu`, and any of Shoal's own device names is accepted too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.onnx import model_io, protobuf, validate
from shoal.formats.onnx.importer import Importer
from shoal.formats.onnx.model_io import Feeds
from shoal.formats.onnx.schema import ModelProto
from shoal.formats.onnx.scope import convert_model
from shoal.formats.onnx.value_kinds import OnnxValue
from shoal.runtime.inputs import unknown_name
from shoal.runtime.program import Program
from shoal.session import Session

try:
    import onnx
    from onnx.backend import base
except ModuleNotFoundError:
    raise ShoalError("shoal.onnx_backend needs the onnx package: pip install onnx") from None

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_MAX_SPECIALIZATIONS = 16


class PreparedModel(base.BackendRep):
    """A compiled ONNX model.

    If the model takes sequences, optionals or tensors of unknown rank, it is compiled lazily, once for each
    combination of shapes and presence that those inputs have.
    """

    def __init__(self, model: ModelProto, session: Session) -> None:
        self._model, self._session = model, session
        body = Importer(model, _no_external_data).body  # an Importer refuses unsupported ops at once
        self._inputs = {info.name: info.type for info in model_io.free_inputs(body)}
        self._polymorphic = [name for name in self._inputs if not model_io.has_known_rank(self._inputs[name])]
        names = [info.name for info in body.output]
        self._outputs: Callable[..., tuple[Any, ...]] = base.namedtupledict("Outputs", names)
        self._programs: dict[object, tuple[Program | None, list[OnnxValue]]] = {}
        if not self._polymorphic:
            self._specialize({})

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """Run the model on a list of inputs in the model's order, a dict by name, or a single array.

        The result is a tuple of the outputs, which can also be indexed by name.
        """
        _check_options(options)
        feeds = self._by_name(inputs)
        program, outputs = self._specialize(feeds)
        arrays = {key: x for name in feeds for key, x in self._flatten(name, feeds).items()}
        results = iter(program.run(arrays) if program else ())
        return self._outputs(*(model_io.unflatten_output(output, results) for output in outputs))

    def _by_name(self, inputs: Any) -> Feeds:
        if isinstance(inputs, Mapping):
            if unknown := [name for name in inputs if name not in self._inputs]:
                raise unknown_name("input", unknown[0], self._inputs)
            return inputs
        ordered = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(ordered) != len(self._inputs):
            raise ShoalError(f"the model takes the inputs {list(self._inputs)}, and got {len(ordered)}")
        return dict(zip(self._inputs, ordered))

    def _flatten(self, name: str, feeds: Feeds) -> Feeds:
        return model_io.flatten_input(name, self._inputs[name], feeds.get(name))

    def _specialize(self, feeds: Feeds) -> tuple[Program | None, list[OnnxValue]]:
        """Return the program for these feeds and its outputs' structure, from the cache or by compiling.

        The program is None if the outputs hold no tensor.
        """
        key = tuple(
            (feeds.get(name) is None, *map(np.shape, self._flatten(name, feeds).values()))
            for name in self._polymorphic
        )
        if (entry := self._programs.get(key)) is None:
            importer = Importer(self._model, _no_external_data, feeds)
            graph = convert_model(importer)
            entry = self._session.compile(graph) if graph.outputs else None, importer.outputs
            self._programs = dict([*self._programs.items(), (key, entry)][-_MAX_SPECIALIZATIONS:])
        return entry


class ShoalBackend(base.Backend):
    @classmethod
    def prepare(
        cls, model: Any, device: str = "CPU", threads: int | None = None, **options: Any
    ) -> PreparedModel:
        """Compile an `onnx.ModelProto`. Anything that Shoal does not support raises a `ShoalError`."""
        _check_options(options)
        return PreparedModel(_decode(model), _session(device, threads))

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **options: Any) -> bool:
        """Return whether the model can be imported and the device is available. Nothing is compiled."""
        try:
            importer = Importer(_decode(model), _no_external_data, {})
            if all(model_io.has_known_rank(each.type) for each in model_io.free_inputs(importer.body)):
                convert_model(importer)
        except ShoalError:
            return False
        return cls.supports_device(device)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Run one `onnx.NodeProto` on a list of arrays, in `opset_version` or by default the newest opset."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, list | tuple) or len(inputs) != len(names):
            raise ShoalError(f"the node takes a list of {len(names)} arrays")
        arrays, helper = dict(zip(names, map(np.asarray, inputs))), onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", options.pop("opset_version", validate.NEWEST_OPSET))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            _session(device, None)
        except ShoalError:
            return False
        return True


def _session(device: str, threads: int | None) -> Session:
    return Session(str(device).lower().replace("cpu:0", "cpu"), threads)


def _decode(model: Any) -> ModelProto:
    """Convert the `onnx` package's ModelProto to the importer's, by serialising and decoding it."""
    if not isinstance(model, onnx.ModelProto):
        raise ShoalError(f"it takes an onnx.ModelProto, and got {type(model).__name__}: see onnx.load")
    try:
        data = model.SerializeToString()
    except Exception as error:  # protobuf raises its own error for a message over 2 GiB
        raise ShoalError(f"the model cannot be serialised: {error}. shoal.load reads larger ones") from None
    return protobuf.decode(ModelProto, memoryview(data))


def _no_external_data(location: str) -> Path:
    raise ShoalError("it is not in the model: load that with onnx.load and its external data, or shoal.load")


def _check_options(options: Mapping[str, Any]) -> None:
    """Refuse unknown options. `rtol` and `atol` are ignored: `onnx.backend.test` passes them along."""
    if unknown := options.keys() - {"rtol", "atol"}:
        raise ShoalError(f"the option {min(unknown)!r} is not supported")


prepare = ShoalBackend.prepare
is_compatible = ShoalBackend.is_compatible
run_model = ShoalBackend.run_model
run_node = ShoalBackend.run_node
supports_device = ShoalBackend.supports_device
