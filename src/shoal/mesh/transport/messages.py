"""What ranks say to each other. A message is safetensors, with one of these records in its metadata.

Any change to a record, or to what it means, needs a new `PROTOCOL`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar, dataclass_transform

from shoal.errors import ShoalError
from shoal.formats import records, safetensors
from shoal.formats.files import error_context
from shoal.ir import Array, DType
from shoal.plan.cost.hardware import Machine

PROTOCOL = 3
LONGEST_NAME = 64
MAX_WORLD = 1024
"""On ZeroMQ."""

Record = TypeVar("Record")
Tensors: TypeAlias = dict[str, Array]

_KIND, _FIELDS = "kind", "fields"
_WIRE_NAMES: dict[type, str] = {}


class Channel(enum.IntEnum):
    """Messages keep their order within a channel, and waiting on one never takes those of another."""

    DIRECT = 0
    COLLECTIVE = 1
    REQUEST = 2
    REPLY = 3
    RESULT = 4
    LEAVE = 5
    JOIN = 6
    """Its messages are the bare rows of `joins.GroupJoin`, since a record would take longer than the sum."""
    LOSS = 7


def is_name(text: str) -> bool:
    return text.isprintable() and 0 < len(text) <= LONGEST_NAME


def require_name(text: str) -> None:
    if not is_name(text):
        raise ShoalError(f"a node's name is 1 to {LONGEST_NAME} printable characters: change --name")


def pack(record: object, tensors: Mapping[str, Array] | None = None) -> bytes:
    metadata = {_KIND: _WIRE_NAMES[type(record)], _FIELDS: records.dumps(record)}
    return safetensors.as_bytes(tensors or {}, metadata)


def unpack(data: bytes | memoryview, *kinds: type[Record]) -> tuple[Record, Tensors]:
    """The record, which must be of one of these kinds, and the tensors as read-only views of `data`."""
    with error_context("a message is malformed"):
        if not safetensors.recognizes(view := memoryview(data)):
            raise ShoalError("it is not safetensors")
        tensors, metadata = safetensors.read(view)
        named = {_WIRE_NAMES[kind]: kind for kind in kinds}
        if (name := metadata.get(_KIND, "")) not in named:
            raise ShoalError(f"expected {' or '.join(named)}, and found {name[:40]!r}")
        return records.loads(named[name], metadata.get(_FIELDS, "")), tensors


def only_array(tensors: Tensors) -> Array:
    """That of a `Payload`."""
    if "x" not in tensors:
        raise ShoalError("a message is malformed: it holds no array")
    return tensors["x"]


@dataclass_transform()
def _message(wire_name: str) -> Callable[[type[Record]], type[Record]]:
    """Make a dataclass that is sent under this name. The protocol has that and the fields' names."""

    def register(kind: type[Record]) -> type[Record]:
        _WIRE_NAMES[kind] = wire_name
        return dataclass(kind)

    return register


@_message("Hello")
class Hello:
    """A node asks to join. `rank` is the one that it must have, if any, and `address` where it listens."""

    name: str
    rank: int | None
    address: str | None


@_message("Welcome")
class Welcome:
    rank: int
    session: int
    names: tuple[str, ...]
    addresses: tuple[str | None, ...]
    """Where to dial each rank. One that has no address is reached through the coordinator."""


@_message("Payload")
class Payload:
    """The message is its tensors."""


@_message("Handle")
class Handle:
    """Where some shared memory is. As a request, it asks a rank to map it as the staging of a join."""

    process: int
    descriptor: int
    secret: str


@_message("Sharing")
class Sharing:
    """The outbox in which the sender would leave arrays for the ranks of its host, if it has any."""

    host: str
    handle: Handle | None


@_message("Reading")
class Reading:
    mapped: bool
    """Whether the sender can read the receiver's outbox."""


@_message("Leave")
class Leave:
    collectives: int
    """How many the rank took part in."""


@_message("Loss")
class Loss:
    """The coordinator's word that it goes on without a rank."""

    rank: int
    reason: str


@_message("Done")
class Done:
    pass


@_message("Refusal")
class Refusal:
    reason: str


@_message("Describe")
class Describe:
    measure: bool = False
    """Whether a device that has no saved figures is to be calibrated first."""


@_message("ListDevices")
class ListDevices:
    pass


@_message("Devices")
class Devices:
    names: tuple[str, ...]


@_message("Echo")
class Echo:
    """Times a link. Its tensor is ballast."""


@_message("Capabilities")
class Capabilities:
    name: str
    version: str
    platform: str
    devices: tuple[str, ...]
    """Only the one that it uses, until it has been asked for the list."""
    device: str
    """The one that it uses, unless a stage names another."""
    threads: int
    memory: int
    role: Literal["coordinator", "worker", "fixed"]
    stage: str | None
    """The fingerprint of the one stage that a fixed node serves."""
    figures: Machine
    """What the planner needs to know of it."""
    affinity: tuple[int, ...] = ()
    """The cores that it is bound to, unless a quota gives it fewer."""


@dataclass
class Content:
    digest: str
    dtype: DType
    shape: tuple[int, ...]


@_message("Offer")
class Offer:
    """Asks whether a node will take a graph, before any of the graph is sent."""

    purpose: Literal["stage", "training"]
    fingerprint: str
    device: str | None
    memory: int
    contents: dict[str, Content]
    weights: dict[str, str]
    """The URI of each param that the node is to find for itself."""


@_message("Acceptance")
class Acceptance:
    missing: tuple[str, ...]
    """The digests of the offered tensors that the node does not have."""


@_message("Push")
class Push:
    """Its tensors are bytes, named by their digests."""


@_message("ShareMemory")
class ShareMemory:
    """Asks the first rank of a team to make the staging of a join."""

    size: int


@dataclass
class Team:
    ranks: tuple[int, ...]
    shares_memory: bool
    crowded: bool
    """Whether the ranks have more threads than their host has cores."""


@_message("LoadStage")
class LoadStage:
    graph: str
    forward: tuple[str, ...]
    """The tensors that go on round the ring: the stage's outputs, and those that only pass through."""
    successor: int
    ring: int = 0
    """Counts the coordinator's pipelines, so that what is still under way in an earlier one is dropped."""
    team: Team | None = None
    """The ranks that hold the stage's shards, if the graph is one of them."""


@_message("Activations")
class Activations:
    ticket: int
    failure: str | None = None
    """A stage's error goes on round the ring in place of the tensors."""
    ring: int = 0


@_message("Cue")
class Cue:
    """From a team's first rank to the others: run your shard on these tensors, counting joins from `turn`.

    A rank whose stage is of an earlier `ring` drops that stage.
    """

    ring: int
    turn: int


@_message("TimeJoin")
class TimeJoin:
    """Take part in `shoal mesh bench`. The tensors are this rank's rows."""

    team: Team
    ring: int
    repetitions: int


@_message("JoinTime")
class JoinTime:
    seconds: float
    digest: str
    """Of the sums."""


@_message("LoadJob")
class LoadJob:
    """Its tensors are the model, the rank's share of the optimizer's slots and of the data, and constants."""

    gradient: str
    update: str
    trained: tuple[str, ...]
    states: tuple[str, ...]
    scalars: tuple[str, ...]
    """The columns of the table that has the learning rate, and all else that changes, for each step."""
    data: dict[str, str]
    """The URIs of the columns that are not among the tensors."""
    rows: int
    share: tuple[int, int]
    batch_size: int
    seed: int
    steps: tuple[int, int]
    """The first, and the one after the last."""
    clip_norm: float | None
    checkpoint_every: int | None


@_message("Train")
class Train:
    pass


@_message("RankReport")
class RankReport:
    """The losses are those of the rank's own rows, and None if it had none."""

    name: str
    device: str
    samples: int
    first_loss: float | None
    last_loss: float | None
    compute_seconds: float
    communication_seconds: float
    """This includes waiting for slower ranks."""
    digest: str
    """Of the rank's copy of the model at the end."""
