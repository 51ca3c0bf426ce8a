"""The processor that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from workbench._errors import check_choice


@dataclass(frozen=True)
class Target:
    isa: str
    lanes: int  # floats in a vector register
    registers: int
    triple: str
    cpu: str
    features: str = ""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_vnni(self) -> bool:
        """For vectors of its width."""
        return {"avx512": "+avx512vnni", "avx2": "+avxvnni"}.get(self.isa) in self.features.split(",")

    def __repr__(self) -> str:
        return f"Target({self.isa}, {self.cpu})"


# Widest first: lanes, registers, the features it needs, and LLVM's name for a processor with no more than those.
_X86 = {
    "avx512": (16, 32, ("avx512f", "avx512vl", "avx512dq", "avx512bw"), "x86-64-v4"),
    "avx2": (8, 16, ("avx2", "fma"), "x86-64-v3"),
    "baseline": (4, 16, (), "x86-64"),
}
AARCH64 = Target("baseline", 4, 32, "aarch64-unknown-linux-gnu", "generic")


def host_target(cap: str | None = None) -> Target:
    """The widest instruction set that the host has, or `cap` if that is narrower."""
    if cap is not None:
        check_choice("instruction set", cap, _X86)
    host = _host()
    if cap is None or _X86[cap][0] >= host.lanes:
        return host
    lanes, registers, _, cpu = _X86[cap]
    return Target(cap, lanes, registers, host.triple, cpu)


@functools.cache
def _host() -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    if not triple.startswith("x86_64"):
        return Target("baseline", 4, 32, triple, cpu)
    features = llvm.get_host_cpu_features()
    isa = next(isa for isa, (_, _, needs, _) in _X86.items() if all(features.get(name) for name in needs))
    lanes, registers, _, _ = _X86[isa]
    return Target(isa, lanes, registers, triple, cpu, features.flatten())
