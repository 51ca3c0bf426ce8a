"""The code that asks whether a processor has a target's instructions. It uses none of them."""

from __future__ import annotations

from collections import defaultdict

from workbench.backends.cpu._target import AT_HWCAP, CPUID, HWCAP_ASIMDDP, Target
from workbench.loops._builder import Builder
from workbench.loops._ir import INDEX, Statement, Value

_REGISTERS = ("eax", "ebx", "ecx", "edx")
_OSXSAVE = 1 << 27  # in leaf 1's ecx: `xgetbv` says which registers the system saves
_SAVED = {"avx": 0b110, "avx512f": 0b1110_0110}

# LLVM has no name for `cpuid`, and llvmlite has no assembler for another machine. So here are its bytes.
_CPUID = {
    "push rbx": "53",
    "mov r8, rdx": "49 89 d0",
    "mov eax, edi": "89 f8",
    "mov ecx, esi": "89 f1",
    "cpuid": "0f a2",
    "mov [r8], eax": "41 89 00",
    "mov [r8 + 4], ebx": "41 89 58 04",
    "mov [r8 + 8], ecx": "41 89 48 08",
    "mov [r8 + 12], edx": "41 89 50 0c",
    "pop rbx": "5b",
    "ret": "c3",
}
_BYTES = bytes.fromhex(" ".join(_CPUID.values()))
_ESCAPED = "".join(f"\\{byte:02x}" for byte in _BYTES)
CPUID_MODULE = f"""
define internal x86_64_sysvcc void @instructions(i32, i32, ptr) naked noinline nounwind
    prologue [{len(_BYTES)} x i8] c"{_ESCAPED}" {{
  unreachable
}}
define void @cpuid(i64 %leaf, i64 %subleaf, ptr %registers) nounwind {{
  %eax = trunc i64 %leaf to i32
  %ecx = trunc i64 %subleaf to i32
  call x86_64_sysvcc void @instructions(i32 %eax, i32 %ecx, ptr %registers)
  ret void
}}
"""


def has_instructions(b: Builder, target: Target) -> Value:
    if target.is_x86 and target.features:
        return _by_cpuid(b, target)
    if target.has_dots and "linux" in target.triple:
        return (b.add(Value, "call", INDEX, 0, b.index(AT_HWCAP), data="getauxval") & HWCAP_ASIMDDP) > 0
    return b.constant(True, "bool")


def _by_cpuid(b: Builder, target: Target) -> Value:
    answer, wanted = b.stack(len(_REGISTERS), "answer", "int32"), defaultdict[tuple[int, int, str], int](int)

    def ask(leaf: int, subleaf: int, register: str) -> Value:
        b.add(Statement, "call", "", 0, b.index(leaf), b.index(subleaf), answer, data="cpuid")
        return (answer + _REGISTERS.index(register)).integer()

    for leaf, subleaf, register, bit in map(CPUID.__getitem__, target.features):
        wanted[leaf, subleaf, register] |= 1 << bit
    saved = max(_SAVED.get(feature, 0) for feature in target.features)
    wanted[1, 0, "ecx"] |= _OSXSAVE * bool(saved)

    has = b.variable(ask(0, 0, "eax") >= max(leaf for leaf, *_ in wanted))  # a leaf beyond the last gives anything
    for question, bits in wanted.items():
        has.set(has.get() & (ask(*question) & bits).equals(bits))
    if saved:
        with b.when(has.get()):
            state = b.add(Value, "call", INDEX, 0, b.constant(0, "int32"), data="llvm.x86.xgetbv")
            has.set((state & saved).equals(saved))
    return has.get()
