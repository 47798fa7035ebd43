"""A Jinja sandbox that charges every step of a chat template to the current `Budget`.

Jinja's own sandbox keeps a template from files and from Python's internals. This one adds limits on time and
memory, without signals or a second process, so that they work in any thread and cost nothing to set up.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from shoal.errors import ShoalError
from shoal.llm.chat import jinja_guards
from shoal.llm.chat.resource_limits import Budget, MeteredIterator, current

MAX_SOURCE = 1 << 18
MAX_GENERATED_CODE = 1 << 21

_ITERATING_FILTERS = {
    *("batch", "groupby", "join", "list", "map", "max", "min", "reject", "rejectattr", "select"),
    *("selectattr", "slice", "sort", "sum", "unique"),
}


class _Instrumenter(NodeTransformer):
    """Rewrites a template's syntax tree, adding metering filters where Jinja's sandbox has no hook.

    Those filters take the context, which also stops Jinja from evaluating constant expressions at compile
    time.
    """

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        current().check_time()
        node = super().generic_visit(node)
        if isinstance(node, nodes.Call | nodes.Filter | nodes.Test) and node.dyn_args:
            node.dyn_args = _filtered("list", node.dyn_args)
        match node:
            case nodes.Output():
                node.nodes = [_filtered("<output>", child) for child in node.nodes]
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_filtered("<track>", nodes.Const(0)), lineno=node.lineno))
                node.test = node.test and _filtered("<track>", node.test)
            case nodes.Operand():
                node.expr = _filtered("<track>", node.expr)
            case nodes.Pair():
                node.key = _filtered("<track>", node.key)
            case nodes.Concat():
                return _filtered("join", _filtered("<track>", nodes.List(node.nodes, lineno=node.lineno)))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _filtered("<track>", node)
        return node


def _filtered(filter: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, filter, [], [], None, None, lineno=node.lineno)


class _MeteredLexer(Extension):
    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            current().check_time()
            yield token


class _MeteredCodeGenerator(CodeGenerator):
    def write(self, x: str) -> None:
        super().write(x)
        if self.stream.tell() > MAX_GENERATED_CODE:
            raise ShoalError(
                f"the model's chat template compiles to over the limit of {MAX_GENERATED_CODE} characters"
            )

    def newline(self, node: nodes.Node | None = None, extra: int = 0) -> None:
        current().check_time()
        super().newline(node, extra)


class _MeteredFormatter(SandboxedFormatter):
    """Makes a dry run of `str.format`, checking each field against the budget before formatting it."""

    _size = 0

    def format_field(self, value: Any, format_spec: str) -> str:
        budget = current()
        jinja_guards.format_field(budget, format_spec)
        text = budget.track(format(value, format_spec))
        self._size += len(text)
        budget.check_size(self._size)
        return text


class _Namespace(Namespace):
    """A Jinja namespace that charges its contents to the budget when it is printed."""

    def __repr__(self) -> str:
        budget = current()
        budget.count_output(budget.size(budget.track(dict(self._Namespace__attrs))))
        return Namespace.__repr__(self)


class Sandbox(ImmutableSandboxedEnvironment):
    """The Jinja environment for chat templates. Compiling and rendering must happen in `with Budget(...)`."""

    code_generator_class = _MeteredCodeGenerator
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(
        self, filters: Mapping[str, Callable[..., Any]], globals: Mapping[str, Any], **options: Any
    ) -> None:
        super().__init__(optimized=False, **options)
        self.add_extension(_MeteredLexer)
        self.filters = {name: _filter(name, each) for name, each in {**self.filters, **filters}.items()}
        self.filters |= {"<track>": _track, "<output>": _output}
        self.tests = {name: _metered(each, jinja_guards.TESTS.get(name)) for name, each in self.tests.items()}
        self.binop_table = {
            name: _metered(each, jinja_guards.OPERATORS.get(name)) for name, each in self.binop_table.items()
        }
        self.globals |= {**globals, "namespace": _Namespace}
        for name, check in jinja_guards.GLOBALS.items():
            # Wrapping the global `dict` also hides methods such as `dict.clear`, which could mutate a dict.
            self.globals[name] = _metered(self.globals[name], check)
        self.globals["dict"].fromkeys = self.wrap_str_format(dict.fromkeys)  # type: ignore[attr-defined]

    def load(self, source: str) -> jinja2.Template:
        if len(source) > MAX_SOURCE:
            raise ShoalError(
                f"the model's chat template has {len(source)} characters, and the limit is {MAX_SOURCE}"
            )
        return self.from_string(_Instrumenter().visit(self.parse(source)).set_environment(self))

    def concat(self, parts: Iterable[str]) -> str:
        budget, kept, size = current(), [], 0
        for part in parts:
            kept.append(part)
            budget.check_size(size := size + len(part))
        return budget.track("".join(kept))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget = current()
        # Jinja adds the variables of the enclosing loop or block to each call, and later removes them.
        arguments = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]
        size = budget.size(budget.track((*args, *arguments)))
        return budget.track(super().call(context, function, *args, **kwargs), size)

    def getitem(self, obj: Any, argument: Any) -> Any:
        current().check_time()
        return super().getitem(obj, argument)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        """Wrap a costly method in its budget check, or return None for any other value.

        Jinja passes every attribute that a template reads through this hook, so it guards more than
        `str.format`.
        """
        if not isinstance(value, types.MethodType | types.BuiltinMethodType):
            return None
        if check := jinja_guards.METHODS.get(value.__name__):
            return _metered(value, lambda budget, /, *args, **kw: check(budget, value.__self__, *args, **kw))
        if (formatting := super().wrap_str_format(value)) is None:
            return None

        def try_format(budget: Budget, /, *args: Any, **kwargs: Any) -> None:
            by_name = args[0] if args and value.__name__ == "format_map" else kwargs
            _MeteredFormatter(self).vformat(str(value.__self__), args, by_name)

        return _metered(formatting, try_format)


@jinja2.pass_context
def _track(context: Context, value: Any) -> Any:
    return current().track(value)


@jinja2.pass_context
def _output(context: Context, value: Any) -> Any:
    budget = current()
    budget.count_output(1 + budget.size(budget.track(value)))
    return value


def _metered(function: Any, check: jinja_guards.Check | None) -> Callable[..., Any]:
    """Wrap a function so that `check` runs before it, and its result is charged to the budget."""
    skipped = _injected_arguments(function)

    def metered(*args: Any, **kwargs: Any) -> Any:
        budget = current()
        if check:
            args = tuple(budget.track(list(x)) if isinstance(x, MeteredIterator) else x for x in args)
            check(budget, *args[skipped:], **kwargs)
        result = function(*args, **kwargs)
        return budget.track(MeteredIterator(result) if _is_lazy(result) else result)

    if skipped:
        metered.jinja_pass_arg = function.jinja_pass_arg  # type: ignore[attr-defined]
    return metered


def _filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a Jinja filter in its budget check. One that iterates over its input is also metered per item."""
    metered, subject = _metered(function, jinja_guards.FILTERS.get(name)), _injected_arguments(function)
    if name not in _ITERATING_FILTERS:
        return metered

    @functools.wraps(metered)
    def iterating(*args: Any, **kwargs: Any) -> Any:
        items = args[subject] and MeteredIterator(args[subject])
        return metered(*args[:subject], items, *args[subject + 1 :], **kwargs)

    return iterating


def _is_lazy(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, LoopContext)


def _injected_arguments(function: object) -> int:
    """How many arguments Jinja passes to a function before the template's: 1 for its context, or else 0."""
    return int(hasattr(function, "jinja_pass_arg"))
