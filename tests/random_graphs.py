"""Generators of seeded random graphs, for fuzzing views, fusion, dynamic sizes and state."""

import random

import numpy as np
from quantized_weights import exactly_representable, random_blocks
from testing_utils import random_array

import shoal as sh
from shoal import ops
from shoal.ir.block_formats import BLOCK_FORMATS
from shoal.ir.sizes import evaluate
from shoal.ops.int8 import integer_conv, integer_matmul
from shoal.ops.sorting import ArgSort

MAX_ELEMENTS = 60_000
OPERAND_LAYOUTS = {
    "uniform": lambda array, declare: declare(np.full_like(array, array.flat[0])),
    "broadcast scalar": lambda array, declare: ops.broadcast_to(declare(array.flat[0]), array.shape),
    "broadcast first axis": lambda array, declare: ops.broadcast_to(declare(array[:1]), array.shape),
    "broadcast last axis": lambda array, declare: ops.broadcast_to(declare(array[..., :1]), array.shape),
    "transposed": lambda array, declare: declare(array.T).T,
    "reversed": lambda array, declare: declare(array[..., ::-1])[..., ::-1],
    "sliced": lambda array, declare: declare(np.concatenate([array[..., :1], array], -1))[..., 1:],
    "strided": lambda array, declare: declare(array.repeat(2, -1))[..., ::2],
    "split runs": lambda array, declare: declare(array.reshape(array.shape[::-1]).T).T.reshape(array.shape),
}
"""Functions that build a Value of an array's shape and dtype from uniform, broadcast or strided data.
Their argument `declare` adds an array to the graph as an input, param, state or constant."""


class RandomGraph:
    """A random graph whose ops are continuous and keep values near 1 in size, so one tolerance fits all.

    Each step of the construction calls a randomly chosen `move_*` method, which adds a few ops to the graph.
    """

    def __init__(self, seed, steps=14):
        self.pick, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.inputs, self.values = sh.Graph(), {}, []
        self.sizes = {name: self.pick.choice([1, 2, 3, 5, 8, 17, 32, 41]) for name in "ab"}
        choices = [1, 2, 3, 4, 6, 7, 16, 24, 33, 64] + ["a", "b"] * 2 * (seed % 2)
        while not self.values:
            self.add_value(
                self.source([self.pick.choice(choices) for _ in range(self.pick.randint(1, 4))], "input")
            )
        generators = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        generators += [self.move_binary, self.move_unary, self.move_transpose, self.move_reshape] * 2
        for _ in range(steps):
            x = self.pick.choice(self.values[-3:] if self.pick.random() < 0.8 else self.values)
            if x.ndim:
                self.add_value(self.pick.choice(generators)(x))
        for state in self.graph.states.values():
            self.graph.update(
                state, self.pick.choice([x for x in [*self.values, state] if x.type == state.type])
            )
        self.graph.set_outputs(self.values[-1], *self.pick.sample(self.values, min(2, len(self.values))))

    def add_value(self, x):
        if x is not None and 0 < evaluate(x.size, self.sizes) <= MAX_ELEMENTS:
            self.values.append(x)

    def source(self, shape, role=None):
        shape = sh.Graph().input("x", shape).shape
        array = random_array(self.rng, [evaluate(size, self.sizes) for size in shape], low=-1, high=1)
        if role is None and all(isinstance(size, int) for size in shape):
            return self.with_random_layout(array)
        return self.declare(array, role, shape)

    def with_random_layout(self, array, roles=("input", "param", "state", "constant")):
        """Add an operand like `array` to the graph. Half the time it is uniform or is read through a view."""
        role = self.pick.choice(roles)
        if array.ndim == 0 or self.pick.random() < 0.5:
            return self.declare(array, role)
        return self.pick.choice([*OPERAND_LAYOUTS.values()])(array, lambda data: self.declare(data, role))

    def declare(self, array, role, shape=None):
        name, array = f"s{len(self.graph.sources)}", np.array(array, order="C")
        if role == "constant":
            return self.graph.constant(array)
        if role in ("param", "state"):
            return getattr(self.graph, role)(name, array.shape, array.dtype, array)
        self.inputs[name] = array
        return self.graph.input(name, shape or array.shape, array.dtype)

    def axis(self, x):
        return self.pick.randrange(x.ndim)

    def length(self, x, axis):
        return evaluate(x.shape[axis], self.sizes)

    def broadcastable_operand(self, x):
        def fits(y):
            return y.ndim <= x.ndim and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1]))

        if self.pick.random() < 0.6:
            return self.pick.choice([y for y in self.values if fits(y)])
        return self.source([self.pick.choice([1, size, size]) for size in x.shape[self.axis(x) :]])

    def move_unary(self, x):
        return self.pick.choice([ops.tanh, ops.gelu, ops.relu, ops.sigmoid, ops.sin, abs, ops.negative])(x)

    def move_binary(self, x):
        combine = self.pick.choice([ops.add, ops.subtract, ops.multiply, ops.maximum])
        return combine(*self.pick.sample([x, self.broadcastable_operand(x)], 2)) * 0.75

    def move_where(self, x):
        axis = self.axis(x)
        odd = (ops.arange(self.graph, x.shape[axis]) % 3 == 1).reshape(-1, *[1] * (x.ndim - 1 - axis))
        return ops.where(odd, x, self.broadcastable_operand(x))

    def move_transpose(self, x):
        return x.transpose(self.pick.sample(range(x.ndim), x.ndim))

    def move_reshape(self, x):
        axis = self.axis(x)
        size = ops.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :])).shape[axis]
        first = self.pick.choice([n for n in range(1, 9) if size % n == 0])
        parts = self.pick.choice([[size], [first, size // first], [size // first, first]])
        return x.reshape(*x.shape[:axis], *parts, *x.shape[axis + 2 :]) if x.ndim < 5 else None

    def move_slice(self, x):
        choice = self.pick.choice([np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[::-1], np.s_[2:9:3], 0, -1])
        return x[(*[slice(None)] * self.axis(x), choice)]

    def move_broadcast(self, x):
        axis = self.axis(x)
        return ops.broadcast_to(ops.expand_dims(x, axis), (*x.shape[:axis], 3, *x.shape[axis:]))

    def move_reduce(self, x):
        axes = self.pick.sample(range(x.ndim), self.pick.randint(1, min(x.ndim, 2)))
        return self.pick.choice([ops.mean, ops.max, ops.min])(x, axes, keepdims=self.pick.random() < 0.7)

    def move_normalise(self, x):
        axis = self.pick.choice([-1, self.axis(x)])
        norm = self.pick.choice([ops.layer_norm, ops.rms_norm])
        return ops.softmax(x, axis) if self.pick.random() < 0.4 else norm(x, axis=axis, eps=0.5)

    def move_matmul(self, x):
        if x.ndim > 1 and self.pick.random() < 0.3:
            return x @ x.swapaxes(-1, -2) / x.shape[-1]
        return (
            x @ self.source([x.shape[-1], self.pick.choice([1, 5, 16, 48, 70])]) / self.length(x, -1) ** 0.5
        )

    def move_attention(self, x):
        if x.ndim < 2 or self.length(x, -2) > 300:
            return None
        mask = self.pick.choice([None, self.source([x.shape[-2]]), self.source([x.shape[-2]] * 2)])
        scale = 1 / self.length(x, -1)
        return ops.attention(x, ops.tanh(x), x, mask, scale=scale, causal=self.pick.random() < 0.3)

    def move_assemble(self, x):
        if self.pick.random() < 0.5:
            return ops.concatenate([x, ops.tanh(x)], self.axis(x))
        return ops.pad(
            x, [(self.pick.randint(0, 1), self.pick.randint(0, 2)) for _ in x.shape], constant_values=1
        )

    def move_index(self, x):
        axis = self.axis(x)
        indices = self.rng.integers(-self.length(x, axis), self.length(x, axis), 9)
        indices = self.with_random_layout(indices, ["input", "constant"])
        taken = ops.take(x, indices, axis)
        return taken if self.pick.random() < 0.6 else ops.scatter(x, indices[::-1], taken * 0.3, axis, "add")

    def move_slide(self, x):
        if x.ndim not in (3, 4) or not isinstance(channels := x.shape[1], int):
            return None
        options = {"stride": self.pick.randint(1, 2), "padding": 1}
        if self.pick.random() < 0.3:
            return self.pick.choice([ops.max_pool, ops.avg_pool])(x, 3, **options)
        groups = self.pick.choice([1, 1, channels])
        weights = self.source(
            [groups * self.pick.choice([1, 2, 16]), channels // groups, *[3] * (x.ndim - 2)]
        )
        return ops.conv(x, weights, groups=groups, **options) / (3 * (channels // groups) ** 0.5)

    def results(self, device, threads=1):
        """Run the graph twice on a device, and return the outputs of both runs and then the final states."""
        program = sh.Session(device, threads).compile(self.graph)
        outputs = program.run(self.inputs) + program.run(self.inputs)
        return outputs + [program.get_state(name) for name in self.graph.states]


class TemplateGraph(RandomGraph):
    """A random graph for one kernel template, on operands that are often uniform, constant or strided."""

    TEMPLATES = (
        "bytes",
        "byte_conv",
        "blocks",
        "panels",
        "winograd",
        "depthwise",
        "attention",
        "sort",
        "scatter",
        "pieces",
    )
    WEIGHTS = ("param", "constant")

    def __init__(self, seed):
        self.pick, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.inputs = sh.Graph(), {}
        self.template = self.TEMPLATES[seed % len(self.TEMPLATES)]
        self.graph.set_outputs(getattr(self, self.template)())

    def sizes(self, *choices):
        return [self.pick.choice(each) for each in choices]

    def floats(self, *shape, roles=("input", "input", "param", "constant")):
        return self.with_random_layout(random_array(self.rng, shape, low=-1, high=1), roles)

    def integers(self, shape, roles):
        dtype = self.pick.choice(["uint8", "int8"])
        values, zero = (random_array(self.rng, each, dtype, -128, 255) for each in (shape, ()))
        return self.with_random_layout(values, roles), self.with_random_layout(zero, roles)

    def bytes(self):
        batch, m, k, n = self.sizes([(), (2,)], [1, 7], [4, 13, 64], [16, 35, 64])
        x, x_zero = self.integers((*batch, m, k), ["input"])
        y, y_zero = self.integers((*batch[: self.pick.randint(0, 1)], k, n), self.WEIGHTS)
        return integer_matmul(x, y, x_zero, y_zero)

    def byte_conv(self):
        channels, filters, window = self.sizes([3, 8], [16, 32], [1, 2, 3])
        x, x_zero = self.integers((1, channels, 5, 6), ["input"])
        weights, zero = self.integers((filters, channels, window, window), self.WEIGHTS)
        return integer_conv(x, weights, x_zero, zero, stride=1, dilation=1, padding=0, groups=1)

    def blocks(self):
        name, rows, columns = self.sizes([*BLOCK_FORMATS], [1, 5], [16, 32, 41])
        weights = random_blocks(self.rng, name, columns, 256)
        # Other ways to rearrange the bytes would corrupt the block scales. As a float16, 0x1111 is 0.0006.
        weights = self.pick.choice([weights, weights[[0] * columns], np.full_like(weights, 0x11)])
        blocks = self.declare(weights, self.pick.choice(self.WEIGHTS))
        x = self.with_random_layout(exactly_representable(self.rng, rows, 256), ["input", "constant"])
        return x @ ops.dequantize(blocks, name).T

    def panels(self):
        batch, m, k, n = self.sizes([(), (3,)], [1, 4, 24], [1, 7, 48], [5, 16, 64])
        right = self.floats(*batch[: self.pick.randint(0, 1)], k, n)
        return self.floats(*batch, m, k) @ right

    def winograd(self):
        side, filters = self.sizes([6, 7, 24], [32, 40])
        return ops.conv(self.floats(1, 32, side, side), self.floats(filters, 32, 3, 3), padding=1) / 16

    def depthwise(self):
        channels, image = self.sizes([8, 19], [(9,), (5, 6)])
        filters = self.floats(channels, 1, *[3] * len(image))
        return ops.conv(self.floats(2, channels, *image), filters, padding=1, groups=channels)

    def attention(self):
        queries, keys, depth, features = self.sizes([1, 3, 20], [1, 6, 70], [5, 16], [4, 16])
        q, k, v = self.floats(2, queries, depth), self.floats(2, keys, depth), self.floats(2, keys, features)
        mask = self.floats(queries, keys) if self.pick.random() < 0.5 else None
        return ops.attention(q, k, v, mask, causal=self.pick.random() < 0.3)

    def sort(self):
        x, axis = self.floats(*self.sizes([1, 3, 20], [3, 40])), self.pick.randint(0, 1)
        count = self.pick.randint(1, x.shape[axis])
        return self.graph.apply(ArgSort(axis, count, self.pick.random() < 0.5), x)[0]

    def scatter(self):
        shape, axis = self.sizes([3, 9], [4, 19]), self.pick.randint(0, 1)
        indices = self.with_random_layout(self.rng.integers(0, shape[axis], shape), ["input", "constant"])
        mode = self.pick.choice(["set", "add"])
        return ops.scatter(self.floats(*shape), indices, self.floats(*shape), axis, mode)

    def pieces(self):
        """Concatenate eight equal pieces, enough for them to share one kernel with run-time offsets."""
        width, axis, right = self.pick.choice([1, 3, 8]), self.pick.randint(0, 1), self.floats(7, 5)
        change = self.pick.choice([ops.tanh, ops.softmax, lambda piece: piece @ right])
        return ops.concatenate(map(change, ops.split(self.floats(8 * width, 7), 8)), axis)
