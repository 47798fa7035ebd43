"""The `cuda` and `rocm` devices with no card: see stand_in/cupy."""

import contextlib
import inspect
import os
import runpy
import sys
from pathlib import Path

import pytest
from support import require_program

FOLDER = str(Path(__file__).with_name("stand_in"))
_PACKAGES = ("cupy.", "shoal.backends.cuda.", "shoal.mesh.collectives.nccl.", "benchmarks.gpu.")
_imported = {}


def environment():
    """That of a child process which is to see the stand-in's cards."""
    require_program("g++")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [FOLDER, os.environ.get("PYTHONPATH")]))}


@contextlib.contextmanager
def stand_in(wave=None):
    """Within this, `cupy` is the stand-in, even where the real one is installed. With a wave it is AMD's."""
    require_program("g++")
    outer = _swap(_imported)
    try:
        with pytest.MonkeyPatch.context() as patch:  # a path that a test saved and put back would leak it
            patch.setattr(sys, "path", [FOLDER, *sys.path])
            import cupy

        from shoal.backends.cuda import arrays_on

        if (cupy.cuda.runtime.is_hip, cupy.cuda.runtime.wave) != (kind := (bool(wave), wave or 32)):
            cupy.cuda.runtime.is_hip, cupy.cuda.runtime.wave = kind
            arrays_on.cache_clear()
        yield cupy
    finally:
        _imported.update(_swap(outer))


def borrowed(file, *names):
    """Tests that take a device, from a file where a machine with no card skips `cuda`."""
    found = runpy.run_path(str(Path(__file__).parent / file))
    tests = {name: found[name] for name in names or found if name.startswith("test_")}
    return {
        name: pytest.mark.parametrize("device", ["cuda"])(pytest.mark.usefixtures("cupy")(test))
        for name, test in tests.items()
        if "device" in inspect.signature(test).parameters
    }


def _swap(modules):
    removed = {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(_PACKAGES)}
    sys.modules.update(modules)
    return removed
