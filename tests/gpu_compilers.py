"""Compiles kernels without a GPU, with the vendors' compilers: NVRTC from its wheel, and clang for AMD."""

import ctypes
import functools
import itertools
import re
import subprocess
from importlib.metadata import files

from testing_utils import require_program

CLANG = "clang-19"
AMD = ("gfx90a", "gfx1100")


def translation_unit(prelude, sources):
    """Join kernels into one source, since compilers are slow to start.

    Of kernels that differ only in their numeric constants, one is kept.
    """
    texts = (source.removeprefix(prelude) for source in sources)
    kernels = {re.sub(r"\b\d+\b", "", text): text for text in texts}.values()
    numbers = itertools.count()
    return prelude + re.sub(r"shoal_\w+", lambda name: f"{name[0]}_{next(numbers)}", "".join(kernels))


@functools.cache
def _nvrtc():
    paths = {path.name: path.locate() for path in files("nvidia-cuda-nvrtc")}
    builtins, main = (
        next(x for x in paths if x.startswith(f"libnvrtc{part}.so")) for part in ("-builtins", "")
    )
    ctypes.CDLL(paths[builtins])
    return ctypes.CDLL(paths[main])


def nvrtc(source, options):
    """Compile CUDA source with NVRTC, and return the PTX, the cubin and the compiler's log."""
    library, program = _nvrtc(), ctypes.c_void_p()

    def read_output(name):
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        getattr(library, f"nvrtcGet{name}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    assert library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), None, 0, None, None) == 0
    c_options = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = library.nvrtcCompileProgram(program, len(options), c_options)
    ptx, cubin, log = read_output("PTX").decode(), read_output("CUBIN"), read_output("ProgramLog").decode()
    library.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log[:3000]
    return ptx, cubin, log


def hip_assembly(source, options, processor):
    require_program(CLANG)
    flags = ["-xhip", "--cuda-device-only", "-nogpulib", "-nogpuinc", f"--offload-arch={processor}", "-S"]
    result = subprocess.run(
        [CLANG, *flags, *options, "-o-", "-"], input=source, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[:3000]
    return result.stdout
