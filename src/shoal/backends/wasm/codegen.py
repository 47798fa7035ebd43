"""Adapts the LLVM IR renderer to WebAssembly, where the browser does little to optimise the code further."""

from __future__ import annotations

from collections.abc import Sequence

from shoal.backends.cpu.codegen import LlvmRenderer
from shoal.ir import DType
from shoal.kernels.lang.builder import Statement
from shoal.kernels.lang.expr import INDEX, Expr, as_expr
from shoal.kernels.lang.target import WASM

I16, I32, F64 = DType.int16, DType.int32, DType.float64

MAX_FOLDED_OFFSET = 64 << 10
"""Constant offsets below this are folded into loads and stores. No array lies below this address, so
subtracting such an offset from an element's address never wraps."""


class WasmRenderer(LlvmRenderer):
    def __init__(self) -> None:
        super().__init__(WASM)
        self.libm_calls: set[str] = set()
        """The names of the `libm` functions that the rendered code calls."""

    def expression(self, value: Expr, args: Sequence[str]) -> str:
        match value.op:
            case "library":
                self.libm_calls.add(value.detail)
                bits = [x.to(F64).bitcast(INDEX) for x in value.args]
                result = Expr("call", INDEX, 1, bits, f"maths.{value.detail}")
                return self.name(result.bitcast(F64).to(value.dtype))
            case "byte_quads":
                return self.name(_byte_quads(*value.args))
            case "byte_lookup":
                return self.call("<16 x i8>", "@llvm.wasm.swizzle", *(f"<16 x i8> {name}" for name in args))
            case "short_pairs":
                return self.call("<4 x i32>", "@llvm.wasm.dot", *(f"<8 x i16> {name}" for name in args))
        return super().expression(value, args)

    def statement(self, statement: Statement) -> None:
        if statement.kind != "prefetch":
            super().statement(statement)

    def element_pointer(self, data: Expr, index: Expr, typed: Sequence[str]) -> str:
        """Emit an address whose constant part folds into the offset field of a load or store.

        The variable part is hidden behind inline assembly, since LLVM would otherwise rewrite a loop's
        addresses and lose the constant offset.
        """
        terms, constant = _linear(index) if index.lanes == 1 else ({}, -1)
        if not 0 <= (offset := constant * data.dtype.itemsize) < MAX_FOLDED_OFFSET:
            return super().element_pointer(data, index, typed)
        variable = as_expr(sum(term * factor for term, factor in terms.items()))
        base = super().element_pointer(data, variable, [typed[0], f"i64 {self.name(variable)}"])
        opaque = self.assign(f'call ptr asm "", "=r,0"({base}) nounwind willreturn memory(none)')
        return "ptr " + self.assign(f"getelementptr nuw i8, ptr {opaque}, i32 {offset}")


def _byte_quads(total: Expr, *operands: Expr) -> Expr:
    """Add dot products of four bytes to int32 lanes.

    WebAssembly's narrowest dot product takes 16-bit lanes, so the even and odd bytes are widened separately.
    """
    for halves in ([x.bitcast(I16) << shift >> 8 for x in operands] for shift in (8, 0)):
        total = total + Expr("short_pairs", I32, total.lanes, halves)
    return total


def _linear(index: Expr) -> tuple[dict[Expr, int], int]:
    """Split an index into a linear combination of terms, as a dict of coefficients, and a constant."""
    if index.op == "literal":
        return {}, index.detail
    if index.op in ("add", "mul"):
        (left, a), (right, b) = map(_linear, index.args)
        if index.op == "add":
            return {term: left.get(term, 0) + right.get(term, 0) for term in left | right}, a + b
        if not (left and right):
            return {x: n * b for x, n in left.items()} | {x: n * a for x, n in right.items()}, a * b
    return {index: 1}, 0
