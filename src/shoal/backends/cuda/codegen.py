"""The kernel language as C++ for both CUDA and HIP. What differs between the two is in `prelude.h`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shoal.backends.gpu.codegen import INFIX, LaneRenderer
from shoal.ir import DType
from shoal.kernels.gpu.builder import THREADS, Built
from shoal.kernels.lang.builder import carrier
from shoal.kernels.lang.expr import Expr

PRELUDE = Path(__file__).with_name("prelude.h").read_text()
NVRTC_OPTIONS = ("--std=c++17", "--fmad=false")
HIP_OPTIONS = ("-std=c++17", "-O3", "-ffp-contract=off")
"""Both compilers would otherwise fuse any product with a sum."""

_INSTRUCTIONS = {"abs": "fabs", "round": "rint"} | {name: name for name in ("sqrt", "floor", "ceil", "fma")}
_WRAPPING = ("add", "sub", "mul", "shl", "quotient", "modulo")
"""These are worked out without a sign, since signed overflow is undefined and signed division slower."""


def entry_name(kernel: Built) -> str:
    return f"shoal_{kernel.name}"


def source(kernel: Built) -> str:
    """It follows `PRELUDE`. Its parameters are the address of its arguments, and then its bindings."""
    return _Cpp().function(kernel)


class _Cpp(LaneRenderer):
    def function(self, kernel: Built) -> str:
        parameters = ["const I32* __restrict__ arguments"]
        for n, (array, binding) in enumerate(zip(kernel.function.parameters, kernel.bindings)):
            self.declare(array, name := f"buffer{n}")
            parameters.append(f"{'' if binding.writes else 'const '}{_element(array)}* __restrict__ {name}")
        for n, local in enumerate(kernel.function.locals):
            if local.op == "cell":
                self.declare_cell(local)
                continue
            self.declare(local, name := f"array{n}")
            place = "alignas(16) __shared__ " if local.op == "shared" else ""
            self.line(f"{place}{_element(local)} {name}[{local.detail}];")
        self.block(kernel.function.body)
        heading = f"KERNEL({THREADS}) {entry_name(kernel)}({', '.join(parameters)}) {{"
        return "\n".join([heading, *self.lines, "}", ""])

    def declaration(self, name: str, dtype: DType, text: str | None) -> str:
        return f"{_type(dtype)} {name};" if text is None else f"const {_type(dtype)} {name} = {text};"

    def loop_heading(self, counter: str, start: str, stop: str, step: str) -> str:
        return f"for (I32 {counter} = {start}; {counter} < {stop}; {counter} += {step})"

    def barrier(self) -> str:
        return "meet();"

    def literal(self, value: Expr) -> str:
        dtype = value.dtype
        if dtype is DType.bool:
            return "true" if value.detail else "false"
        if dtype.kind != "f":
            bits = value.detail % (1 << 8 * dtype.itemsize)
            plain = dtype is DType.int32 and abs(value.detail) < 2**31
            return _enclosed(str(value.detail)) if plain else f"({_type(dtype)}){bits:#x}u"
        with np.errstate(over="ignore"):
            number = np.array(value.detail, dtype.numpy)
        if not np.isfinite(number):
            return f"bits_as<{_type(dtype)}>({int(number.view(f'u{dtype.itemsize}')):#x}u)"
        return _enclosed(repr(float(number)) + "f" * (dtype is DType.float32))

    def scalar(self, value: Expr, args: Sequence[str]) -> str:
        op, dtype, kind, listed = value.op, value.dtype, _type(value.dtype), ", ".join(args)
        if op in INFIX:
            return _infix(op, value.args[0].dtype, *args)
        if op in _INSTRUCTIONS:
            return f"INSTRUCTION({_INSTRUCTIONS[op]}{'f' * (dtype is DType.float32)})({listed})"
        match op:
            case "thread" | "group":
                return op.upper()
            case "argument":
                return f"arguments[{value.detail}]"
            case "neg":
                return f"-{args[0]}"
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "library":
                return f"LIBRARY({value.detail})({listed})"
            case "dot_bytes":
                return f"dot_bytes({listed})"
            case "bitcast":
                return f"bits_as<{kind}>({args[0]})"
            case "exchange":
                return _exchanged(args[0], dtype, value.detail)
        assert op in ("convert", "truncate"), op
        widen = "from_float16" if value.args[0].dtype is DType.float16 else ""
        return f"({kind}){widen}({args[0]})" if widen else f"({kind}){args[0]}"

    def load(self, array: Expr, index: str, dtype: DType, lanes: int) -> list[str]:
        place = self._place(array, index, dtype, "const ")
        if lanes == 1 or array.op == "local":
            return [f"({place})[{lane}]" for lane in range(lanes)]
        unit, each = _unit(dtype, lanes)
        pack, name = f"Pack<{unit}, {lanes // each}>", f"w{next(self.numbers)}"
        self.line(f"const {pack} {name} = *(const {pack}*)({place});")
        if each == 1:
            return [f"{name}.lane[{n}]" for n in range(lanes)]
        bits = 8 * dtype.itemsize
        return [f"({_type(dtype)})({name}.lane[{n // each}] >> {n % each * bits})" for n in range(lanes)]

    def store(self, array: Expr, index: str, dtype: DType, lanes: Sequence[str]) -> None:
        place = self._place(array, index, dtype, "")
        if len(lanes) == 1 or array.op == "local":
            for n, lane in enumerate(lanes):
                self.line(f"({place})[{n}] = {lane};")
            return
        (unit, each), bits = _unit(dtype, len(lanes)), 8 * dtype.itemsize
        if each > 1:
            parts = [f"(U32)(U{bits}){lane} << {n % each * bits}" for n, lane in enumerate(lanes)]
            lanes = [" | ".join(parts[n : n + each]) for n in range(0, len(parts), each)]
        pack = f"Pack<{unit}, {len(lanes)}>"
        self.line(f"*({pack}*)({place}) = {pack}{{{{{', '.join(lanes)}}}}};")

    def _place(self, array: Expr, index: str, dtype: DType, qualifier: str) -> str:
        cast = "" if _type(dtype) == _element(array) else f"({qualifier}{_type(dtype)}*)"
        return f"{cast}{self.word(array)} + {index}"


def _type(dtype: DType) -> str:
    return "bool" if dtype is DType.bool else f"{carrier(dtype).kind.upper()}{8 * dtype.itemsize}"


def _element(array: Expr) -> str:
    return "U8" if array.dtype is DType.bool else _type(array.dtype)


def _unit(dtype: DType, lanes: int) -> tuple[str, int]:
    """The type in which lanes move, and how many each holds. Only words make the widest loads."""
    in_words = dtype.itemsize < 4 <= lanes * dtype.itemsize
    return ("U32", 4 // dtype.itemsize) if in_words else (_type(dtype), 1)


def _enclosed(number: str) -> str:
    return f"({number})" if number.startswith("-") else number


def _infix(op: str, dtype: DType, a: str, b: str) -> str:
    sign = INFIX[op]
    if dtype is DType.bool and op in _WRAPPING:
        return f"(bool)(({a} {sign} {b}) & 1)"
    if dtype.kind == "f" or op not in _WRAPPING:
        return f"{a} {sign} {b}"
    unsigned = f"(U{max(8 * dtype.itemsize, 32)})"
    return f"({_type(dtype)})({unsigned}{a} {sign} {unsigned}{b})"


def _exchanged(text: str, dtype: DType, distance: int) -> str:
    function, word = ("exchange_words", "U64") if dtype.itemsize == 8 else ("exchange_word", "U32")
    if dtype.kind == "f":
        return f"bits_as<{_type(dtype)}>({function}(bits_as<{word}>({text}), {distance}))"
    return f"({_type(dtype)}){function}(({word}){text}, {distance})"
