"""Checkpoints: safetensors files, with the rest of a run's state as versioned JSON in their metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shoal.errors import ShoalError
from shoal.formats import safetensors
from shoal.formats.files import PathLike, as_text, error_context, map_file
from shoal.ir import Array, TensorType

VERSION = 1
_KEY = "shoal.checkpoint"
_HISTORY = "history/"
_RECORD = {"optimizer": str, "steps": int, "batches": int, "seed": int, "data_order": dict}
_MOST_FAULTS_SHOWN = 5


class Checkpoint(NamedTuple):
    tensors: dict[str, Array]
    """Params and the model's states under their own names, and the optimizer's slots."""
    history: dict[str, list[float]]
    optimizer: str
    steps: int
    batches: int
    """With `seed`, this decides the next random key. With `data_order`, it decides the next rows."""
    seed: int
    data_order: dict[str, int]


def write_checkpoint(path: PathLike, checkpoint: Checkpoint) -> None:
    """Replace the file at `path` in one move, so that a crash leaves the old one or the new one."""
    record = {"version": VERSION} | {field: getattr(checkpoint, field) for field in _RECORD}
    history = {_HISTORY + name: np.array(values, np.float64) for name, values in checkpoint.history.items()}
    safetensors.write(path, checkpoint.tensors | history, {_KEY: json.dumps(record)})


def read_checkpoint(path: PathLike, optimizer: str, expected: Mapping[str, TensorType]) -> Checkpoint:
    """The checkpoint at `path`, which must be of this optimizer and hold just these tensors."""
    from safetensors import SafetensorError, safe_open

    with error_context(f"cannot resume from {as_text(path)}"):
        map_file(path)
        try:
            with safe_open(as_text(path), "numpy") as file:
                record = _record((file.metadata() or {}).get(_KEY))
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        except (SafetensorError, TypeError) as error:
            raise ShoalError(f"it is cut short, or is not a safetensors file ({error})") from None
        if record["optimizer"] != optimizer:
            raise ShoalError(f"it was written with {record['optimizer']}, and this run uses {optimizer}")
        logged = [name for name in tensors if name.startswith(_HISTORY) and name not in expected]
        history = {name.removeprefix(_HISTORY): tensors.pop(name).ravel().tolist() for name in logged}
        _require_match(tensors, expected)
    return Checkpoint(tensors, history, **{field: record[field] for field in _RECORD})


def _record(text: str | None) -> dict[str, Any]:
    if text is None:
        raise ShoalError("it is a safetensors file, but not a training checkpoint")
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ShoalError("its record of the run is damaged")
    if record.get("version") != VERSION:
        raise ShoalError(f"it has version {record.get('version')!r}, and this Shoal reads version {VERSION}")
    for field, kind in _RECORD.items():
        if type(record.get(field)) is not kind or (kind is int and record[field] < 0):
            raise ShoalError(f"its record of the run has no valid {field!r}")
    return record


def _require_match(tensors: Mapping[str, Array], expected: Mapping[str, TensorType]) -> None:
    faults = [f"the model has no {name!r}" for name in tensors if name not in expected]
    for name, tensor in expected.items():
        if name not in tensors:
            faults.append(f"{name!r} is missing")
        elif (tensors[name].dtype.name, tensors[name].shape) != tensor:
            faults.append(
                f"{name!r} is {tensors[name].dtype}{list(tensors[name].shape)} and must be {tensor}"
            )
    if len(faults) > _MOST_FAULTS_SHOWN:
        faults[_MOST_FAULTS_SHOWN:] = [f"and {len(faults) - _MOST_FAULTS_SHOWN} more"]
    if faults:
        raise ShoalError(f"it does not fit the model: {'; '.join(faults)}")
