"""From LLVM IR to machine code in this process."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable

import llvmlite.binding as llvm

from workbench._forks import delays_forks
from workbench.backends.cpu._target import Target

_lock = threading.RLock()  # a target machine serves one compilation at a time
delays_forks(_lock)
delays_forks(llvm.ffi.lib._lock, innermost=True)  # llvmlite takes it for each call, even as garbage is collected


def object_code(module: str, target: Target) -> bytes:
    with _lock:
        return _shared_machine(target).emit_object(_optimized(module, target))


def assembly(module: str, target: Target) -> str:
    with _lock:
        return _shared_machine(target).emit_assembly(_optimized(module, target))


def define(name: str, address: int) -> None:
    """Let code that is linked from now on call a function of this process."""
    llvm.add_symbol(name, address)


class Library:
    """Object code, linked into executable memory that lives as long as this does."""

    def __init__(self, objects: Iterable[bytes], target: Target) -> None:
        with _lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(target))
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        address = self._engine.get_function_address(name)
        assert address, name
        return address


def _optimized(module: str, target: Target) -> llvm.ModuleRef:
    machine = _shared_machine(target)
    parsed = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{module}')
    parsed.triple = target.triple
    parsed.verify()
    # Kernels arrive unrolled and vectorised. They need only their variables in registers, and tidying.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return parsed


def _new_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(target.cpu, target.features, opt=2, jit=True)


_shared_machine = functools.cache(_new_machine)
