"""The processor that code is made for. Making it never needs to run on that processor."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from workbench._errors import WorkbenchError, check_choice, check_count


@dataclass(frozen=True)
class Target:
    isa: str
    lanes: int  # floats in a vector register
    registers: int
    cpu: str  # LLVM's name for it
    triple: str = "x86_64-unknown-linux-gnu"
    vnni: bool = False  # it adds up four products of bytes at once, in vectors of its width
    l1: int = 32 * 2**10  # bytes of a core's first-level data cache
    l2: int = 512 * 2**10
    features: str = field(default="", repr=False)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_float16(self) -> bool:
        """Whether one instruction converts it."""
        return not self.is_x86 or self.isa != "baseline"


# Widest first. Each `cpu` has no more than the instruction set.
_X86 = {
    "avx512": Target("avx512", 16, 32, "x86-64-v4"),
    "avx2": Target("avx2", 8, 16, "x86-64-v3"),
    "baseline": Target("baseline", 4, 16, "x86-64"),
}
_NEEDS = {"avx512": ("avx512f", "avx512vl", "avx512dq", "avx512bw"), "avx2": ("avx2", "fma", "f16c"), "baseline": ()}
_VNNI = {"avx512": "avx512vnni", "avx2": "avxvnni"}
_MOST_BYTES = {"l1": 2**18, "l2": 2**40}  # kernels keep nearly a first-level cache's worth on the stack
AARCH64 = Target("baseline", 4, 32, "generic", "aarch64-unknown-linux-gnu")


def host_target(isa: str | Target | None = None) -> Target:
    """This machine, or what is left of it with no wider instructions than "avx512", "avx2" or "baseline".

    A Target must be one of those, though its caches may have other sizes.
    """
    host = _host()
    if isinstance(isa, Target):
        caches = {name: check_count(name, getattr(isa, name), most) for name, most in _MOST_BYTES.items()}
        if replace(host_target(isa.isa), **caches) != isa:  # type: ignore[arg-type]
            raise WorkbenchError(f"This machine cannot run code for {isa}. Only l1 and l2 may differ from {host}.")
        return isa
    if isa is not None:
        check_choice("instruction set", isa, _X86)
    if isa is None or _X86[isa].lanes >= host.lanes:
        return host
    return replace(_X86[isa], triple=host.triple, l1=host.l1, l2=host.l2)


@functools.cache
def _host() -> Target:
    import llvmlite.binding as llvm

    host = replace(AARCH64, triple=llvm.get_process_triple(), cpu=llvm.get_host_cpu_name())
    if host.is_x86:
        has = llvm.get_host_cpu_features()
        isa = next(isa for isa, needs in _NEEDS.items() if all(map(has.get, needs)))
        vnni = bool(has.get(_VNNI.get(isa)))
        host = replace(_X86[isa], triple=host.triple, cpu=host.cpu, vnni=vnni, features=has.flatten())
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):  # the defaults are on the small side
        l1, l2 = _cache_sizes()
        host = replace(host, l1=l1 or host.l1, l2=l2 or host.l2)
    return host


def _cache_sizes() -> list[int]:
    if sys.platform == "darwin":
        said = subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.l1dcachesize", "hw.l2cachesize"])
        return [int(size) for size in said.split()]
    caches = Path("/sys/devices/system/cpu/cpu0/cache")  # its second is for instructions
    return [int((caches / f"index{index}/size").read_text().removesuffix("K\n")) * 2**10 for index in (0, 2)]
