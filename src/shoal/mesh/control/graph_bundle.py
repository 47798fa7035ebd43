"""A graph made ready to send: its text, and its tensors by content hash or by URI."""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

from shoal.errors import ShoalError
from shoal.formats import shoal_file
from shoal.ir import Graph
from shoal.ir.dtypes import as_dtype
from shoal.ir.rewrite import use_counts
from shoal.ir.sizes import evaluate
from shoal.mesh.control.weight_cache import bytes_of, digest_of
from shoal.mesh.transport.messages import Content, Offer, Tensors
from shoal.runtime.inputs import unknown_name
from shoal.system import release_pages

_BYTES_PER_PUSH = 16 << 20


class GraphBundle:
    def __init__(self, graph: Graph, weights: Mapping[str, str] | None = None) -> None:
        self._weights = dict(weights or {})
        require_weights(graph, self._weights)
        bare = copy.copy(graph)
        bare.arrays = {name: array for name, array in graph.arrays.items() if name not in self._weights}
        self.text, self._tensors = shoal_file.serialize(bare)
        self._contents = {
            name: Content(digest_of(x), as_dtype(x.dtype), x.shape) for name, x in self._tensors.items()
        }
        self.memory = sum(evaluate(x.type.nbytes, {}) for x in (graph.params | graph.states).values())
        digests = [content.digest for content in self._contents.values()]
        self.fingerprint = hashlib.sha256(
            json.dumps([self.text, digests, self._weights]).encode()
        ).hexdigest()

    def offer(
        self, purpose: Literal["stage", "training"], device: str | None = None, extra: int = 0
    ) -> Offer:
        """`extra` is the memory that the node needs besides that of the graph's own tensors."""
        return Offer(purpose, self.fingerprint, device, self.memory + extra, self._contents, self._weights)

    def size_of(self, digests: Collection[str]) -> int:
        return sum(array.nbytes for array in self._chosen(digests).values())

    def pushes(self, digests: Collection[str]) -> Iterator[Tensors]:
        """These tensors, in lots small enough that neither end holds a second copy of the model."""
        lot: Tensors = {}
        chosen = self._chosen(digests)
        for count, (digest, array) in enumerate(chosen.items(), 1):
            lot[digest] = bytes_of(array)
            if count == len(chosen) or sum(x.nbytes for x in lot.values()) >= _BYTES_PER_PUSH:
                yield lot
                release_pages(array)
                lot = {}

    def _chosen(self, digests: Collection[str]) -> Tensors:
        wanted = set(digests)
        return {x.digest: self._tensors[name] for name, x in self._contents.items() if x.digest in wanted}


def require_weights(graph: Graph, uris: Mapping[str, str]) -> None:
    """Each param that the graph uses needs a value or a URI."""
    if strays := uris.keys() - graph.params.keys():
        raise unknown_name("param", min(strays), graph.params)
    used = use_counts(graph)
    for name, value in graph.params.items():
        if value in used and name not in graph.arrays and name not in uris:
            raise ShoalError(f"param {name!r} has no value: declare it with value=, or give its weight URI")


def with_weights(graph: Graph, arrays: Tensors) -> Graph:
    bound = copy.copy(graph)
    bound.arrays = graph.arrays | arrays
    return bound
