"""Processors that LLVM can compile for, and object code for them."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from shoal.errors import ShoalError
from shoal.kernels.lang.target import AVX2, AVX512, NEON, SSE2, Target


@dataclasses.dataclass(frozen=True)
class TargetMachine:
    triple: str
    cpu: str
    features: str
    target: Target
    relocation: str = "pic"

    def object_code(self, source: str) -> bytes:
        """Threads may call this side by side, since each call has a context and a target of its own."""
        target = self._llvm_target()
        module = self._optimised(source, target)
        with ffi.OutputString() as error:
            if not (buffer := _unlocked("TargetMachineEmitToMemory")(target, module, 1, error)):
                raise RuntimeError(str(error))
        try:
            return ctypes.string_at(
                ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
            )
        finally:
            ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)

    def assembly(self, source: str) -> str:
        target = self._llvm_target()
        return str(target.emit_assembly(self._optimised(source, target)))

    def _llvm_target(self) -> Any:
        initialise()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(
            self.cpu, self.features, opt=2, reloc=self.relocation, codemodel="small"
        )

    def _optimised(self, source: str, target: Any) -> Any:
        module = llvm.parse_assembly(source, llvm.create_context())
        module.triple, module.data_layout = self.triple, str(target.target_data)
        module.verify()
        # Kernels come with their vectors and unrolling already chosen.
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_unrolling = tuning.loop_interleaving = False
        builder = llvm.create_pass_builder(target, tuning)
        _unlocked("RunNewModulePassManager")(builder.getModulePassManager(), module, builder)
        return module


def _unlocked(name: str) -> Any:
    """One of llvmlite's C functions, without the lock that would let only one thread into LLVM."""
    return getattr(ffi.lib, f"LLVMPY_{name}")._cfn


GENERIC = {
    "sse2": TargetMachine("x86_64-unknown-linux-gnu", "x86-64", "", SSE2),
    "avx2": TargetMachine("x86_64-unknown-linux-gnu", "x86-64-v3", "", AVX2),
    "avx512": TargetMachine("x86_64-unknown-linux-gnu", "x86-64-v4", "", AVX512),
    "neon": TargetMachine("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod", NEON),
}
_X86_NEEDS = {"avx512": "avx512f avx512bw avx512dq avx512vl", "avx2": "avx2 fma f16c", "sse2": ""}
_VNNI = {"avx512": "avx512vnni", "avx2": "avxvnni"}


@functools.cache
def initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def host_machine() -> TargetMachine:
    """This processor. `SHOAL_CPU` may name an older instruction set for it to keep to."""
    return _host_machine(os.environ.get("SHOAL_CPU", ""))


@functools.cache
def _host_machine(wanted: str) -> TargetMachine:
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    usable = _instruction_sets(triple, features)
    if wanted:
        if wanted not in usable:
            raise ShoalError(f"SHOAL_CPU is {wanted!r}, and this processor runs only {', '.join(usable)}")
        return dataclasses.replace(GENERIC[wanted], triple=triple)
    target = GENERIC[usable[0]].target
    if target is NEON and not features.get("dotprod"):
        target = dataclasses.replace(target, int8_dot=None)
    elif features.get(_VNNI.get(target.name)):
        target = dataclasses.replace(target, int8_dot="mixed_quads")
    return TargetMachine(triple, llvm.get_host_cpu_name(), features.flatten(), target)


def _instruction_sets(triple: str, features: Mapping[str, bool]) -> list[str]:
    """Best first. LLVM can give any processor SSE2's schedules in its own instructions."""
    if triple.startswith("x86_64"):
        return [name for name, flags in _X86_NEEDS.items() if all(map(features.get, flags.split()))]
    return ["neon"] if triple.startswith(("aarch64", "arm64")) else ["sse2"]
