"""Reading a Hugging Face checkpoint: the folder that transformers saves, either local or on the hub."""

from __future__ import annotations

import codecs
import json
import os
import warnings
from pathlib import Path
from typing import Any

from shoal.errors import ShoalError
from shoal.formats import hub, safetensors
from shoal.formats.file_io import error_context, map_file
from shoal.formats.weight_conversion import Weight

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


class HfCheckpoint:
    """The files in the same folder as `anchor`, which is one file's path or hub URI.

    On the hub, files are downloaded on demand, all from the commit that the anchor came from.
    """

    def __init__(self, anchor: str) -> None:
        anchor = hub.canonical(anchor)
        self._anchor = anchor if anchor.startswith(hub.SCHEME) else os.path.abspath(anchor)
        self._folder = hub.resolve(self._anchor).parent

    def has_local(self, name: str) -> bool:
        """Return whether a file is already on this machine, without using the network."""
        return os.path.lexists(self._folder / name)

    def fetch_if_exists(self, name: str) -> bool:
        """Return whether an optional file exists, downloading it if it is on the hub.

        A failed request is an error, with one exception: if the hub is unreachable and the weights are
        cached, the file is taken to be absent, with a warning.
        """
        try:
            return self.has_local(name) or hub.fetch_optional(self._anchor, name)
        except hub.Unreachable:
            if not self.has_local(WEIGHTS) and not self.has_local(INDEX):
                raise
        warnings.warn(
            f"{name} is not cached beside {self._anchor}, and the hub cannot be reached to ask whether "
            "there is one: the model is loaded without it",
            stacklevel=1,
        )
        return False

    def text(self, name: str) -> str:
        """Read a UTF-8 or UTF-16 text file, with its line endings normalised."""
        path = self._path(name)
        with error_context(name):
            data = map_file(path)
            is_utf16 = bytes(data[:2]) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            try:
                return str(data, "utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")
            except UnicodeDecodeError:
                raise ShoalError("it is not UTF-8 text") from None

    def json(self, name: str) -> dict[str, Any]:
        try:
            document = json.loads(self.text(name))
        except (ValueError, RecursionError) as error:
            raise ShoalError(f"{name}: it is not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise ShoalError(f"{name}: it is not a JSON object")
        return document

    def weights(self) -> dict[str, Weight]:
        """Memory-map every tensor. If there is a safetensors index, only what it lists is loaded."""
        if self.has_local(INDEX) or (not self.has_local(WEIGHTS) and self.fetch_if_exists(INDEX)):
            return self._sharded_weights()
        if not self.has_local(WEIGHTS) and not self._anchor.startswith(hub.SCHEME):
            raise ShoalError(
                f"it has neither {WEIGHTS} nor {INDEX}. Pickled weights are never loaded: "
                "save them again with transformers' `save_pretrained`"
            )
        tensors = self._open(WEIGHTS)
        with error_context(WEIGHTS):
            return {name: Weight(array) for name, array in tensors.items()}

    def shards(self, index: str = INDEX) -> dict[str, str]:
        """Read the index's `weight_map`, which gives the name of each tensor's shard file."""
        shards = self.json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise ShoalError(f"{index}: it has no weight_map")
        for shard in shards.values():
            if not isinstance(shard, str) or shard != os.path.basename(shard) or not shard.isprintable():
                raise ShoalError(f"{index}: the shard {shard!r} is not the name of a file beside it")
        return shards

    def shard(self, name: str) -> safetensors.SafetensorsFile:
        """Open a shard file that the index lists."""
        if not os.path.exists(self._path(name)):
            raise ShoalError(f"the shard {name}, which the index lists, is missing: fetch it again")
        return self._open(name)

    def _sharded_weights(self) -> dict[str, Weight]:
        shards = self.shards()
        files = {shard: self.shard(shard) for shard in dict.fromkeys(shards.values())}
        for name, shard in shards.items():
            if name not in files[shard]:
                raise ShoalError(f"the shard {shard} lacks {name!r}, which the index puts there")
        return {name: Weight(files[shard][name]) for name, shard in shards.items()}

    def _open(self, name: str) -> safetensors.SafetensorsFile:
        path = self._path(name)
        with error_context(name):
            return safetensors.SafetensorsFile(map_file(path, watch=True))

    def _path(self, name: str) -> Path:
        return hub.resolve_beside(self._anchor, name)
