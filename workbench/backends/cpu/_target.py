"""The processor that code is made for. Making it never needs to run on that processor."""

from __future__ import annotations

import contextlib
import ctypes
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
    cpu: str  # LLVM's name for the processor that code is tuned for
    triple: str = "x86_64-unknown-linux-gnu"
    vnni: bool = False  # it adds up four products of bytes at once, in vectors of its width
    l1: int = 32 * 2**10  # bytes of a core's first-level data cache
    l2: int = 512 * 2**10
    features: tuple[str, ...] = field(default=(), repr=False)  # all that code may use beyond the architecture's own

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_dots(self) -> bool:
        """VNNI, or ARM's counterpart, `sdot`."""
        return self.vnni or self.isa == "dotprod"

    @property
    def is_sse2(self) -> bool:
        """Then no instruction multiplies bytes, or converts float16."""
        return self.is_x86 and self.isa == "baseline"

    @property
    def left_bytes(self) -> str:
        """What its instructions multiply signed bytes by."""
        return "uint8" if self.is_x86 else "int8"


# The features that code for x86 may use. CPUID shows each: by its leaf and subleaf, in a bit of a register.
CPUID = {
    **{name: (1, 0, "ecx", bit) for name, bit in {"ssse3": 9, "fma": 12, "sse4.1": 19, "avx": 28, "f16c": 29}.items()},
    **{name: (7, 0, "ebx", bit) for name, bit in {"bmi": 3, "avx2": 5, "bmi2": 8}.items()},
    **{f"avx512{name}": (7, 0, "ebx", bit) for name, bit in {"f": 16, "dq": 17, "bw": 30, "vl": 31}.items()},
    **{f"avx512{name}": (7, 0, "ecx", bit) for name, bit in {"vbmi": 1, "vbmi2": 6, "vnni": 11}.items()},
    "avxvnni": (7, 1, "eax", 4),
}
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20  # where Linux says that there is `sdot`

_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma")
_X86 = {  # widest first
    "avx512": Target("avx512", 16, 32, "x86-64-v4", features=(*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")),
    "avx2": Target("avx2", 8, 16, "x86-64-v3", features=_AVX2),
    "baseline": Target("baseline", 4, 16, "x86-64"),
}
_ARM = {
    "dotprod": Target("dotprod", 4, 32, "generic", "aarch64-unknown-linux-gnu", features=("dotprod",)),
    "baseline": Target("baseline", 4, 32, "generic", "aarch64-unknown-linux-gnu"),
}
_VNNI = {"avx512": "avx512vnni", "avx2": "avxvnni"}
_MOST_BYTES = {"l1": 2**18, "l2": 2**40}  # kernels keep nearly a first-level cache's worth on the stack

NAMED = {
    **{each.cpu: each for each in reversed(_X86.values())},
    **{
        f"{_X86[isa].cpu}-vnni": replace(_X86[isa], vnni=True, features=(*_X86[isa].features, feature))
        for isa, feature in reversed(_VNNI.items())
    },
    "aarch64": _ARM["baseline"],
    "cortex-a53": replace(_ARM["baseline"], cpu="cortex-a53"),
    "cortex-a72": replace(_ARM["baseline"], cpu="cortex-a72"),
    "cortex-a76": replace(_ARM["dotprod"], cpu="cortex-a76", l1=2**16),
    "neoverse-n1": replace(_ARM["dotprod"], cpu="neoverse-n1", l1=2**16, l2=2**20),
}


def host_target(isa: str | Target | None = None) -> Target:
    """This machine, or what is left of it with no wider instructions than "avx512", "avx2", "dotprod" or "baseline".
    Another architecture's name takes nothing away.

    A Target must be one of those, though its caches may have other sizes.
    """
    host = _host()
    if isinstance(isa, Target):
        caches = {name: check_count(name, getattr(isa, name), most) for name, most in _MOST_BYTES.items()}
        if replace(host_target(isa.isa), **caches) != isa:  # type: ignore[arg-type]
            raise WorkbenchError(f"This machine cannot run code for {isa}. Only l1 and l2 may differ from {host}.")
        return isa
    if isa is not None:
        check_choice("instruction set", isa, _X86 | _ARM)
    own = _X86 if host.is_x86 else _ARM
    if isa not in [*own][[*own].index(host.isa) + 1 :]:
        return host
    return replace(own[isa], triple=host.triple, l1=host.l1, l2=host.l2)


@functools.cache
def _host() -> Target:
    import llvmlite.binding as llvm

    if (triple := llvm.get_process_triple()).startswith("x86_64"):
        has = llvm.get_host_cpu_features()
        host = next(each for each in _X86.values() if all(map(has.get, each.features)))
        host = replace(host, vnni=bool(has.get(_VNNI.get(host.isa))), features=tuple(filter(has.get, CPUID)))
    else:
        host = _ARM["dotprod" if _has_sdot() else "baseline"]
    host = replace(host, triple=triple, cpu=llvm.get_host_cpu_name())
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):  # the defaults are on the small side
        l1, l2 = _cache_sizes()
        host = replace(host, l1=l1 or host.l1, l2=l2 or host.l2)
    return host


def _has_sdot() -> bool:
    """LLVM does not say. All of Apple's computers have it."""
    return sys.platform == "darwin" or (
        sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    )


def _cache_sizes() -> list[int]:
    if sys.platform == "darwin":
        said = subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.l1dcachesize", "hw.l2cachesize"])
        return [int(size) for size in said.split()]
    caches = Path("/sys/devices/system/cpu/cpu0/cache")  # its second is for instructions
    return [int((caches / f"index{index}/size").read_text().removesuffix("K\n")) * 2**10 for index in (0, 2)]
