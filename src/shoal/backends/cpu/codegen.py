"""The kernel language as LLVM IR."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence

import numpy as np

from shoal.ir import DType
from shoal.kernels.lang.builder import Function, Statement
from shoal.kernels.lang.expr import Expr, shuffle
from shoal.kernels.lang.renderer import Renderer
from shoal.kernels.lang.target import CACHE_LINE, Target

_FLOAT_TYPES = {DType.float16: "half", DType.float32: "float", DType.float64: "double"}
_POINTERS = ("array", "local", "cell", "pointer", "offset")
_RUNNING_SUMS = ("fma", "byte_quads", "byte_mixed_quads")
_NO_MEMORY = "nounwind memory(inaccessiblemem: readwrite)"
"""For empty inline assembly, which keeps its place among its like and leaves loads and stores free."""
_INSTRUCTIONS = {
    # op: for floats, for signed integers, for unsigned integers and bools
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "quotient": ("", "udiv", "udiv"),
    "modulo": ("", "urem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "roundeven",
    "fma": "fmuladd",
}


_TARGET_INTRINSICS = {
    # (op, the result's bytes): its name
    ("byte_pairs", 32): "x86.avx2.pmadd.ub.sw",
    ("byte_pairs", 64): "x86.avx512.pmaddubs.w.512",
    ("short_pairs", 32): "x86.avx2.pmadd.wd",
    ("short_pairs", 64): "x86.avx512.pmaddw.d.512",
    ("byte_signs", 32): "x86.avx2.psign.b",
    ("byte_mixed_quads", 32): "x86.avx512.vpdpbusd.256",
    ("byte_mixed_quads", 64): "x86.avx512.vpdpbusd.512",
    ("byte_quads", 16): "aarch64.neon.sdot",
}


def function_module(function: Function, name: str, target: Target) -> str:
    """A module that exports the function, with its parameters as they are."""
    return LlvmRenderer(target).module(function, name, "")


def kernel_module(function: Function, name: str, target: Target) -> str:
    """A module that exports a kernel as `name(task, scratch, slots, frame)`.

    Its other parameters are `frame[slots[0]]`, `frame[slots[1]]` and so on, so that one table of slots serves
    every run, whatever its sizes and addresses.
    """
    lines, arguments = [], ["i64 %task", "ptr %scratch"]
    for n, parameter in enumerate(function.parameters[len(arguments) :]):
        lines += [
            f"%at{n} = getelementptr i64, ptr %slots, i64 {n}",
            f"%slot{n} = load i64, ptr %at{n}",
            f"%in{n} = getelementptr i64, ptr %frame, i64 %slot{n}",
            f"%argument{n} = load {_type(parameter)}, ptr %in{n}",
        ]
        arguments.append(f"{_type(parameter)} %argument{n}")
    lines += [f"%result = call i64 @work({', '.join(arguments)})", "ret i64 %result"]
    heading = f"define i64 @{name}(i64 %task, ptr %scratch, ptr %slots, ptr %frame) #0 {{"
    return (
        "\n  ".join([heading, *lines]) + "\n}\n" + LlvmRenderer(target).module(function, "work", "internal ")
    )


class LlvmRenderer(Renderer):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.declarations: dict[str, str] = {}
        self.exits: list[str] = []
        self.label = "entry"

    def module(self, function: Function, name: str, linkage: str) -> str:
        definition, bits = self.definition(function, name, linkage, "#0"), 8 * self.target.vector_bytes
        widths = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
        return "\n".join(
            [
                definition,
                *self.declarations.values(),
                f'attributes #0 = {{ nounwind "no-builtins" {widths} }}\n',
            ]
        )

    def definition(self, function: Function, name: str, linkage: str, attributes: str) -> str:
        self.names.update({parameter: f"%p{n}" for n, parameter in enumerate(function.parameters)})
        for local in function.locals:
            held = _lanes_of(local.dtype, local.lanes) if local.op == "cell" else _stored(local.dtype)
            self.names[local] = self.assign(f"alloca {held}, i64 {local.detail or 1}, align {CACHE_LINE}")
        self.block(function.body)
        parameters = [
            f"{'ptr noalias' if x.op == 'array' else 'i64'} {self.names[x]}" for x in function.parameters
        ]
        return "\n".join(
            [
                f"define {linkage}i64 @{name}({', '.join(parameters)}) {attributes} {{\nentry:",
                *(line if line.endswith(":") else f"  {line}" for line in self.lines),
                "  ret i64 0\n}",
            ]
        )

    def block(self, statements: Sequence[Statement]) -> None:
        """LLVM would put off the steps of a tile's sums until the last, and the operands would spill."""
        super().block(self._with_sums_needed(statements) if self.target.register_constraint else statements)

    def _with_sums_needed(self, statements: Sequence[Statement]) -> list[Statement]:
        ordered = []
        for statement in statements:
            ordered.append(statement)
            if statement.kind in ("let", "set") and (value := statement.args[-1]).op in _RUNNING_SUMS:
                ordered += [Statement("needed", (register,)) for register in self._registers(value)]
        return ordered

    def _registers(self, value: Expr) -> list[Expr]:
        lanes = self.target.vector_bytes // value.dtype.itemsize
        firsts = range(0, value.lanes - lanes + 1, lanes)
        return [shuffle(value, value, range(first, first + lanes)).bits_as(DType.int32) for first in firsts]

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self.numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def call(self, result: str, callee: str, *arguments: str) -> str:
        """Arguments come as `type value`. Intrinsics need no declaration."""
        if not callee.startswith(("@llvm.", "%")):
            types = ", ".join(argument.split()[0] for argument in arguments)
            self.declarations[callee] = f"declare {result} {callee}({types})"
        text = f"call {result} {callee}({', '.join(arguments)})"
        if result != "void":
            return self.assign(text)
        self.lines.append(text)
        return ""

    def expression(self, value: Expr, args: Sequence[str]) -> str:
        kind, op = _type(value), value.op
        typed = [f"{_type(arg)} {name}" for arg, name in zip(value.args, args)]
        if op in _INSTRUCTIONS:
            return self.assign(
                f"{_INSTRUCTIONS[op]['fi'.find(value.args[0].dtype.kind)]} {typed[0]}, {args[1]}"
            )
        if op in _INTRINSICS:
            return self.call(kind, f"@llvm.{_INTRINSICS[op]}", *typed)
        if name := _TARGET_INTRINSICS.get((op, value.lanes * value.dtype.itemsize)):
            return self.call(kind, f"@llvm.{name}", *typed)
        match op:
            case "opaque":
                return self.assign(f'call {kind} asm sideeffect "", "=v,0"({typed[0]}) {_NO_MEMORY}')
            case "offset":
                return self.assign(f"getelementptr {_stored(value.dtype)}, {', '.join(typed)}")
            case "literal":
                number = _number(value)
                return number if value.lanes == 1 else f"splat ({_scalar(value.dtype)} {number})"
            case "neg":
                return self.assign(f"fneg {typed[0]}")
            case "select":
                return self.assign(f"select {', '.join(typed)}")
            case "convert":
                return self.convert(value, typed[0])
            case "bitcast" | "pointer" | "address" | "truncate":
                instruction = {"pointer": "inttoptr", "address": "ptrtoint", "truncate": "fptosi"}.get(op, op)
                return self.assign(f"{instruction} {typed[0]} to {kind}")
            case "get":
                return self.assign(f"load {kind}, {typed[0]}")
            case "load":
                return self.load(value, typed)
            case "library":
                return self.call(kind, f"@{value.detail}{'f' if kind == 'float' else ''}", *typed)
            case "call" if value.detail:
                return self.call(kind, f"@{value.detail}", *typed)
            case "call":
                return self.call(kind, self.assign(f"inttoptr {typed[0]} to ptr"), *typed[1:])
            case "atomic":
                place = self.assign(f"inttoptr {typed[0]} to ptr")
                if value.detail == "load":
                    return self.assign(f"load atomic i64, ptr {place} seq_cst, align 8")
                operation = {"exchange": "xchg"}.get(value.detail, value.detail)
                return self.assign(f"atomicrmw {operation} ptr {place}, {typed[1]} seq_cst")
        return self.rearrange(value, typed)

    def rearrange(self, value: Expr, typed: Sequence[str]) -> str:
        kind = _type(value)
        match value.op:
            case "lane":
                return self.assign(f"extractelement {typed[0]}, i32 {value.detail}")
            case "any":
                return self.call("i1", "@llvm.vector.reduce.or", typed[0])
            case "shuffle":
                choice = ", ".join(f"i32 {lane}" for lane in value.detail)
                return self.assign(f"shufflevector {typed[0]}, {typed[1]}, <{value.lanes} x i32> <{choice}>")
        built = "poison"
        for lane, scalar in enumerate(typed):
            built = self.assign(f"insertelement {kind} {built}, {scalar}, i32 {lane}")
        if value.op == "vector":
            return built
        assert value.op == "spread", value.op
        return self.assign(
            f"shufflevector {kind} {built}, {kind} poison, <{value.lanes} x i32> zeroinitializer"
        )

    def convert(self, value: Expr, typed: str) -> str:
        source, wanted = value.args[0].dtype, value.dtype
        widens = source is DType.bool or source.itemsize < wanted.itemsize
        if source.kind == "f" and wanted.kind != "f":
            return self.call(_type(value), f"@llvm.fpto{'s' if wanted.kind == 'i' else 'u'}i.sat", typed)
        if source.kind == "f":
            instruction = "fpext" if widens else "fptrunc"
        elif wanted.kind == "f":
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        elif widens:
            instruction = "sext" if source.kind == "i" else "zext"
        else:
            instruction = "bitcast" if source.itemsize == wanted.itemsize else "trunc"
        return self.assign(f"{instruction} {typed} to {_type(value)}")

    def place(self, data: Expr, index: Expr, typed: Sequence[str]) -> str:
        """The pointer, or the vector of pointers, for a load or a store."""
        pointer = self.assign(f"getelementptr {_scalar(data.dtype)}, {typed[0]}, {typed[1]}")
        return f"ptr {pointer}" if index.lanes == 1 else f"<{index.lanes} x ptr> {pointer}"

    def load(self, value: Expr, typed: Sequence[str]) -> str:
        """It assumes no alignment, since weights that are mapped from a file may have none."""
        kind, index = _type(value), value.args[1]
        place = self.place(value, index, typed)
        if index.lanes == 1 and len(typed) == 2:
            return self.assign(f"load {kind}, {place}, align 1")
        mask = typed[2] if len(typed) > 2 else f"<{value.lanes} x i1> splat (i1 true)"
        intrinsic = "@llvm.masked.load" if index.lanes == 1 else "@llvm.masked.gather"
        return self.call(kind, intrinsic, _aligned(place, 1), mask, f"{kind} zeroinitializer")

    def store(self, index: Expr, data: Expr, typed: Sequence[str]) -> None:
        place, size = self.place(data, index, typed), data.dtype.itemsize
        if index.lanes == 1 and len(typed) == 3:
            self.lines.append(f"store {typed[2]}, {place}, align {size}")
            return
        mask = typed[3] if len(typed) > 3 else f"<{data.lanes} x i1> splat (i1 true)"
        if len(typed) > 3 and data.dtype.kind != "f" and self.target.vector_bytes == 64:
            mask = self.hidden_mask(mask, data.lanes)
        intrinsic = "@llvm.masked.store" if index.lanes == 1 else "@llvm.masked.scatter"
        self.call("void", intrinsic, typed[2], _aligned(place, size), mask)

    def hidden_mask(self, typed: str, lanes: int) -> str:
        """For AVX-512, LLVM 22 merges a truncation into a masked store. If it then sees that the mask has
        one lane, it stores that lane at its width before the truncation, and overwrites what follows."""
        bits = self.assign(f"bitcast {typed} to i{lanes}")
        word = bits if lanes == 64 else self.assign(f"zext i{lanes} {bits} to i64")
        hidden = self.assign(f'call i64 asm "", "=r,0"(i64 {word}) nounwind willreturn memory(none)')
        bits = hidden if lanes == 64 else self.assign(f"trunc i64 {hidden} to i{lanes}")
        return f"<{lanes} x i1> " + self.assign(f"bitcast i{lanes} {bits} to <{lanes} x i1>")

    def statement(self, statement: Statement) -> None:
        args = statement.args[1:] if statement.kind == "loop" else statement.args
        typed = [f"{_type(arg)} {self.name(arg)}" for arg in args]
        match statement.kind:
            case "set":
                self.lines.append(f"store {typed[1]}, {typed[0]}")
            case "store":
                self.store(args[1], args[2], typed)
            case "stream":  # a store of whole cache lines that goes past the caches
                place = self.place(args[2], args[1], typed)
                self.lines.append(f"store {typed[2]}, {place}, align {CACHE_LINE}, !nontemporal !{{i32 1}}")
            case "prefetch":
                place = self.assign(f"inttoptr {typed[0]} to ptr")
                self.call(
                    "void", "@llvm.prefetch", f"ptr {place}", "i32 0", f"i32 {4 - args[1].detail}", "i32 1"
                )
            case "needed":
                constraint = self.target.register_constraint
                self.lines.append(f'call void asm sideeffect "", "{constraint}"({typed[0]}) {_NO_MEMORY}')
            case "return":
                self.branch(f"ret {typed[0]}", self.new_label())
            case "break":
                self.branch(f"br label %{self.exits[-1]}", self.new_label())
            case "if":
                then, otherwise, end = self.new_label(), self.new_label(), self.new_label()
                self.branch(f"br {typed[0]}, label %{then}, label %{otherwise}", then)
                for block, following in zip((*statement.blocks, []), (otherwise, end)):
                    self.block(block)
                    self.branch(f"br label %{end}", following)
            case _:
                self.loop(statement, [self.name(arg) for arg in args])

    def loop(self, statement: Statement, bounds: Sequence[str]) -> None:
        before, (head, body, again, end) = self.label, (self.new_label() for _ in range(4))
        counter = f"%i{head}"
        self.branch(f"br label %{head}", head)
        with self.scope():
            going = "true"
            if bounds:
                self.names[statement.args[0]] = counter
                self.lines.append(f"{counter} = phi i64 [{bounds[0]}, %{before}], [{counter}.next, %{again}]")
                going = self.assign(f"icmp slt i64 {counter}, {bounds[1]}")
            self.branch(f"br i1 {going}, label %{body}, label %{end}", body)
            self.exits.append(end)
            self.block(statement.blocks[0])
            self.exits.pop()
        self.branch(f"br label %{again}", again)
        if bounds:
            self.lines.append(f"{counter}.next = add nsw i64 {counter}, {bounds[2]}")
        self.branch(f"br label %{head}", end)

    def new_label(self) -> str:
        return f"b{next(self.numbers)}"

    def branch(self, terminator: str, following: str) -> None:
        self.lines += [terminator, f"{following}:"]
        self.label = following


def _scalar(dtype: DType) -> str:
    return "i1" if dtype is DType.bool else _FLOAT_TYPES.get(dtype) or _stored(dtype)


def _stored(dtype: DType) -> str:
    return f"i{8 * dtype.itemsize}"


def _lanes_of(dtype: DType, lanes: int) -> str:
    return _scalar(dtype) if lanes == 1 else f"<{lanes} x {_scalar(dtype)}>"


def _type(value: Expr) -> str:
    return "ptr" if value.op in _POINTERS else _lanes_of(value.dtype, value.lanes)


def _aligned(place: str, size: int) -> str:
    kind, name = place.rsplit(" ", 1)
    return f"{kind} align {size} {name}"


def _number(value: Expr) -> str:
    if value.dtype is DType.bool:
        return "true" if value.detail else "false"
    if value.dtype.kind != "f":
        half = 1 << (8 * value.dtype.itemsize - 1)
        return str((value.detail + half) % (2 * half) - half)
    with np.errstate(over="ignore"):
        rounded = math.nan if math.isnan(value.detail) else float(value.dtype.numpy.type(value.detail))
    return "0x" + struct.pack(">d", rounded).hex()
