"""Serializing a graph for a worker, with each weight identified by its content hash or by a URI."""

from __future__ import annotations

import copy
import hashlib
import json
import weakref
from collections.abc import Collection, Iterator, Mapping

from shoal.errors import ShoalError
from shoal.formats import shoal_file
from shoal.ir import Array, Graph
from shoal.ir.dtypes import as_dtype
from shoal.ir.rewrite import use_counts
from shoal.ir.sizes import evaluate
from shoal.mesh.control.weight_cache import bytes_of, sha256_of
from shoal.mesh.transport.messages import GraphOffer, Purpose, TensorDict, TensorDigest
from shoal.runtime.inputs import unknown_name
from shoal.system import release_pages

_BATCH_BYTES = 16 << 20
_digests: dict[int, str] = {}


class GraphBundle:
    """A graph in serialized form, with the SHA-256 of each tensor, so a worker fetches only what it lacks.

    The params in `weight_uris` are left out, because the worker loads those by itself.
    """

    def __init__(self, graph: Graph, weight_uris: Mapping[str, str] | None = None) -> None:
        self._uris = dict(weight_uris or {})
        require_weights(graph, self._uris)
        stripped = copy.copy(graph)
        stripped.arrays = {name: array for name, array in graph.arrays.items() if name not in self._uris}
        self.text, self._tensors = shoal_file.serialize(stripped)
        self._digests = {
            name: TensorDigest(_digest(x), as_dtype(x.dtype), x.shape) for name, x in self._tensors.items()
        }
        self.memory = sum(evaluate(x.type.nbytes, {}) for x in (graph.params | graph.states).values())
        identity = json.dumps([self.text, [x.digest for x in self._digests.values()], self._uris])
        self.fingerprint = hashlib.sha256(identity.encode()).hexdigest()

    def offer(
        self, purpose: Purpose, device: str | None = None, extra_bytes: int = 0, title: str = ""
    ) -> GraphOffer:
        """Build the offer of this graph. `extra_bytes` is memory needed besides the params and states."""
        memory = self.memory + extra_bytes
        return GraphOffer(purpose, self.fingerprint, device, memory, self._digests, self._uris, title)

    def select(self, digests: Collection[str]) -> TensorDict:
        """Return the graph's tensors that have these digests, keyed by digest."""
        wanted = set(digests)
        return {x.digest: self._tensors[name] for name, x in self._digests.items() if x.digest in wanted}


def _digest(array: Array) -> str:
    """A read-only array is hashed once, however often its model is placed again."""
    if array.flags.writeable:
        return sha256_of(array)
    if (key := id(array)) not in _digests:
        _digests[key] = sha256_of(array)
        weakref.finalize(array, _digests.pop, key, None).atexit = False
    return _digests[key]


def push_batches(tensors: TensorDict) -> Iterator[TensorDict]:
    """Yield the tensors' bytes in batches of about 16 MiB.

    Small batches keep both the sender and the receiver from holding a second copy of the model.
    """
    batch: TensorDict = {}
    for count, (digest, array) in enumerate(tensors.items(), 1):
        batch[digest] = bytes_of(array)
        if count == len(tensors) or total_bytes(batch) >= _BATCH_BYTES:
            yield batch
            release_pages(array)
            batch = {}


def total_bytes(tensors: TensorDict) -> int:
    return sum(array.nbytes for array in tensors.values())


def require_weights(graph: Graph, uris: Mapping[str, str]) -> None:
    """Check that every param that the graph uses has a value or a URI, and that every URI names a param."""
    if unknown := uris.keys() - graph.params.keys():
        raise unknown_name("param", min(unknown), graph.params)
    used = use_counts(graph)
    for name, value in graph.params.items():
        if value in used and name not in graph.arrays and name not in uris:
            raise ShoalError(f"param {name!r} has no value: declare it with value=, or give its weight URI")


def with_weights(graph: Graph, arrays: TensorDict) -> Graph:
    """Return a shallow copy of `graph` whose params have these values."""
    bound = copy.copy(graph)
    bound.arrays = graph.arrays | arrays
    return bound
