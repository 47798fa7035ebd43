"""RNN, GRU and LSTM. One matmul takes the inputs of all the steps, and a loop then does the rest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from shoal import ops
from shoal.formats.onnx.converters.elementwise import widened
from shoal.formats.onnx.converters.indexing import reverse_sequences
from shoal.formats.onnx.converters.quantization import quantised_by_range
from shoal.formats.onnx.registry import Reals, Texts, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.ir import Value
from shoal.ops.int8 import integer_matmul
from shoal.ops.loops import scan
from shoal.ops.trigonometry import expm1

Activation: TypeAlias = Callable[[Value], Value]

_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    # the name: the function, and the defaults of its alpha and its beta
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, alpha: ops.where(x < 0, x * alpha, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "elu": (lambda x, alpha: ops.where(x < 0, expm1(x) * alpha, x), (1.0,)),
}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_QUANTISED = "com.microsoft.DynamicQuantizeLSTM"
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Weights(NamedTuple):
    """[gates * size, features], as floats or as bytes."""

    matrix: Value
    quantisation: Sequence[Value]
    """For bytes, their scale and their zero point."""

    def times(self, x: Value, rows: slice) -> Value:
        if not self.quantisation:
            return x @ self.matrix[rows].T
        (scale, zero), (codes, x_scale, x_zero) = self.quantisation, quantised_by_range(x)
        return integer_matmul(codes, self.matrix.T, x_zero, zero).astype(x.dtype) * (x_scale * scale)


class _Cell(NamedTuple):
    """One direction. Each step takes the input's share of the gates, and gives the new states."""

    weights: _Weights
    bias: Value
    peepholes: Value | None
    functions: Sequence[Activation]
    bound: Activation
    """Clips what a gate is given."""
    variant: bool
    """A GRU's `linear_before_reset`, or an LSTM's `input_forget`."""

    def recurrent(self, hidden: Value, start: int = 0, gates: int | None = None) -> Value:
        size = hidden.shape[1]
        rows = slice(start * size, None if gates is None else (start + gates) * size)
        return self.weights.times(hidden, rows) + self.bias[rows]

    def rnn(self, given: Value, hidden: Value) -> list[Value]:
        return [self.functions[0](self.bound(given + self.recurrent(hidden)))]

    def gru(self, given: Value, hidden: Value) -> list[Value]:
        (f, g), (update, reset, new) = self.functions, ops.split(given, 3, 1)
        own = ops.split(self.recurrent(hidden, 0, 3 if self.variant else 2), 3 if self.variant else 2, 1)
        update, reset = f(self.bound(update + own[0])), f(self.bound(reset + own[1]))
        new = new + (reset * own[2] if self.variant else self.recurrent(reset * hidden, 2))
        return [(1 - update) * g(self.bound(new)) + update * hidden]

    def lstm(self, given: Value, hidden: Value, memory: Value) -> list[Value]:
        def gate(sums: Value, place: int, seen: Value) -> Value:
            peeped = sums if self.peepholes is None else sums + ops.split(self.peepholes, 3)[place] * seen
            return self.functions[0](self.bound(peeped))

        entry, exit, forget, new = ops.split(given + self.recurrent(hidden), 4, 1)
        entry = gate(entry, 0, memory)
        kept = 1 - entry if self.variant else gate(forget, 2, memory)
        memory = kept * memory + entry * self.functions[1](self.bound(new))
        return [gate(exit, 1, memory) * self.functions[2](memory), memory]


@converts(*_GATES, _QUANTISED)
def recurrent(
    call: NodeContext,
    x: Value,
    input_weights: Value,
    own_weights: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *quantisation: Value,
    activation_alpha: Reals = (),
    activation_beta: Reals = (),
    activations: Texts = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Value]:
    kind, backwards = call.op_type, choose("direction", direction, _BACKWARDS)
    require(len(quantisation) == 4 * (kind == _QUANTISED), "it has the wrong number of operands")
    if quantisation:
        kind, input_weights, own_weights = "LSTM", input_weights.swapaxes(1, 2), own_weights.swapaxes(1, 2)
    require(
        x.ndim == input_weights.ndim == own_weights.ndim == 3, "the input and the weights need three axes"
    )
    size, usual = own_weights.shape[2], _USUAL[kind]
    fits = own_weights.shape[:2] == (len(backwards), _GATES[kind] * size) and hidden_size in (None, size)
    require(fits, f"the weights {own_weights.type} do not fit the direction and hidden_size")
    require(
        kind == "LSTM" or (memory is None and peepholes is None and not input_forget), "only LSTM has a cell"
    )
    require(kind == "GRU" or not linear_before_reset, "only GRU has linear_before_reset")
    functions = list(_functions(activations or usual * len(backwards), activation_alpha, activation_beta))
    require(len(functions) >= len(usual) * len(backwards), f"it needs {len(usual)} activations a direction")
    steps = widened(x.swapaxes(0, 1) if layout else x)
    zeros = ops.zeros_like(steps, shape=(len(backwards), steps.shape[1], size))
    states = [zeros if y is None else widened(y.swapaxes(0, 1) if layout else y) for y in (hidden, memory)]
    results = []
    for side, reverse in enumerate(backwards):
        both = ops.zeros_like(x, shape=(2 * _GATES[kind] * size,)) if biases is None else biases[side]
        input_bias, own_bias = ops.split(both, 2)
        cell = _Cell(
            _Weights(own_weights[side], [each[side] for each in quantisation[2:]]),
            own_bias,
            None if peepholes is None else peepholes[side],
            functions[side * len(usual) :][: len(usual)],
            functools.partial(ops.clip, min=None if clip is None else -clip, max=clip),
            bool(input_forget or linear_before_reset),
        )
        entering = _Weights(input_weights[side], [each[side] for each in quantisation[:2]])
        given = entering.times(steps, slice(None)) + input_bias
        start = [y[side].reshape(zeros.shape[1:]) for y in states[: 2 if kind == "LSTM" else 1]]
        results.append(_walk(call, getattr(cell, kind.lower()), given, start, lengths, reverse))
    *last, every = (ops.stack(sides).astype(x.dtype) for sides in zip(*results))
    return [
        every.transpose((2, 1, 0, 3) if layout else (1, 0, 2, 3)),
        *(y.swapaxes(0, 1) if layout else y for y in last),
    ]


def _walk(
    call: NodeContext,
    cell: Callable[..., list[Value]],
    given: Value,
    start: list[Value],
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    """The last states, and then every step's hidden one. Past an example's length, those are zeros."""

    def turned(x: Value) -> Value:
        return (
            x if not reverse else ops.flip(x, 0) if lengths is None else reverse_sequences(call, x, lengths)
        )

    def step(turn: Value, *values: Value) -> list[Value]:
        *states, row = values
        new = cell(row, *states)
        if lengths is None:
            return [*new, new[0]]
        running = (turn < lengths)[:, None]
        return [*(ops.where(running, *pair) for pair in zip(new, states)), ops.where(running, new[0], 0)]

    *last, every = scan(step, start, [turned(given)])
    return [*last, turned(every)]


def _functions(names: Texts, alphas: Reals, betas: Reals) -> Iterator[Activation]:
    """Each function that has an alpha or a beta takes the next of them."""
    given = iter(alphas), iter(betas)
    for name in names:
        function, defaults = choose("activations", name.lower(), _ACTIVATIONS)
        settings = [next(numbers, usual) for numbers, usual in zip(given, defaults)]
        yield functools.partial(lambda function, settings, x: function(x, *settings), function, settings)
