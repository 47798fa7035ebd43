"""The `Op` base class. One subclass holds all the rules of an operation: types, NumPy reference,
decomposition, derivatives, batching, sharding and test samples."""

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
    """A test case for an op. The tests call `build` with one Value per shape, filled with random numbers
    between `low` and `high`, in each of the dtypes."""

    build: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    dtypes: tuple[DType, ...] = FLOATS
    low: float = -3.0
    high: float = 3.0


class RuleContext(NamedTuple):
    """What a derivative or batching rule is told about the node that it is transforming."""

    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    varying: tuple[bool, ...]
    """For each operand, whether it needs a gradient (vjp), has a tangent (jvp) or has a batch axis (vmap). At
    least one does."""
    transform: Callable[..., Graph]
    """Applies the current transform to a subgraph, such as a loop's body, given which of its inputs vary. In
    reverse mode it also takes which of the subgraph's outputs have a cotangent."""

    @property
    def result(self) -> Value:
        return self.results[0]


class ShardSpec(NamedTuple):
    """How a tensor is sharded: `axis` is viewed as `runs` equal segments, and a shard holds the same range of
    every segment.

    For example, a fused QKV weight has three segments, so that each shard gets its heads of Q, K and V.
    """

    axis: int
    runs: Size = 1


OperandSpecs: TypeAlias = list[ShardSpec | None]
"""How each operand of an op is sharded. None means that the operand is replicated."""


class Factor(NamedTuple):
    """A sharding factor: the axes of an op's operands and result that must be split together, like the axes
    that share a letter in an einsum."""

    result: int | None
    """The result's axis, or None if the factor is contracted, so that the shards' results must be summed."""
    operands: Sequence[int | None]
    """The axis along which each operand is sharded, or None for an operand that is replicated."""
    size: Size | None = None
    """If the axes can only be split between blocks, such as quantisation blocks, the number of blocks."""
    name: Literal["rows", "columns", "k", "batch", "channels"] | None = None
    """If set, the per-op shard chooser may split the op along this factor, and reports the split by this
    name."""
    other_results: Sequence[int] = ()
    """For an op with several results, the axis in each result after the first. Such ops have no contracted
    factor."""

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
    """Whether the op only rearranges elements, so that its NumPy reference need not compute in float64."""
    flat: ClassVar[bool] = False
    """Whether the op is piecewise constant, like `floor`, so that its derivative is zero and needs no rule.
    """
    missing_rules: ClassVar[Mapping[RuleName, str]] = {}
    """For each transform rule that the op lacks, the reason, which appears in the user's error message."""

    def __init_subclass__(cls, stored_as: str | None = None) -> None:
        cls.name = stored_as or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        if stored_as:
            REGISTRY[stored_as] = cls

    def infer(self, check: Checks, *operands: Any, **_: Any) -> TensorType | tuple[TensorType, ...]:
        """Infers the result types from the operand types. It must reject anything that a kernel cannot
        run."""
        raise NotImplementedError

    def reference(self, *operands: Any, **_: Any) -> Any:
        """Computes the op in NumPy. Float operands arrive as float64, and the caller rounds the results."""
        raise NotImplementedError

    def decompose(self, *operands: Any, **_: Any) -> Any:
        """Builds the op's results from simpler ops. Only composite ops define this."""
        raise NotImplementedError

    def vjp(self, at: RuleContext, *cotangents: Any, **_: Any) -> Sequence[Value | None]:
        """The reverse-mode rule: returns each operand's gradient from the results' cotangents. None means
        zeros. The caller sums or broadcasts a gradient to its operand's shape."""
        raise NotImplementedError

    def jvp(self, at: RuleContext, *tangents: Any, **_: Any) -> Value | Sequence[Value | None]:
        """The forward-mode rule: returns each result's tangent from the operands' tangents. None means zeros.
        The caller broadcasts a tangent to its result's shape."""
        raise NotImplementedError

    def batch(self, at: RuleContext, *operands: Any, **_: Any) -> Value | Sequence[Value]:
        """The vmap rule: the varying operands have a leading batch axis, and so must the results. `at`
        describes the unbatched node."""
        raise NotImplementedError

    def sharding(self, node: Node) -> Sequence[Factor]:
        """The sharding rule: the factors along which a node can be split. Other axes are never split."""
        return ()

    def for_shard(self, node: Node, axis: int, size: Size) -> Op:
        """The op that one shard runs when it holds `size` elements of the result's `axis`. Only ops with
        sizes in their attributes, such as reshape, override this."""
        return self

    def factor_along(self, node: Node, axis: int | None) -> Factor | None:
        """The sharding factor of one axis of the first result, or the contracted factor if `axis` is None."""
        return next((factor for factor in self.sharding(node) if factor.result == axis), None)

    def operand_specs(self, node: Node, spec: ShardSpec) -> OperandSpecs | None:
        """How the operands must be sharded to give a result sharded as `spec`, or None if that is impossible.

        The answer follows from `sharding`, except for reshape and slice, which override this method.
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
        """The names of the dynamic dimensions that appear in the op's attributes."""
        return names_within(tuple(self.attributes.values()))

    @property
    def defined_dims(self) -> tuple[str, ...]:
        """The names of the data-dependent dimensions that this op introduces, such as the count of
        `nonzero`."""
        return ()

    def at(self, sizes: Mapping[str, int]) -> Self:
        """This op with the dimensions in its attributes replaced by their values in one run."""

        def resolve(attribute: Any) -> Any:
            if type(attribute) is tuple:
                return tuple(map(resolve, attribute))
            return evaluate(attribute, sizes) if isinstance(attribute, Dim) else attribute

        return type(self)(**{name: resolve(attribute) for name, attribute in self.attributes.items()})
