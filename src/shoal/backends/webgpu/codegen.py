"""The kernel language as WGSL.

WGSL has no integers narrower than 32 bits, so those are held in 32 and wrapped after each operation. Every
buffer is an array of words, or of vectors of words where all its stores are that wide.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoal.backends.gpu.codegen import INFIX, LaneRenderer
from shoal.ir import DType, Scalar
from shoal.kernels.gpu.builder import THREADS, Argument, Binding, Built
from shoal.kernels.lang.expr import Expr

_SAME_NAME = ("abs", "sqrt", "floor", "ceil", "round", "fma")


class _Storage(NamedTuple):
    name: str
    words: int
    """In each element of the array. With 0 they are atomic, since threads store parts of one word."""
    start: str = ""
    """For a part of the bundle, what to add to an index."""

    @staticmethod
    def of(name: str, binding: Binding) -> _Storage:
        return _Storage(name, min(binding.writes) // 4 if binding.writes else max(max(binding.reads) // 4, 1))

    @property
    def element(self) -> str:
        return ("atomic<u32>", "u32")[self.words] if self.words < 2 else f"vec{self.words}<u32>"


def own_bindings(kernel: Built, most: int) -> int:
    """How many of a kernel's buffers are bound on their own. Any others are copied into one last buffer, the
    bundle, which begins with the word at which each of them starts."""
    return len(kernel.bindings) if len(kernel.bindings) <= most else most - 1


def argument_vectors(kernel: Built) -> int:
    return math.ceil((len(Argument) + len(kernel.sizes)) / 4)


def wgsl(kernel: Built, most_buffers: int, *, lavapipe: bool) -> str:
    """For Mesa's software driver, one more buffer is an alarm, set if the driver stopped running loops."""
    return _Wgsl(lavapipe).module(kernel, own_bindings(kernel, most_buffers))


class _Wgsl(LaneRenderer):
    def __init__(self, lavapipe: bool) -> None:
        super().__init__()
        self.lavapipe = lavapipe
        self.storage: dict[Expr, _Storage] = {}
        self.literals: dict[str, Scalar] = {}

    def module(self, kernel: Built, own: int) -> str:
        globals_ = [
            f"@group(0) @binding(0) var<uniform> arguments: array<vec4<i32>, {argument_vectors(kernel)}>;"
        ]
        self.line("let group = i32(id.y * grid.x + id.x);")
        self.line(f"if (group >= {_argument(Argument.GROUPS)}) {{ return; }}")
        self.line("let zero = id.z;")  # no compiler can know it, whereas some write uniforms into the code
        for n, (array, binding) in enumerate(zip(kernel.function.parameters, kernel.bindings)):
            if n < own:
                self.storage[array] = storage = _Storage.of(f"buffer{n}", binding)
            else:
                start = self.define(DType.uint32, f"atomicLoad(&bundle[{n - own}])")
                self.storage[array] = storage = _Storage("bundle", 0, f"{start} + ")
            self.declare(array, storage.name)
            if n <= own:
                mode = "read_write" if binding.writes or n == own else "read"
                declared = f"var<storage, {mode}> {storage.name}: array<{storage.element}>;"
                globals_.append(f"@group(0) @binding({n + 1}) {declared}")
        for n, local in enumerate(kernel.function.locals):
            if local.op == "cell":
                self.declare_cell(local)
                continue
            self.declare(local, name := f"array{n}")
            element = "u32" if local.dtype is DType.bool else _type(local.dtype)
            space = "workgroup" if local.op == "shared" else "private"
            globals_.append(f"var<{space}> {name}: array<{element}, {local.detail}>;")
        self.block(kernel.function.body)
        if self.lavapipe:
            binding_number = min(own + 1, len(kernel.bindings)) + 1
            globals_.append(f"@group(0) @binding({binding_number}) var<storage, read_write> alarm: u32;")
            self.line("var turns = 1u;")
            self.line("while (turns < zero + 8u) { turns *= 2u; }")
            self.line("if (turns < 8u) { alarm = 1u; }")
        heading = [
            f"@compute @workgroup_size({THREADS})",
            "fn main(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3<u32>,",
            "        @builtin(num_workgroups) grid: vec3<u32>) {",
        ]
        return "\n".join([*globals_, *heading, *self.lines, "}", ""])

    def declaration(self, name: str, dtype: DType, text: str | None) -> str:
        return f"var {name}: {_type(dtype)};" if text is None else f"let {name}: {_type(dtype)} = {text};"

    def loop_heading(self, counter: str, start: str, stop: str, step: str) -> str:
        if self.lavapipe:  # it would take seconds to compile the loops that it unrolls
            stop = f"({_hidden(stop, DType.int32)})"
        return f"for (var {counter} = {start}; {counter} < {stop}; {counter} += {step})"

    def barrier(self) -> str:
        return "workgroupBarrier();"

    def restate(self, value: Expr) -> Expr | None:
        return None if value.op == "settled" else super().restate(value)

    def literal(self, value: Expr) -> str:
        dtype = value.dtype
        if dtype is DType.bool:
            text = "true" if value.detail else "false"
        elif dtype.kind == "f":
            with np.errstate(over="ignore"):
                number = np.float32(value.detail)
            if not np.isfinite(number) or (number == 0 and np.signbit(number)):  # WGSL cannot write these
                return f"bitcast<f32>(zero | {number.view(np.uint32)}u)"
            text = f"f32({float(number)!r})"
        else:
            lowest, span = dtype.limits[0], 1 << 8 * dtype.itemsize
            whole = (value.detail - lowest) % span + lowest
            special = dtype.itemsize == 8 and abs(whole) >= 2**63
            text = f"bitcast<{_type(dtype)}>({whole % span}lu)" if special else f"{_type(dtype)}({whole})"
        self.literals[text] = value.detail
        return text

    def scalar(self, value: Expr, args: Sequence[str]) -> str:
        op, dtype, kind = value.op, value.dtype, _type(value.dtype)
        if args and self.literals.keys() >= set(args):  # in a constant expression, overflow is an error
            args = [self.define(value.args[0].dtype, _hidden(args[0], value.args[0].dtype)), *args[1:]]
        if op in ("shl", "shr") and args[1] in self.literals:
            args = [args[0], str(self.literals[args[1]])]
        if op in INFIX:
            return _infix(op, value.args[0].dtype, *args)
        if op in _SAME_NAME:
            return f"{op}({', '.join(args)})"
        match op:
            case "thread" | "group":
                return f"i32({op})"
            case "argument":
                return _argument(value.detail)
            case "settled":
                return _hidden(args[0], dtype)
            case "neg":
                return f"-{args[0]}"
            case "select":
                return f"select({args[2]}, {args[1]}, {args[0]})"
            case "dot_bytes":
                return f"{args[0]} + dot4I8Packed(u32({args[1]}), u32({args[2]}))"
            case "bitcast":
                return _wrapped(f"bitcast<{kind}>({args[0]})", dtype)
        assert op in ("convert", "truncate"), op
        source = value.args[0].dtype
        if source is DType.float16:
            return f"unpack2x16float({args[0]}).x"
        if source.kind in "iu" and source.itemsize < dtype.itemsize == 8:
            widened = f"{kind}({source.kind}64({args[0]}))"  # in one step, naga extends by the target's sign
            return _hidden(widened, dtype) if self.lavapipe else widened  # Mesa 22's would miscompare it
        return _wrapped(f"{kind}({args[0]})", dtype)

    def load(self, array: Expr, index: str, dtype: DType, lanes: int) -> list[str]:
        if array not in self.storage:
            return [f"{self.word(array)}[{index} + {lane}]" for lane in range(lanes)]
        (name, unit, start), kind, size = self.storage[array], _type(dtype), dtype.itemsize
        first, count = self._first_word(index, dtype), max(lanes * size // 4, 1)
        if unit < 2:
            places = [f"{name}[{start}{first} + {n}u]" for n in range(count)]
            words = places if unit else [f"atomicLoad(&{place})" for place in places]
        elif count < unit:
            words = [f"{name}[{first} / {unit}u][{first} % {unit}u + {n}u]" for n in range(count)]
        else:
            vectors = [f"w{next(self.numbers)}" for _ in range(0, count, unit)]
            for n, each in enumerate(vectors):
                self.line(f"let {each} = {name}[{first} / {unit}u + {n}u];")
            words = [f"{each}[{n}]" for each in vectors for n in range(unit)]
        if size == 8:
            return [
                f"{kind}((u64({high}) << 32u) | u64({low}))" for low, high in zip(words[::2], words[1::2])
            ]
        if size == 4:
            return [f"bitcast<{kind}>({word})" for word in words]
        held = [self.define(DType.uint32, word) for word in words]
        shift = _bit_in_word(index, dtype) if lanes * size < 4 else "0u"
        return [
            f"extractBits({kind}({held[n * size // 4]}), {shift} + {n * size % 4 * 8}u, {8 * size}u)"
            for n in range(lanes)
        ]

    def store(self, array: Expr, index: str, dtype: DType, lanes: Sequence[str]) -> None:
        if array not in self.storage:
            for n, lane in enumerate(lanes):
                self.line(f"{self.word(array)}[{index} + {n}] = {lane};")
            return
        storage, first = self.storage[array], self._first_word(index, dtype)
        lanes = [self.define(dtype, _hidden(x, dtype)) if x in self.literals else x for x in lanes]
        (name, unit, start), words = storage, _packed(lanes, dtype)
        if (bits := 8 * dtype.itemsize * len(lanes)) < 32:
            place, shift = f"&{name}[{start}{first}]", _bit_in_word(index, dtype)
            self.line(f"atomicAnd({place}, ~({2**bits - 1}u << {shift}));")
            self.line(f"atomicOr({place}, ({words[0]}) << {shift});")
        elif unit == 0:
            for n, word in enumerate(words):
                self.line(f"atomicStore(&{name}[{start}{first} + {n}u], {word});")
        else:
            for n in range(len(words) // unit):
                element = f"{storage.element}({', '.join(words[n * unit : (n + 1) * unit])})"
                self.line(f"{name}[{first} / {unit}u + {n}u] = {element};")

    def _first_word(self, index: str, dtype: DType) -> str:
        size = dtype.itemsize
        return self.define(
            DType.uint32, f"u32({index}) " + (f"* {size // 4}u" if size >= 4 else f"/ {4 // size}u")
        )


def _type(dtype: DType) -> str:
    if dtype is DType.bool:
        return "bool"
    return "u32" if dtype is DType.float16 else f"{dtype.kind}{max(8 * dtype.itemsize, 32)}"


def _argument(number: int) -> str:
    return f"arguments[{number // 4}][{number % 4}]"


def _hidden(text: str, dtype: DType) -> str:
    """The same value, in a form that the shader compiler can neither fold nor regroup."""
    if dtype is DType.float32:
        return f"bitcast<f32>(bitcast<u32>({text}) ^ zero)"
    return f"{text} != bool(zero)" if dtype is DType.bool else f"{text} ^ {_type(dtype)}(zero)"


def _wrapped(text: str, dtype: DType) -> str:
    narrow = dtype.kind in "iu" and dtype.itemsize < 4
    return f"extractBits({text}, 0u, {8 * dtype.itemsize}u)" if narrow else text


def _infix(op: str, dtype: DType, a: str, b: str) -> str:
    sign = INFIX[op]
    if dtype is DType.float32 and op in ("eq", "ne"):
        # A shader compiler may assume that a number equals itself, and `!=` may be false for NaN.
        equal = f"(bitcast<u32>({a}) << 1u) <= 0xff000000u" if a == b else f"{a} == {b}"
        return equal if op == "eq" else f"!({equal})"
    if dtype is DType.bool and op not in ("and", "or", "eq", "ne"):
        return f"bool(u32(u32({a}) {sign} u32({b})) & 1u)"
    if op in ("quotient", "modulo"):
        return f"i32(u32({a}) {sign} u32({b}))"
    text = f"{a} {sign} u32({b})" if op in ("shl", "shr") else f"{a} {sign} {b}"
    return _wrapped(text, dtype) if op in ("add", "sub", "mul", "div", "shl") else text


def _bit_in_word(index: str, dtype: DType) -> str:
    return f"(u32({index}) % {4 // dtype.itemsize}u * {8 * dtype.itemsize}u)"


def _packed(lanes: Sequence[str], dtype: DType) -> list[str]:
    """The words that hold some lanes. The last may be partly filled."""
    bits = 8 * dtype.itemsize
    if bits == 64:
        return [f"u32({lane}{shift})" for lane in lanes for shift in ("", " >> 32u")]
    if bits == 32:
        return [f"bitcast<u32>({lane})" for lane in lanes]
    parts = [f"((u32({lane}) & {2**bits - 1}u) << {n * bits % 32}u)" for n, lane in enumerate(lanes)]
    return [" | ".join(parts[n : n + 32 // bits]) for n in range(0, len(parts), 32 // bits)]
