"""Converters, and how a node's operands and attributes become their arguments.

A converter's signature is its schema. After the `Call`, positional parameters take the node's operands in
order, and any parameter that is not a `Value` may instead take the attribute of its name.
A parameter of the type `Attributes` takes all the other attributes, to hand them on with `Call.as_op`,
or to give them to a function whose own signature is their schema, with `bind`.
What fits no parameter is refused.

| Annotation | Its operand |
|---|---|
| `Value` | Any tensor |
| `Setting` | Any tensor. Older opsets give it as an attribute, which becomes a constant. |
| `Item` | Anything: a tensor of a narrow dtype, a sequence or an optional too |
| `Size`, `Sizes` | Numbers that are not negative. Those that are known only at run time become dimensions. |
| The rest | Numbers that are known at import |
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from shoal.errors import ShoalError
from shoal.formats.onnx import schema, values
from shoal.formats.onnx.values import Item
from shoal.ir import Array, DType, Size, Value

Integers: TypeAlias = Sequence[int]
Reals: TypeAlias = Sequence[float]
Sizes: TypeAlias = Sequence[Size]
Texts: TypeAlias = Sequence[str]
Setting: TypeAlias = Value
Attributes: TypeAlias = Mapping[str, schema.Attribute]
Converter: TypeAlias = Callable[..., Item | Sequence[Item]]
AnyConverter = TypeVar("AnyConverter", bound=Converter)
Choice = TypeVar("Choice")
Result = TypeVar("Result")

CONVERTERS: dict[str, Converter] = {}

_ATTRIBUTE_TYPES = {
    "float": (1, "real", "a float"),
    "int": (2, "integer", "an integer"),
    "str": (3, "text", "a string"),
    "schema.Tensor": (4, "tensor", "a tensor"),
    "schema.Graph": (5, "graph", "a graph"),
    "schema.Type": (13, "held_type", "a type"),
    "Texts": (8, "texts", "a list of strings"),
    "Size": (2, "integer", "an integer"),
    "Reals": (6, "reals", "a list of floats"),
    "Integers": (7, "integers", "a list of integers"),
    "Sizes": (7, "integers", "a list of integers"),
}


class Context(Protocol):
    """What `bind` needs of a `Call`, to turn tensors into numbers and numbers into tensors."""

    def known(self, value: Value) -> list[Any]: ...

    def sizes(self, value: Value) -> list[Size]: ...

    def constant(self, array: Array) -> Value: ...


def converts(*op_types: str) -> Callable[[AnyConverter], AnyConverter]:
    def register(converter: AnyConverter) -> AnyConverter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ShoalError(problem)


def choose(attribute: str, given: object, choices: Mapping[Any, Choice]) -> Choice:
    require(given in choices, f"{attribute}={given!r} is not supported: only {', '.join(map(repr, choices))}")
    return choices[given]


def bind(
    call: Context, converter: Callable[..., Result], attributes: Attributes, *operands: Item | None
) -> Result:
    """Call a converter, or a function with the signature of one, on a node's attributes and operands."""
    positional, rest, named = _parameters(converter)
    arguments: dict[str, Any] = {}
    for parameter, operand in zip(positional, operands):
        if operand is not None:
            arguments[parameter.name] = _from_operand(call, parameter, operand)
    extra: Sequence[Item | None] = operands[len(positional) :]
    if rest:
        require(all(operand is not None for operand in extra), "an operand is missing")
        extra = [_from_operand(call, rest, operand) for operand in extra if operand is not None]
    else:
        require(all(operand is None for operand in extra), f"operand {len(operands)} is not supported")
    if collector := next((name for name, each in named.items() if _kind(each) == "Attributes"), None):
        arguments[collector] = {name: each for name, each in attributes.items() if name not in named}
        attributes = {name: each for name, each in attributes.items() if name in named}
    for name, attribute in attributes.items():
        supported = name in named and name not in arguments and _kind(named[name]) not in ("Value", "Item")
        require(supported, f"the attribute {name!r} is not supported")
        arguments[name] = _from_attribute(call, named[name], attribute)
    for name, parameter in named.items():
        if name not in arguments and parameter.default is parameter.empty:
            raise ShoalError(f"{name!r} is missing")
    leading = [arguments.pop(parameter.name, parameter.default) for parameter in positional]
    return converter(call, *leading, *(extra if rest else ()), **arguments)


@functools.cache
def _parameters(converter: Converter) -> tuple[list[Parameter], Parameter | None, dict[str, Parameter]]:
    """Those that take an operand each, any that takes all further operands, and all but that one by name."""
    _, *parameters = inspect.signature(converter).parameters.values()
    named = {each.name: each for each in parameters if each.kind is not each.VAR_POSITIONAL}
    positional = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return positional, next((each for each in parameters if each.name not in named), None), named


def _kind(parameter: Parameter) -> str:
    return str(parameter.annotation).removesuffix(" | None")


def _from_operand(call: Context, parameter: Parameter, item: Item) -> Any:
    kind, name = _kind(parameter), parameter.name
    if kind == "Item":
        return item
    operand = values.tensor(item, repr(name))
    if kind in ("Value", "Setting"):
        return operand
    if kind not in ("Reals", "float"):
        require(operand.dtype.kind != "f", f"{name!r} must hold integers, and it is {operand.type}")
    numbers = call.sizes(operand) if kind in ("Size", "Sizes") else fixed_numbers(call, operand, name)
    if kind in ("Size", "int", "float"):
        require(len(numbers) == 1, f"{name!r} must be one number, and it is {operand.type}")
        return numbers[0]
    return numbers


def fixed_numbers(call: Context, operand: Value, name: str) -> list[Any]:
    numbers = call.known(operand)
    require(None not in numbers, f"{name!r} is known only at run time, which is not supported")
    fixed = all(isinstance(number, int | float) for number in numbers)
    require(fixed, f"{name!r} must not depend on dynamic sizes, and it is {numbers}")
    return numbers


def _from_attribute(call: Context, parameter: Parameter, attribute: schema.Attribute) -> Any:
    kind = _kind(parameter)
    if is_setting := kind == "Setting":
        kind = {1: "float", 2: "int", 6: "Reals"}.get(attribute.type, "Integers")
    code, member, description = _ATTRIBUTE_TYPES[kind]
    value = getattr(attribute, member)
    require(
        attribute.type == code and value is not None,
        f"the attribute {parameter.name!r} must be {description}",
    )
    if is_setting:
        dtype = DType.float32 if "real" in member else DType.int64
        return call.constant(np.array(value, dtype.numpy))
    if member == "texts":
        return [str(text, "utf-8", "replace") for text in value]
    return str(value, "utf-8", "replace") if member == "text" else value
