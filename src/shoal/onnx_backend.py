"""ONNX's standard Backend interface, which `onnx.backend.test` drives: `prepare(model).run(inputs)`.

The device `CPU` is Shoal's `cpu`, and any of Shoal's own names may stand in its place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.onnx import model_io, protobuf, schema, validate
from shoal.formats.onnx.importer import Importer
from shoal.formats.onnx.scope import convert_model
from shoal.formats.onnx.values import Item
from shoal.runtime.inputs import unknown_name
from shoal.runtime.program import Program
from shoal.session import Session

try:
    import onnx
    from onnx.backend import base
except ModuleNotFoundError:
    raise ShoalError("shoal.onnx_backend needs the onnx package: pip install onnx") from None

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_MOST_VARIANTS = 16


class PreparedModel(base.BackendRep):
    """A compiled model. One that takes sequences, optionals or tensors of any number of axes is compiled when
    it runs, for each form that those take."""

    def __init__(self, model: schema.Model, session: Session) -> None:
        importer = Importer(model, _no_external_data)
        validate.check_support(importer.body, importer.functions)
        self._model, self._session = model, session
        self._inputs = {each.name: each.type for each in model_io.free_inputs(importer.body)}
        self._open = [
            name for name, declared in self._inputs.items() if not model_io.has_known_rank(declared)
        ]
        self._outputs: Any = base.namedtupledict("Outputs", [each.name for each in importer.body.outputs])
        self._variants: dict[object, tuple[Program | None, list[Item]]] = {}
        if not self._open:
            self._variant({})

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict by name, or a lone array. The outputs can be
        indexed by position or by name."""
        _refuse_options(options)
        given = self._by_name(inputs)
        program, outputs = self._variant(given)
        arrays = dict(pair for name in given for pair in self._taken_apart(name, given))
        results = iter(program.run(arrays) if program else ())
        named: tuple[Any, ...] = self._outputs(
            *(model_io.unflatten_output(item, results) for item in outputs)
        )
        return named

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            if unknown := [name for name in inputs if name not in self._inputs]:
                raise unknown_name("input", unknown[0], self._inputs)
            return inputs
        listed = inputs if isinstance(inputs, list | tuple) else [inputs]
        if len(listed) != len(self._inputs):
            raise ShoalError(f"the model takes the inputs {list(self._inputs)}, and got {len(listed)}")
        return dict(zip(self._inputs, listed))

    def _taken_apart(self, name: str, given: Mapping[str, Any]) -> list[tuple[str, Any]]:
        return list(model_io.flatten_input(name, self._inputs[name], given.get(name)))

    def _variant(self, given: Mapping[str, Any]) -> tuple[Program | None, list[Item]]:
        key = tuple(
            (given.get(name) is None, *(np.shape(part) for _, part in self._taken_apart(name, given)))
            for name in self._open
        )
        if (variant := self._variants.get(key)) is None:
            importer = Importer(self._model, _no_external_data, given)
            graph = convert_model(importer)
            variant = self._session.compile(graph) if graph.outputs else None, importer.outputs
            self._variants = dict([*self._variants.items(), (key, variant)][-_MOST_VARIANTS:])
        return variant


class ShoalBackend(base.Backend):
    @classmethod
    def prepare(
        cls, model: Any, device: str = "CPU", threads: int | None = None, **options: Any
    ) -> PreparedModel:
        """Compile an `onnx.ModelProto`. What Shoal does not support is refused with a `ShoalError`."""
        _refuse_options(options)
        return PreparedModel(_decoded(model), _session(device, threads))

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **options: Any) -> bool:
        """Whether the model can be imported. Nothing is compiled."""
        try:
            importer = Importer(_decoded(model), _no_external_data, {})
            validate.check_support(importer.body, importer.functions)
            if all(model_io.has_known_rank(each.type) for each in model_io.free_inputs(importer.body)):
                convert_model(importer)
        except ShoalError:
            return False
        return cls.supports_device(device)

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        """Run an `onnx.NodeProto` on a list of arrays, in the newest opset or else in `opset_version`."""
        names: Sequence[str] = [name for name in node.input if name]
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


def _decoded(model: Any) -> schema.Model:
    if not isinstance(model, onnx.ModelProto):
        raise ShoalError(f"it takes an onnx.ModelProto, and got {type(model).__name__}: see onnx.load")
    try:
        data = model.SerializeToString()
    except Exception as error:  # protobuf's own, for a message of over 2 GiB
        raise ShoalError(f"the model cannot be serialised: {error}. shoal.load reads larger ones") from None
    return protobuf.decode(schema.Model, memoryview(data))


def _no_external_data(location: str) -> Path:
    raise ShoalError("it is not in the model: load that with onnx.load and its external data, or shoal.load")


def _refuse_options(options: Mapping[str, Any]) -> None:
    """`onnx.backend.test` passes a case's tolerances along."""
    if unknown := options.keys() - {"rtol", "atol"}:
        raise ShoalError(f"the option {min(unknown)!r} is not supported")


prepare = ShoalBackend.prepare
is_compatible = ShoalBackend.is_compatible
run_model = ShoalBackend.run_model
run_node = ShoalBackend.run_node
supports_device = ShoalBackend.supports_device
