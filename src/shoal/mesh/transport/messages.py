"""The messages that ranks exchange, and their wire format.

A message is a safetensors buffer. Its metadata holds one of the dataclasses below as JSON, and its tensors
are the payload. Any change to a message's fields or meaning needs a new `PROTOCOL_VERSION`.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias, TypeVar, dataclass_transform

from shoal.errors import ShoalError
from shoal.formats import json_structs, safetensors
from shoal.formats.file_io import error_context
from shoal.ir import Array, DType
from shoal.plan.cost.hardware import Machine
from shoal.sampling.remote import Picked, PickOrders
from shoal.system.shared_memory import SharedMemory

PROTOCOL_VERSION = 5
MAX_NAME_LENGTH = 64
MAX_WORLD = 1024
"""The largest number of ranks in a ZeroMQ process group. MPI groups are not bound by this limit."""

MessageT = TypeVar("MessageT", bound="WireMessage")
TensorDict: TypeAlias = dict[str, Array]
Purpose: TypeAlias = Literal["stage", "training"]


class Channel(enum.IntEnum):
    """An independent message queue between ranks, like an MPI tag.

    Messages keep their order within a channel, and a receive on one channel never consumes another's.
    """

    POINT_TO_POINT = 0
    COLLECTIVE = 1
    REQUEST = 2
    REPLY = 3
    RESULT = 4
    LEAVE = 5
    ALL_REDUCE = 6
    """This channel carries the raw buffers of `MessageAllReduce`, since encoding them as messages would take
    longer than the sum itself."""
    RANK_LOST = 7
    RANK_JOINED = 8


@dataclass_transform()
class WireMessage:
    """The base class of all messages, which makes each subclass a dataclass.

    The protocol contains a subclass's `kind` and field names, but not its class name.
    """

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str) -> None:
        dataclass(cls).kind = kind


def is_valid_name(name: str) -> bool:
    return name.isprintable() and 0 < len(name) <= MAX_NAME_LENGTH


def check_name(name: str) -> None:
    if not is_valid_name(name):
        raise ShoalError(f"a node's name is 1 to {MAX_NAME_LENGTH} printable characters: change --name")


def pack(message: WireMessage, tensors: Mapping[str, Array] | None = None) -> bytes:
    return safetensors.as_bytes(tensors or {}, {"kind": message.kind, "fields": json_structs.dumps(message)})


def unpack(data: bytes | memoryview, *types: type[MessageT]) -> tuple[MessageT, TensorDict]:
    """Decode a message of one of these types. Return it with its tensors, as read-only views of `data`."""
    with error_context("a message is malformed"):
        if not safetensors.recognizes(view := memoryview(data)):
            raise ShoalError("it is not safetensors")
        tensors, metadata = safetensors.read(view)
        by_kind = {cls.kind: cls for cls in types}
        if (kind := metadata.get("kind", "")) not in by_kind:
            raise ShoalError(f"expected {' or '.join(by_kind)}, and found {kind[:40]!r}")
        return json_structs.loads(by_kind[kind], metadata.get("fields", "")), tensors


def unpack_hello(data: bytes | memoryview) -> Hello:
    hello, _ = unpack(data, Hello)
    check_name(hello.name)
    return hello


def payload_array(tensors: TensorDict) -> Array:
    """Return the one array that a `Payload` message carries."""
    if "x" not in tensors:
        raise ShoalError("a message is malformed: it holds no array")
    return tensors["x"]


class Hello(WireMessage, kind="Hello"):
    """A node's request to join a mesh.

    `rank` is the rank that the node requires, if any, and `address` is where it listens for other nodes.
    """

    name: str
    rank: int | None
    address: str | None


class Welcome(WireMessage, kind="Welcome"):
    """The coordinator's reply to `Hello` once the mesh has formed: the node's rank, and the member list."""

    rank: int
    session: int
    """A random id that every frame of this mesh carries, so that frames of another mesh are rejected."""
    names: tuple[str, ...]
    addresses: tuple[str | None, ...]
    """Each rank's listening address. The coordinator relays messages to a rank that has none."""
    lost: tuple[int, ...] = ()
    """The ranks that are vacant, if the node joins a mesh that is already running."""


class Payload(WireMessage, kind="Payload"):
    """A message with no fields that carries one array, for `send`, `broadcast` and the other collectives."""


class MemoryHandle(WireMessage, kind="MemoryHandle"):
    """Identifies a shared-memory segment, so that another process on the same host can map it.

    Sent as a request, the handle asks a worker to map the segment as its all-reduce staging buffer.
    """

    process: int
    descriptor: int
    secret: str

    def attach(self) -> SharedMemory:
        return SharedMemory.attach(self.process, self.descriptor, self.secret)


class OutboxOffer(WireMessage, kind="OutboxOffer"):
    """Offers ranks on the sender's host a shared-memory buffer from which to read its collective operands.

    `handle` is None if the sender could not create shared memory.
    """

    host: str
    handle: MemoryHandle | None


class OutboxReply(WireMessage, kind="OutboxReply"):
    """The reply to `OutboxOffer`, which says whether the sender has mapped the offered shared memory."""

    mapped: bool


class Leave(WireMessage, kind="Leave"):
    """Announces that the sender is closing its process group, and how many collectives it took part in."""

    collectives: int


class RankLost(WireMessage, kind="RankLost"):
    """The coordinator's notice that a rank has failed, and that the mesh continues without it."""

    rank: int
    reason: str


class RankJoined(WireMessage, kind="RankJoined"):
    """The coordinator's notice that a node has joined the running mesh, with a new rank or a vacant one."""

    rank: int
    name: str


class Ack(WireMessage, kind="Ack"):
    """A worker's reply to a request that succeeded and has no result."""


class ErrorReply(WireMessage, kind="ErrorReply"):
    """A worker's reply to a request that it rejected or that failed."""

    reason: str


class GetNodeInfo(WireMessage, kind="GetNodeInfo"):
    """Asks a worker for its `NodeInfo`."""

    calibrate: bool = False
    """Whether the worker first benchmarks its device, if it has no saved calibration."""


class ListDevices(WireMessage, kind="ListDevices"):
    """Asks a worker for a `DeviceList` of all its available devices."""


class DeviceList(WireMessage, kind="DeviceList"):
    """A worker's reply to `ListDevices`, with the names of its available devices."""

    names: tuple[str, ...]


class Ping(WireMessage, kind="Ping"):
    """A request that a worker only acknowledges, to time a link. Its tensor pads it to the size to time."""


class NodeInfo(WireMessage, kind="NodeInfo"):
    """A node's description of itself: its software, its hardware and its role in the mesh."""

    name: str
    version: str
    platform: str
    devices: tuple[str, ...]
    """The node's available devices. Until `ListDevices` is answered, only its default device is listed."""
    device: str
    """The node's default device, which runs every stage that does not name another."""
    threads: int
    memory: int
    role: Literal["coordinator", "worker", "fixed"]
    """A fixed node was started with `--stage FILE`, and serves only that pipeline stage."""
    stage: str | None
    """The fingerprint of the one pipeline stage that a node started with `--stage` serves."""
    figures: Machine
    """The node's hardware profile, which the planner's cost model uses."""
    affinity: tuple[int, ...] = ()
    """The cores that the node's process is pinned to. It is empty if a CPU quota allows fewer than those."""


@dataclass
class TensorDigest:
    """Identifies a tensor by the SHA-256 of its bytes, so that a node can look it up in its weight cache."""

    digest: str
    dtype: DType
    shape: tuple[int, ...]


class GraphOffer(WireMessage, kind="GraphOffer"):
    """Asks a worker whether it will accept a graph, before any of the graph or its weights is sent."""

    purpose: Purpose
    fingerprint: str
    device: str | None
    memory: int
    digests: dict[str, TensorDigest]
    weight_uris: dict[str, str]
    """The URI of each param that the worker loads by itself, instead of receiving it from the coordinator."""
    title: str = ""
    """What the node tells its owner that it holds, such as a model's name and a range of layers."""


class OfferAccepted(WireMessage, kind="OfferAccepted"):
    """The reply to a `GraphOffer`, with the digests of the tensors that the worker's weight cache lacks."""

    missing: tuple[str, ...]


class PushTensors(WireMessage, kind="PushTensors"):
    """Sends weights to a worker's cache. Each tensor is raw bytes, named by its SHA-256 digest."""


class CreateSharedMemory(WireMessage, kind="CreateSharedMemory"):
    """Asks the leader of a tensor-parallel group to allocate the shared memory for the group's all-reduce."""

    size: int


@dataclass
class TensorParallelGroup:
    """The ranks that run the shards of one pipeline stage. The first rank is the group's leader."""

    ranks: tuple[int, ...]
    shares_memory: bool
    oversubscribed: bool
    """Whether the group's ranks together have more threads than their host has cores."""


class LoadStage(WireMessage, kind="LoadStage"):
    """Asks a worker to compile the graph that it last accepted, and to serve it as a pipeline stage."""

    graph: str
    forward: tuple[str, ...]
    """The names of the tensors to send to the next stage: this stage's outputs, and inputs passed through."""
    next_rank: int
    pipeline_id: int = 0
    """Each pipeline has a new id. A worker may hold stages of several."""
    tp_group: TensorParallelGroup | None = None
    """The stage's tensor-parallel group, if `graph` is one shard of the stage."""


class UnloadStage(WireMessage, kind="UnloadStage"):
    """Tells a worker to free its stage of a pipeline, if it has one. It has no reply."""

    pipeline_id: int


class Activations(WireMessage, kind="Activations"):
    """Carries one run's tensors to the next pipeline stage, or from the last stage to the coordinator."""

    run_id: int
    error: str | None = None
    """If a stage fails, its error message is forwarded to the coordinator in place of the tensors."""
    pipeline_id: int = 0
    seconds: float = 0.0
    """The time that the stages so far have spent computing the run."""
    orders: PickOrders | None = None
    """For a language model's step, asks the last stage to sample tokens from the logits."""
    picked: list[Picked] | None = None
    """What the last stage sampled, for each order."""


class RunRequest(WireMessage, kind="RunRequest"):
    """A tensor-parallel leader's request that the other ranks run their shards on the attached inputs.

    The run's all-reduces are numbered onward from `sequence`.
    """

    pipeline_id: int
    sequence: int


class TimeAllReduce(WireMessage, kind="TimeAllReduce"):
    """Asks a worker to take part in the all-reduce benchmark. The tensor `rows` holds its operands."""

    tp_group: TensorParallelGroup
    pipeline_id: int
    repetitions: int


class AllReduceTiming(WireMessage, kind="AllReduceTiming"):
    """One rank's benchmark result: its mean time per all-reduce, and the SHA-256 of the sums that it got."""

    seconds: float
    digest: str


class LoadJob(WireMessage, kind="LoadJob"):
    """Asks a worker to prepare a data-parallel training job from a gradient graph and an update graph.

    The attached tensors are the model, the update graph's constants, the optimizer's schedule, and the rank's
    shards of the optimizer state and of the dataset.
    """

    gradient_graph: str
    update_graph: str
    trainable: tuple[str, ...]
    states: tuple[str, ...]
    scalars: tuple[str, ...]
    """The names of the optimizer's per-step scalars, such as the learning rate, in the schedule's order."""
    data_uris: dict[str, str]
    """The URIs of the dataset columns that the worker loads by itself, instead of receiving them."""
    num_rows: int
    row_range: tuple[int, int]
    batch_size: int
    seed: int
    steps: tuple[int, int]
    """The half-open range of training steps to run."""
    clip_norm: float | None
    checkpoint_every: int | None


class StartTraining(WireMessage, kind="StartTraining"):
    """Asks a worker to run the training job that it has loaded, and to reply with a `RankReport`."""


class RankReport(WireMessage, kind="RankReport"):
    """One rank's summary of a training job.

    The losses are over the rank's own rows of a batch, and are None if the rank never had any rows.
    """

    name: str
    device: str
    samples: int
    first_loss: float | None
    last_loss: float | None
    compute_seconds: float
    communication_seconds: float
    """The time spent in collectives, which includes waiting for slower ranks."""
    digest: str
    """The SHA-256 of the rank's copy of the model after the last step."""
