"""What the renderers of C-like languages share. Each lane of a vector is a variable of its own."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Iterator, Sequence

from shoal.ir import DType
from shoal.kernels.lang.builder import Statement
from shoal.kernels.lang.elementwise import to_float16
from shoal.kernels.lang.expr import Expr, select
from shoal.kernels.lang.renderer import Renderer

INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "rem": "%",
    "quotient": "/",
    "modulo": "%",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
}


class LaneRenderer(Renderer):
    """A float16 is held as its 16 bits. The only things done with one are `bitcast` to or from uint16, and
    `convert` to float32."""

    def __init__(self) -> None:
        super().__init__()
        self._lanes: dict[str, list[str]] = {}
        self._indent = "  "

    @abc.abstractmethod
    def declaration(self, name: str, dtype: DType, text: str | None) -> str:
        """A constant with this value, or without one a variable."""

    @abc.abstractmethod
    def literal(self, value: Expr) -> str: ...

    @abc.abstractmethod
    def scalar(self, value: Expr, args: Sequence[str]) -> str:
        """One lane of an operation. Beside those in `INFIX`, `value.op` may be:

        | op | meaning |
        |---|---|
        | `neg`, `abs`, `sqrt`, `floor`, `ceil`, `round`, `fma`, `select`, `bitcast` | as in `expr.py` |
        | `convert` | never from a float to an integer, nor to bool |
        | `truncate` | a float to an integer that can hold it |
        | `library` | the float64 function of C that the detail names |
        | `thread`, `group`, `argument` | an int32; the detail is the argument's number |
        | `exchange` | the argument as it is in the thread whose number is this one's XOR the detail |
        | `dot_bytes` | the first int32, plus the products of the signed bytes of the other two |
        """

    @abc.abstractmethod
    def load(self, array: Expr, index: str, dtype: DType, lanes: int) -> list[str]:
        """The index counts elements of `dtype`, which may be wider than the array's own."""

    @abc.abstractmethod
    def store(self, array: Expr, index: str, dtype: DType, lanes: Sequence[str]) -> None: ...

    @abc.abstractmethod
    def loop_heading(self, counter: str, start: str, stop: str, step: str) -> str: ...

    @abc.abstractmethod
    def barrier(self) -> str: ...

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    def define(self, dtype: DType, text: str | None) -> str:
        name = f"v{next(self.numbers)}"
        self.line(self.declaration(name, dtype, text))
        return name

    def declare(self, value: Expr, name: str) -> None:
        """Name a parameter, a local array or a counter."""
        self.names[value] = self._vector([name])

    def declare_cell(self, cell: Expr) -> None:
        self.names[cell] = self._vector([self.define(cell.dtype, None) for _ in range(cell.lanes)])

    def word(self, value: Expr) -> str:
        """The name of a scalar or an array."""
        return self._lanes[self.name(value)][0]

    def restate(self, value: Expr) -> Expr | None:
        if value.op == "convert" and value.args[0].dtype.kind == "f" and value.dtype.kind in "iu":
            (x,), (lowest, highest) = value.args, value.dtype.limits
            inside = select((x > lowest) & (x < highest), x, 0)
            whole = Expr("truncate", value.dtype, value.lanes, [inside])
            return select(x >= highest, highest, select(x <= lowest, lowest, whole))
        if value.op == "convert" and value.dtype is DType.float16:
            return to_float16(value.args[0]).bits_as(DType.float16)
        return super().restate(value)

    def expression(self, value: Expr, args: Sequence[str]) -> str:
        given = [self._lanes[arg] for arg in args]
        joined = [lane for lanes in given for lane in lanes]
        match value.op:
            case "literal":
                return self._vector([self.literal(value)] * value.lanes)
            case "spread":
                return self._vector(joined * value.lanes)
            case "vector":
                return self._vector(joined)
            case "lane":
                return self._vector([joined[value.detail]])
            case "shuffle":
                return self._vector([joined[lane] for lane in value.detail])
            case "get":
                return self._vector([self.define(value.dtype, lane) for lane in joined])
            case "load":
                texts = self.load(value.args[0], given[1][0], value.dtype, value.lanes)
            case _:
                texts = [self.scalar(value, [lanes[n] for lanes in given]) for n in range(value.lanes)]
        return self._vector([self.define(value.dtype, text) for text in texts])

    def statement(self, statement: Statement) -> None:
        args = statement.args
        match statement.kind:
            case "set":
                for cell, lane in zip(*(self._lanes[self.name(arg)] for arg in args)):
                    self.line(f"{cell} = {lane};")
            case "store":
                self.store(args[0], self.word(args[1]), args[2].dtype, self._lanes[self.name(args[2])])
            case "barrier":
                self.line(self.barrier())
            case "if":
                for heading, block in zip((f"if ({self.word(args[0])})", "else"), statement.blocks):
                    with self._braces(heading):
                        self.block(block)
            case _:
                assert statement.kind == "loop", statement.kind
                bounds, counter = [self.word(arg) for arg in args[1:]], f"n{next(self.numbers)}"
                with self._braces(self.loop_heading(counter, *bounds)), self.scope():
                    self.declare(args[0], counter)
                    self.block(statement.blocks[0])

    def _vector(self, lanes: list[str]) -> str:
        name = str(len(self._lanes))
        self._lanes[name] = lanes
        return name

    @contextlib.contextmanager
    def _braces(self, heading: str) -> Iterator[None]:
        self.line(heading + " {")
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self.line("}")
