"""Turning functions into addresses in this process, through a cache in memory and the one on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.machinery
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

import shoal.kernels
from shoal.backends.cpu.target_machine import TargetMachine, host_machine, initialise
from shoal.backends.kernel_cache import DiskCache
from shoal.errors import ShoalError
from shoal.system import usable_cores
from shoal.system.memory import can_map

_MOST_COMPILING_THREADS = 8
"""Python writes the sources one at a time, and could not keep more busy."""
_SPARE_MAPPINGS, _SPARE_MAPPING_BYTES = 32, 1 << 20
_LOADS_BETWEEN_PROBES = 8
"""A function takes two or three mappings."""


class Code:
    """A function in this process. It is unmapped when the last reference to this object goes."""

    def __init__(self, name: str, object_code: bytes) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        if (number := next(_loads)) % _LOADS_BETWEEN_PROBES == 0:
            _require_spare_mappings()
        try:
            library = builder.export_symbol(name).link(_jit(), f"{name}_{number}")
        except RuntimeError:
            _require_spare_mappings()
            raise
        self.address: int = library[name]
        # Other threads may still be running this code while the interpreter exits.
        weakref.finalize(self, _discard, library).atexit = False


class Linked(NamedTuple):
    code: Code
    compiled: bool
    """False if a cache had it."""


def symbol_name(prefix: str, identity: str, machine: TargetMachine) -> str:
    """A name that stands for everything that shapes the code. It holds nothing of a user's text."""
    digest = hashlib.blake2b(f"{_toolchain()}{machine}{identity}".encode(), digest_size=16)
    return f"{prefix}_{digest.hexdigest()}"


def link(name: str, source: Callable[[], str]) -> int:
    """The address of the function that the module `source()` exports as `name`. It stays loaded for good."""
    if name not in _permanent:
        _permanent.setdefault(name, link_all({name: source}, lambda count: None)[name].code)
    return _permanent[name].address


def link_all(sources: Mapping[str, Callable[[], str]], advance: Callable[[int], None]) -> dict[str, Linked]:
    """Load many functions, counting them as they are done. Those that no cache has share the cores."""
    with _lock:
        cache, linked = DiskCache(), {}
        for name in sources:
            if (code := _loaded.get(name)) is None and (cached := cache.read(name)) is not None:
                code = _loaded[name] = Code(name, cached)
            if code is not None:
                linked[name] = Linked(code, compiled=False)
                advance(1)
        if missing := {name: source for name, source in sources.items() if name not in linked}:
            _require_spare_mappings()
        with contextlib.closing(_object_codes(list(missing.values()))) as object_codes:
            for name, object_code in zip(missing, object_codes):
                cache.write(name, object_code)
                code = _loaded[name] = Code(name, object_code)
                linked[name] = Linked(code, compiled=True)
                advance(1)
    _discard()
    return linked


def _object_codes(sources: Sequence[Callable[[], str]]) -> Generator[bytes, None, None]:
    machine = host_machine()
    codes: Iterable[bytes] = (machine.object_code(source()) for source in sources)
    with contextlib.ExitStack() as stack:
        # Python refuses a pool once its main thread has ended, and the system may refuse a thread.
        with contextlib.suppress(RuntimeError):
            if len(sources) > 1:
                from concurrent.futures import ThreadPoolExecutor  # a warm start does without it

                initialise()
                threads = ThreadPoolExecutor(min(usable_cores(), _MOST_COMPILING_THREADS))
                stack.callback(threads.shutdown, cancel_futures=True)
                codes = threads.map(machine.object_code, (source() for source in sources))
        yield from codes


def _discard(*libraries: Any) -> None:
    """Unmap libraries. A finalizer must not wait, so a thread that is linking does it for us afterwards."""
    _discarded.extend(libraries)
    if _discarded and _lock.acquire(blocking=False):
        try:
            while _discarded:
                _discarded.pop().close()
        finally:
            _lock.release()


def _require_spare_mappings() -> None:
    """LLVM aborts the process if the system refuses it memory, so ask for more than it needs first."""
    if not can_map(_SPARE_MAPPINGS, _SPARE_MAPPING_BYTES):
        raise ShoalError(
            "the system refused memory for compiled code: the process has reached its limit on memory "
            "(ulimit -v) or on mappings (vm.max_map_count). Drop some Programs, or raise the limit"
        )


@functools.cache
def _jit() -> Any:
    initialise()
    jit = llvm.create_lljit_compiler(use_jit_link=True)
    jit._owned = True  # llvmlite's mark for an object that it must never free
    return jit


@functools.cache
def _toolchain() -> str:
    """A digest of the code generator itself, so that no upgrade or edit can meet stale code.

    It includes Python's ABI tag, since the entry point reads objects, whose layout differs between builds.
    """
    abi = importlib.machinery.EXTENSION_SUFFIXES[0], object.__basicsize__
    digest = hashlib.blake2b(f"{llvmlite.__version__}{abi}".encode())
    here = Path(__file__).parent
    for folder in (Path(shoal.kernels.__file__).parent, here, here.with_name("wasm")):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_loaded: weakref.WeakValueDictionary[str, Code] = weakref.WeakValueDictionary()
_permanent: dict[str, Code] = {}
_discarded: list[Any] = []
_loads = itertools.count()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
