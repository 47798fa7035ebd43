"""A plan's kernels as one module, with the function that walks their launches.

LLVM's object file is a valid module as it stands, provided that it calls nothing outside itself. It imports
only `env.__linear_memory` and `env.__stack_pointer`, and exports `run`.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

from shoal.backends.cpu.linker import symbol_name
from shoal.backends.cpu.target_machine import TargetMachine
from shoal.backends.kernel_cache import DiskCache
from shoal.backends.wasm import libm
from shoal.backends.wasm.codegen import WasmRenderer
from shoal.kernels.cpu.builder import COUNT_TASKS, FAULT_FIELDS
from shoal.kernels.cpu.schedule_selection import cpu_schedule
from shoal.kernels.lang.builder import Builder, Function, memory_at
from shoal.kernels.lang.expr import as_expr
from shoal.kernels.lang.target import WASM
from shoal.kernels.specs.template import Template

MACHINE = TargetMachine(
    "wasm32-unknown-unknown",
    "mvp",
    "+simd128,+bulk-memory,+mutable-globals,+nontrapping-fptoint,+sign-ext",
    WASM,
    relocation="static",
)
"""Safari has had all of these since 16.4, Chrome since 91 and Firefox since 89."""
STACK_TOP = 2 << 20
"""The memory below this is the module's own."""


class FrameField(enum.IntEnum):
    """`run` takes the address of a frame of int64s, which begins with these. The launch table has, for each
    launch, its kernel's number and then the place in the frame of each of its buffers and dimensions."""

    TABLE = 0
    LAUNCHES = 1
    SCRATCH = 2
    FAULT = 3
    """The address of the fault record, which is followed by the number of the launch that filled it."""


def compile_module(templates: Sequence[Template]) -> tuple[bytes, bool]:
    """The module, and whether it had to be compiled."""
    cache, key = DiskCache(), symbol_name("module", repr(list(templates)), MACHINE)
    if (code := cache.read(key)) is not None:
        return code, False
    cache.write(key, code := MACHINE.object_code(module_source(templates)))
    return code, True


def module_source(templates: Sequence[Template]) -> str:
    # A browser optimises a function between its calls, so each task of a kernel stays a call.
    functions = {f"kernel{n}": cpu_schedule(template, WASM).build() for n, template in enumerate(templates)}
    definitions, called = [], set()
    for name, function in functions.items():
        definitions.append(
            (renderer := WasmRenderer()).definition(function, name, "internal ", "#0 noinline")
        )
        called |= renderer.maths
    for name in sorted(called):
        definitions.append(
            WasmRenderer().definition(libm.build(name), f"maths.{name}", "internal ", "#0 noinline")
        )
    definitions.append(WasmRenderer().definition(_walk(functions), "run", "", '#0 "wasm-export-name"="run"'))
    return "\n".join([*definitions, 'attributes #0 = { nounwind "no-builtins" }\n'])


def _walk(kernels: dict[str, Function]) -> Function:
    k = Builder()
    frame = memory_at(k.scalar_parameter())
    scratch, fault = (memory_at(k.load(frame, word)) for word in (FrameField.SCRATCH, FrameField.FAULT))
    table, place = memory_at(k.load(frame, FrameField.TABLE)), k.variable(0)
    k.store(fault, 0, 0)
    with k.loop(0, k.load(frame, FrameField.LAUNCHES)) as launch:
        row = table + place.get()
        wanted = k.load(row)
        for number, (name, kernel) in enumerate(kernels.items()):
            with k.when(wanted.eq(number)):
                arguments, given = [scratch.base, fault.base, as_expr(1)], kernel.parameters[4:]
                for column, parameter in enumerate(given, 1):
                    word = k.load(frame, k.load(row, column))
                    arguments.append(memory_at(word).base if parameter.op == "array" else word)
                with k.loop(0, k.call(name, COUNT_TASKS, *arguments)) as task:
                    k.call(name, task, *arguments)
                place.set(place.get() + (1 + len(given)))
        with k.when(k.load(fault).ne(0)):
            k.store(fault, FAULT_FIELDS, launch)
            k.leave()
    return k.function
