"""Converters for RNN, GRU and LSTM.

One matmul projects the inputs of all time steps, and a loop then applies the recurrence.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from shoal import ops
from shoal.formats.onnx.converters.activations import FUSABLE, thresholded_relu
from shoal.formats.onnx.converters.indexing import reverse_sequence
from shoal.formats.onnx.converters.quantization import dynamic_quantize
from shoal.formats.onnx.registry import Floats, Strings, choose, converts, require
from shoal.formats.onnx.scope import NodeContext
from shoal.formats.onnx.value_kinds import widened
from shoal.ir import Value
from shoal.ops.int8 import integer_matmul
from shoal.ops.loop_op import scan

Activation: TypeAlias = Callable[[Value], Value]

_ACTIVATIONS: dict[str, Any] = {
    **{name.lower(): function for name, function in FUSABLE.items()},
    "affine": lambda x, *, alpha=1.0, beta=0.0: x * alpha + beta,
    "scaledtanh": lambda x, *, alpha=1.0, beta=1.0: ops.tanh(x * beta) * alpha,
    "thresholdedrelu": thresholded_relu,
}
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_QUANTIZED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
_IS_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _GateWeights(NamedTuple):
    """The weights of all gates, [gates * hidden_size, features], as floats or as 8-bit integers."""

    matrix: Value
    quant_params: Sequence[Value]
    """The scale and the zero point of 8-bit weights, or empty for floats."""

    def project(self, x: Value, rows: slice) -> Value:
        """Multiply `x` by the transpose of some rows. With 8-bit weights, `x` is dynamically quantised.

        `rows` is ignored for 8-bit weights, which occur only in an LSTM, where all the gates are projected at
        once.
        """
        if not self.quant_params:
            return x @ self.matrix[rows].T
        (scale, zero), (codes, x_scale, x_zero) = self.quant_params, dynamic_quantize(x)
        return integer_matmul(codes, self.matrix.T, x_zero, zero).astype(x.dtype) * (x_scale * scale)


class _Cell(NamedTuple):
    """The recurrent cell of one direction.

    `rnn`, `gru` and `lstm` each take one time step's projected input and the states, and return the new
    states.
    """

    weights: _GateWeights
    bias: Value
    peepholes: Value | None
    functions: Sequence[Activation]
    clip_gate: Activation
    """The function that applies the `clip` attribute to an activation's input."""
    variant: bool
    """The `linear_before_reset` attribute of a GRU, or the `input_forget` attribute of an LSTM."""

    def recurrent(self, hidden: Value, first: int = 0, gates: int | None = None) -> Value:
        """Project the hidden state for `gates` gates starting at gate `first`, or for all from there on."""
        size = hidden.shape[1]
        rows = slice(first * size, None if gates is None else (first + gates) * size)
        return self.weights.project(hidden, rows) + self.bias[rows]

    def rnn(self, gates_x: Value, hidden: Value) -> list[Value]:
        return [self.functions[0](self.clip_gate(gates_x + self.recurrent(hidden)))]

    def gru(self, gates_x: Value, hidden: Value) -> list[Value]:
        (f, g), (update, reset, new) = self.functions, ops.split(gates_x, 3, 1)
        gates_h = ops.split(self.recurrent(hidden, 0, 3 if self.variant else 2), 3 if self.variant else 2, 1)
        update, reset = f(self.clip_gate(update + gates_h[0])), f(self.clip_gate(reset + gates_h[1]))
        new = new + (reset * gates_h[2] if self.variant else self.recurrent(reset * hidden, 2))
        return [(1 - update) * g(self.clip_gate(new)) + update * hidden]

    def lstm(self, gates_x: Value, hidden: Value, c: Value) -> list[Value]:
        def gate(logits: Value, index: int, c: Value) -> Value:
            logits = logits if self.peepholes is None else logits + ops.split(self.peepholes, 3)[index] * c
            return self.functions[0](self.clip_gate(logits))

        i, o, f, g = ops.split(gates_x + self.recurrent(hidden), 4, 1)
        i = gate(i, 0, c)
        f = 1 - i if self.variant else gate(f, 2, c)
        c = f * c + i * self.functions[1](self.clip_gate(g))
        return [gate(o, 1, c) * self.functions[2](c), c]


@converts(*_GATES, _QUANTIZED_LSTM)
def recurrent(
    ctx: NodeContext,
    x: Value,
    w_ih: Value,
    w_hh: Value,
    biases: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    c: Value | None,
    peepholes: Value | None,
    *quant_params: Value,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None,
    direction: str = "forward",
    hidden_size: int | None,
    input_forget: bool = False,
    layout: bool = False,
    linear_before_reset: bool = False,
) -> list[Value]:
    kind, directions = ctx.op_type, choose("direction", direction, _IS_REVERSED)
    require(len(quant_params) == 4 * (kind == _QUANTIZED_LSTM), "it has the wrong number of operands")
    if quant_params:
        kind, w_ih, w_hh = "LSTM", w_ih.swapaxes(1, 2), w_hh.swapaxes(1, 2)
    require(x.ndim == w_ih.ndim == w_hh.ndim == 3, "the input and the weights need three axes")
    size, defaults = w_hh.shape[2], _DEFAULT_ACTIVATIONS[kind]
    fits = w_hh.shape[:2] == (len(directions), _GATES[kind] * size) and hidden_size in (None, size)
    require(fits, f"the weights {w_hh.type} do not fit the direction and hidden_size")
    has_cell = c is not None or peepholes is not None or input_forget
    require(kind == "LSTM" or not has_cell, "only LSTM has a cell state, peepholes and input_forget")
    require(kind == "GRU" or not linear_before_reset, "only GRU has linear_before_reset")
    names = activations or defaults * len(directions)
    require(len(names) >= len(defaults) * len(directions), f"a direction needs {len(defaults)} activations")
    functions = list(_activations(names, activation_alpha, activation_beta))
    steps = widened(x.swapaxes(0, 1) if layout else x)
    zeros = ops.zeros_like(steps, shape=(len(directions), steps.shape[1], size))
    states = [zeros if y is None else widened(y.swapaxes(0, 1) if layout else y) for y in (hidden, c)]
    results = []
    for i, reverse in enumerate(directions):
        both = ops.zeros_like(x, shape=(2 * _GATES[kind] * size,)) if biases is None else biases[i]
        b_ih, b_hh = ops.split(both, 2)
        cell = _Cell(
            _GateWeights(w_hh[i], [each[i] for each in quant_params[2:]]),
            b_hh,
            None if peepholes is None else peepholes[i],
            functions[i * len(defaults) :][: len(defaults)],
            functools.partial(ops.clip, min=None if clip is None else -clip, max=clip),
            input_forget or linear_before_reset,
        )
        projection = _GateWeights(w_ih[i], [each[i] for each in quant_params[:2]])
        gates_x = projection.project(steps, slice(None)) + b_ih
        initial = [y[i].reshape(zeros.shape[1:]) for y in states[: 2 if kind == "LSTM" else 1]]
        results.append(_run_direction(getattr(cell, kind.lower()), gates_x, initial, lengths, reverse))
    *final, outputs = (ops.stack(xs).astype(x.dtype) for xs in zip(*results))
    outputs = outputs.transpose((2, 1, 0, 3) if layout else (1, 0, 2, 3))
    return [outputs, *(y.swapaxes(0, 1) if layout else y for y in final)]


def _run_direction(
    cell: Callable[..., list[Value]],
    gates_x: Value,
    initial: list[Value],
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    """Scan a cell over time. Return the final states, followed by the hidden state of every time step.

    Past an example's length, its states stop changing and its outputs are zeros.
    """

    def maybe_reverse(x: Value) -> Value:
        return x if not reverse else ops.flip(x, 0) if lengths is None else reverse_sequence(x, lengths)

    def step(t: Value, *values: Value) -> list[Value]:
        *states, row = values
        new = cell(row, *states)
        if lengths is None:
            return [*new, new[0]]
        active = (t < lengths)[:, None]
        return [*(ops.where(active, *pair) for pair in zip(new, states)), ops.where(active, new[0], 0)]

    *final, outputs = scan(step, initial, [maybe_reverse(gates_x)])
    return [*final, maybe_reverse(outputs)]


def _activations(names: Strings, alphas: Floats, betas: Floats) -> Iterator[Activation]:
    """Yield the named activations. One that has an alpha or a beta consumes the next from those lists."""
    remaining = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        function = choose("activations", name.lower(), _ACTIVATIONS)
        defaults = function.__kwdefaults__ or {}
        yield functools.partial(function, **{key: next(remaining[key], defaults[key]) for key in defaults})
