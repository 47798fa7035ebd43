"""The op record: everything that Shoal knows about one operation stands in one subclass of `Op`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from shoal.ir.dtypes import FLOATS, DType
from shoal.ir.sizes import Dim, Size, evaluate, names_within
from shoal.ir.types import Checks, TensorType

if TYPE_CHECKING:
    from shoal.ir.graph import Graph, Node
    from shoal.ir.value import Value

REGISTRY: dict[str, type[Op]] = {}

RuleName: TypeAlias = Literal["vjp", "jvp", "batch"]


class Sample(NamedTuple):
    """A use of an op, for the tests: `build` is called with one Value per shape."""

    build: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    dtypes: tuple[DType, ...] = FLOATS
    low: float = -3.0
    high: float = 3.0


class RuleContext(NamedTuple):
    """The node that a rule is asked to differentiate or batch."""

    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    varying: tuple[bool, ...]
    """Which operands want a gradient, have a tangent or have a batch axis. At least one does."""
    transform: Callable[..., Graph]
    """Does to a subgraph what is being done to this node, given which of its inputs vary. In reverse mode it
    also takes which of its outputs have a cotangent."""

    @property
    def result(self) -> Value:
        return self.results[0]


class ShardSpec(NamedTuple):
    """A sharded axis, seen as `runs` equal runs, of each of which a shard holds the same range.

    A matrix that holds queries, keys and values side by side is sharded in three runs.
    """

    axis: int
    runs: Size = 1


OperandSpecs: TypeAlias = list[ShardSpec | None]
"""How each operand is sharded. None is for one that every shard needs whole."""


class Factor(NamedTuple):
    """Axes that are sharded together, like those that share a letter in an einsum."""

    result: int | None
    """None if the factor is contracted: the result is then the sum of the shards' results."""
    operands: Sequence[int | None]
    """None for an operand that every shard needs whole."""
    size: Size | None = None
    """How many indivisible blocks the axes hold, if they cannot be split between any two elements."""
    name: Literal["rows", "columns", "k", "batch", "channels"] | None = None
    """Offers the factor to the per-op shard chooser, which prices and reports a split by this name."""
    other_results: Sequence[int] = ()
    """The axis in each result after the first. An op with several results contracts no factor."""

    def operand_specs(self, runs: Size = 1) -> OperandSpecs:
        return [None if axis is None else ShardSpec(axis, runs) for axis in self.operands]


@dataclasses.dataclass(frozen=True, repr=False)
class Op:
    """An operation. A subclass's dataclass fields are its attributes, so equal ops compare equal.

    An op that has a `decompose` is a composite; the rest are the primitives that back ends implement.
    A composite that lacks one of the rules `vjp`, `jvp` and `batch` takes it from its decomposition.

    An op that can be saved is declared with `stored_as`, which registers it under that name. `.shoal` files
    hold that name and the names of the fields, so those never change, whatever the class is called. An op
    without one, such as a base class or an op internal to the compiler, is named after its class.
    """

    name: ClassVar[str]
    samples: ClassVar[tuple[Sample, ...]] = ()
    moves_data: ClassVar[bool] = False
    """Whether the op only rearranges elements, so that its reference needs no extra precision."""
    flat: ClassVar[bool] = False
    """Whether the op's derivative is zero wherever it has one, so that it needs no rule for it."""
    missing_rules: ClassVar[Mapping[RuleName, str]] = {}
    """Why the op lacks a rule, in the words of the error that a user gets."""

    def __init_subclass__(cls, stored_as: str | None = None) -> None:
        cls.name = stored_as or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if stored_as:
            REGISTRY[stored_as] = cls

    def infer(self, check: Checks, *operands: Any, **_: Any) -> TensorType | tuple[TensorType, ...]:
        """The type of each result, given each operand's. It must reject all that a kernel cannot run."""
        raise NotImplementedError

    def reference(self, *operands: Any, **_: Any) -> Any:
        """The results in NumPy. Floats arrive as float64, and the caller rounds what is returned."""
        raise NotImplementedError

    def decompose(self, *operands: Any, **_: Any) -> Any:
        """The results as Values, built from simpler ops."""
        raise NotImplementedError

    def vjp(self, at: RuleContext, *cotangents: Any, **_: Any) -> Sequence[Value | None]:
        """Each operand's gradient, from each result's. None is for zeros. The caller fits it to its shape."""
        raise NotImplementedError

    def jvp(self, at: RuleContext, *tangents: Any, **_: Any) -> Value | Sequence[Value | None]:
        """Each result's tangent, from each operand's, which is None for zeros. The caller stretches it."""
        raise NotImplementedError

    def batch(self, at: RuleContext, *operands: Any, **_: Any) -> Value | Sequence[Value]:
        """The results with a first axis of examples, which the varying operands have. `at` is one example."""
        raise NotImplementedError

    def sharding(self, node: Node) -> Sequence[Factor]:
        """The factors along which a node can be computed in shards. Other axes stay whole."""
        return ()

    def for_shard(self, node: Node, axis: int, size: Size) -> Op:
        """The op that computes `size` of the result's `axis`. It differs only if an attribute holds sizes."""
        return self

    def factor_along(self, node: Node, axis: int | None) -> Factor | None:
        """The factor of one axis of the first result, or with None, the contracted one."""
        return next((factor for factor in self.sharding(node) if factor.result == axis), None)

    def operand_specs(self, node: Node, spec: ShardSpec) -> OperandSpecs | None:
        """What a shard of the result needs of each operand, or None if the node must be computed whole.

        This follows from `sharding`, except for the views that change the number of runs.
        """
        factor = self.factor_along(node, spec.axis)
        return factor.operand_specs(spec.runs) if factor else None

    def has_rule(self, rule: RuleName) -> bool:
        return getattr(type(self), rule) is not getattr(Op, rule)

    @property
    def is_composite(self) -> bool:
        return type(self).decompose is not Op.decompose

    @property
    def attributes(self) -> dict[str, Any]:
        return vars(self)

    @property
    def dimensions(self) -> set[str]:
        """The dynamic sizes that the attributes mention."""
        return names_within(tuple(self.attributes.values()))

    @property
    def defined_dims(self) -> tuple[str, ...]:
        """The dimensions that no input has, and that the shapes of this op's results decide in each run."""
        return ()

    def at(self, sizes: Mapping[str, int]) -> Self:
        """This op with the dimensions in its attributes replaced by their values in one run."""

        def resolve(attribute: Any) -> Any:
            if type(attribute) is tuple:
                return tuple(map(resolve, attribute))
            return evaluate(attribute, sizes) if isinstance(attribute, Dim) else attribute

        return type(self)(**{name: resolve(attribute) for name, attribute in self.attributes.items()})
