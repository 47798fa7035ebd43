"""The registry of ONNX op converters, and the binding of a node's operands and attributes to their arguments.

A converter's signature is its op's schema. A first parameter named `ctx`, if there is one, receives the
`NodeContext`. The other positional parameters take the node's operands in order. Any parameter that is not a
`Value` or an `OnnxValue` may instead take the attribute of its name. A parameter of type `Attributes`
collects the remaining attributes, to forward with `bind` or `NodeContext.as_op`. An operand or attribute that
matches no parameter is an error. A parameter is optional if it has a default or is annotated `X | None`, so a
required operand can follow an optional one, as ONNX allows.

| Annotation | What it accepts |
|---|---|
| `Value` | Any tensor |
| `ValueOrAttr` | Any tensor, or the attribute that older opsets have in its place, as a constant |
| `OnnxValue` | Any operand, including low-precision tensors, sequences and optionals |
| `Size`, `Sizes` | Non-negative integers. Those known only at run time become dynamic dimensions. |
| `bool`, `DType` | An integer attribute that is a flag, or a `TensorProto.DataType` |
| Any other | An attribute, or an operand whose numbers are known at import time |
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.onnx.schema import AttributeProto
from shoal.formats.onnx.tensors import dtype_of
from shoal.formats.onnx.value_kinds import OnnxValue, as_tensor
from shoal.ir import Array, Size, Value

Ints: TypeAlias = Sequence[int]
Floats: TypeAlias = Sequence[float]
Sizes: TypeAlias = Sequence[Size]
Strings: TypeAlias = Sequence[str]
ValueOrAttr: TypeAlias = Value
Attributes: TypeAlias = Mapping[str, AttributeProto]
Converter: TypeAlias = Callable[..., OnnxValue | Sequence[OnnxValue]]
ConverterT = TypeVar("ConverterT", bound=Converter)
T = TypeVar("T")

CONVERTERS: dict[str, Converter] = {}

_ATTRIBUTE_TYPES = {
    # annotation: (AttributeProto.AttributeType, the field with the value, the description in errors)
    "float": (1, "f", "a float"),
    **dict.fromkeys(["int", "bool", "DType", "Size"], (2, "i", "an integer")),
    "str": (3, "s", "a string"),
    "TensorProto": (4, "t", "a tensor"),
    "GraphProto": (5, "g", "a graph"),
    "Floats": (6, "floats", "a list of floats"),
    **dict.fromkeys(["Ints", "Sizes"], (7, "ints", "a list of integers")),
    "Strings": (8, "strings", "a list of strings"),
    "TypeProto": (13, "tp", "a type"),
}
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "bool": bool,
    "DType": dtype_of,
    "str": lambda data: str(data, "utf-8", "replace"),
    "Strings": lambda items: [str(data, "utf-8", "replace") for data in items],
}


class BindContext(Protocol):
    """The methods of `NodeContext` that `bind` uses to convert between tensors and Python numbers."""

    def folded(self, value: Value) -> list[Any]: ...

    def to_sizes(self, value: Value) -> list[Size]: ...

    def constant(self, array: Array) -> Value: ...


def converts(*op_types: str) -> Callable[[ConverterT], ConverterT]:
    """Register the decorated function as the converter of these ONNX ops."""

    def register(converter: ConverterT) -> ConverterT:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShoalError(message)


def one_of(attribute: str, value: Any, *supported: T) -> T:
    """Return an attribute's value, after checking that it is one of the supported ones."""
    if value not in supported:
        raise ShoalError(f"{attribute}={value!r} is not supported: only {', '.join(map(repr, supported))}")
    return supported[supported.index(value)]


def choose(attribute: str, value: object, table: Mapping[Any, T]) -> T:
    """Look up an attribute's value in a table whose keys are the supported values."""
    return table[one_of(attribute, value, *table)]


def bind(
    ctx: BindContext, function: Callable[..., T], attrs: Attributes, *operands: OnnxValue | None, **args: Any
) -> T:
    """Call a converter, or a helper whose signature follows the same rules, on attributes and operands.

    `args` sets parameters directly, and a node that has an attribute of the same name is refused.
    """
    positional, variadic, named = _parameters(function)
    if "ctx" in named:
        args["ctx"] = ctx
    unbound = [parameter for parameter in positional if parameter.name not in args]
    for parameter, operand in zip(unbound, operands):
        if operand is not None:
            args[parameter.name] = _from_operand(ctx, parameter, operand)
    extra = []
    for operand in operands[len(unbound) :]:
        if variadic and operand is not None:
            extra.append(_from_operand(ctx, variadic, operand))
        else:
            require(not variadic, "an operand is missing")
            require(operand is None, f"operand {len(operands)} is not supported")
    if collector := next((name for name in named if named[name].annotation == "Attributes"), None):
        args[collector] = {name: attrs[name] for name in attrs if name not in named}
    for name, attribute in attrs.items():
        if name in named or not collector:
            is_unset = name in named and name not in args
            if not is_unset or _annotation(named[name]) in ("Value", "OnnxValue"):
                raise ShoalError(f"the attribute {name!r} is not supported")
            args[name] = _from_attribute(ctx, named[name], attribute)
    for name, parameter in named.items():
        if args.setdefault(name, parameter.default) is parameter.empty:
            require(parameter.annotation.endswith(" | None"), f"{name!r} is missing")
            args[name] = None
    leading = [args.pop(parameter.name) for parameter in positional]
    return function(*leading, *extra, **args)


@functools.cache
def _parameters(function: Converter) -> tuple[list[Parameter], Parameter | None, dict[str, Parameter]]:
    """Return a function's positional parameters, its `*args` parameter if any, and all others by name."""
    parameters = inspect.signature(function).parameters.values()
    named = {p.name: p for p in parameters if p.kind is not p.VAR_POSITIONAL}
    positional = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return positional, next((p for p in parameters if p.name not in named), None), named


def _annotation(parameter: Parameter) -> str:
    return str(parameter.annotation).removesuffix(" | None")


def _from_operand(ctx: BindContext, parameter: Parameter, value: OnnxValue) -> Any:
    """Convert an operand to the type that a parameter's annotation asks for."""
    kind, name = _annotation(parameter), parameter.name
    if kind == "OnnxValue":
        return value
    operand = as_tensor(value, repr(name))
    if kind in ("Value", "ValueOrAttr"):
        return operand
    if kind not in ("Floats", "float"):
        require(operand.dtype.kind != "f", f"{name!r} must hold integers, and it is {operand.type}")
    numbers = ctx.to_sizes(operand) if kind in ("Size", "Sizes") else constant_numbers(ctx, operand, name)
    if kind in ("Size", "int", "float"):
        require(len(numbers) == 1, f"{name!r} must be one number, and it is {operand.type}")
        return numbers[0]
    return numbers


def constant_numbers(ctx: BindContext, operand: Value, name: str) -> list[Any]:
    """Return an operand's elements as Python numbers. They may depend on no input and no dynamic size."""
    numbers = ctx.folded(operand)
    require(None not in numbers, f"{name!r} is known only at run time, which is not supported")
    is_static = all(isinstance(number, int | float) for number in numbers)
    require(is_static, f"{name!r} must not depend on dynamic sizes, and it is {numbers}")
    return numbers


def _from_attribute(ctx: BindContext, parameter: Parameter, attribute: AttributeProto) -> Any:
    """Check an attribute against a parameter's annotation, and convert its value to that type."""
    kind = _annotation(parameter)
    if to_constant := kind == "ValueOrAttr":
        kind = {1: "float", 2: "int", 6: "Floats"}.get(attribute.type, "Ints")
    code, field, expected = _ATTRIBUTE_TYPES[kind]
    value = getattr(attribute, field) if attribute.type == code else None
    require(value is not None, f"the attribute {parameter.name!r} must be {expected}")
    if to_constant:
        return ctx.constant(np.array(value, np.float32 if field in ("f", "floats") else np.int64))
    return _DECODERS[kind](value) if kind in _DECODERS else value
