"""From LLVM IR to machine code in this process."""

from __future__ import annotations

import functools
import threading
from collections.abc import Container, Iterable

import llvmlite.binding as llvm

from workbench._forks import delays_forks
from workbench.backends.cpu._target import Target

_lock = threading.RLock()  # a target machine serves one compilation at a time
delays_forks(_lock)
delays_forks(llvm.ffi.lib._lock, innermost=True)  # llvmlite takes it for each call, even as garbage is collected


def object_code(module: str, target: Target) -> bytes:
    """For a `Library`."""
    with _lock:
        return (machine := _shared_machine(target.triple)).emit_object(_optimized(module, machine))


def object_file(modules: Iterable[str], target: Target, public: Container[str]) -> bytes:
    """For the system's linker, to go into a program or a shared library. Only the `public` functions have symbols."""
    with _lock:
        machine = _new_machine(target.triple, for_linker=True)
        whole = _optimized("", machine)
        for module in modules:
            whole.link_in(_optimized(module, machine))
        for function in whole.functions:
            if not function.is_declaration and function.name not in public:
                function.linkage = llvm.Linkage.internal
        return machine.emit_object(whole)


def assembly(module: str, target: Target) -> str:
    with _lock:
        return (machine := _shared_machine(target.triple)).emit_assembly(_optimized(module, machine))


def define(name: str, address: int) -> None:
    """Let code that is linked from now on call a function of this process."""
    llvm.add_symbol(name, address)


class Library:
    """Object code, linked into executable memory that lives as long as this does."""

    def __init__(self, objects: Iterable[bytes], target: Target) -> None:
        with _lock:
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(target.triple))
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()

    def address(self, name: str) -> int:
        address = self._engine.get_function_address(name)
        assert address, name
        return address


def _optimized(module: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    parsed = llvm.parse_assembly(f'target datalayout = "{machine.target_data}"\n{module}')
    parsed.triple = machine.triple
    parsed.verify()
    # Kernels arrive unrolled and vectorised. They need only their variables in registers, and tidying.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))
    return parsed


def _new_machine(triple: str, for_linker: bool = False) -> llvm.TargetMachine:
    """It is for the architecture's first processors. Each function says what more it may use."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    options = {"reloc": "pic", "codemodel": "small"} if for_linker else {"jit": True}
    cpu = "x86-64" if triple.startswith("x86_64") else "generic"
    return llvm.Target.from_triple(triple).create_target_machine(cpu, opt=2, **options)


_shared_machine = functools.cache(_new_machine)
