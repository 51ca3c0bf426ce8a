"""Estimates for ARM cores, from the inner loops' assembly. Nothing here runs on one, so none of it is a measurement.

llvm-mca plays a loop on LLVM's model of the core. It has no caches, and takes every branch as predicted.
"""

import re
import shutil
import subprocess
from collections import defaultdict

import numpy as np

import workbench as wb
from tests import emulation
from workbench.backends.cpu._target import NAMED
from workbench.runtime.export._export import for_target

MCA = next(filter(shutil.which, [*(f"llvm-mca-{version}" for version in range(30, 16, -1))]), None)
_TURNS = 100
_FMLA = {"fmla": "fmla v{}.4s, v0.4s, v1.s[0]"}
_BEST = {"cortex-a53": _FMLA, "neoverse-n1": _FMLA | {"sdot": "sdot v{}.4s, v0.16b, v1.4b[0]"}}
_MULTIPLY_ADDS = {r"fmla\sv\d+\.4s": 4, r"sdot\s": 16, r"sm(ull|lal)2?\sv\d+\.8h": 8, r"sm(ull|lal)2?\sv\d+\.4s": 4}


def blocks(assembly):
    """Each runs from a label to the next, or to a branch back to its own start."""
    for label, body in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", assembly, re.MULTILINE):
        lines = [line.strip() for line in body.splitlines() if not line.startswith(("\t.", "\t//"))]
        yield next((lines[: at + 1] for at, line in enumerate(lines) if line.endswith(label)), lines)


def multiply_adds(loop, kind):
    count = sum(each for pattern, each in _MULTIPLY_ADDS.items() for line in loop if re.match(pattern, line))
    return count * 3 / 4 if kind == "depthwise, sdot" else count  # a column of three taps leaves one byte idle


def inner_loop(assembly, kind):
    """Of the blocks with much work, that with the fewest instructions for it. The others are for edges, or for weights
    that our quantiser does not make. Where a sum is too short for a loop, the block includes the epilogue."""
    found = [each for each in blocks(assembly) if "sdot" not in kind or any("sdot" in line for line in each)]
    most = max(multiply_adds(each, kind) for each in found)
    heavy = [each for each in found if 2 * multiply_adds(each, kind) > most]
    return min(heavy, key=lambda each: len(each) / multiply_adds(each, kind))


def cycles(loop, core):
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={_TURNS}", "-all-views=0", "-summary-view"]
    said = subprocess.run(command, input="\n".join(loop), check=True, capture_output=True, text=True).stdout
    return int(re.search(r"Total Cycles:\s+(\d+)", said)[1]) / _TURNS


def by_kind(function, core):
    """For each kind of kernel: its multiply-adds, and the instructions and cycles of its inner loops."""
    (stage,), totals = for_target(function._code, NAMED[core]).stages, defaultdict(lambda: np.zeros(3))
    for kernel in stage.kernels:
        work = sum(step.kernel.multiply_adds() for step in stage.all if step.groups[0].name == kernel.name)
        work *= 1 - function.report.layers[kernel.name].zeros if kernel.kind.startswith("sparse") else 1
        if work:
            loop = inner_loop(stage.code_of(kernel.name, "assembly"), kernel.kind)
            turns = work / multiply_adds(loop, kernel.kind)
            totals[kernel.kind] += work, turns * len(loop), turns * cycles(loop, core)
    return totals


def add_estimates(results, models):
    if MCA is None:
        raise RuntimeError("The estimates need llvm-mca from LLVM 17 or later. On Debian: apt install llvm-19")

    def add(core, model, kind, total, instructions, rate):
        row = {"Model": model, "Kernel": kind, "Millions of multiply-adds": total}
        row |= {"Instructions for each": f"{instructions:.2f}", "Multiply-adds in a cycle": f"{rate:.1f}"}
        results.add(f"Estimates for `{core}`, by {MCA}", row)

    for core in emulation.NAMES:
        for kind, instruction in _BEST[core].items():
            loop = [instruction.format(register) for register in range(2, 26)]
            work = multiply_adds(loop, kind)
            add(core, "The core's limit", f"`{kind}` alone", "-", len(loop) / work, work / cycles(loop, core))
    for name, model in models.items():
        function = wb.compile(model)
        for core in emulation.NAMES:
            for kind, (work, instructions, spent) in by_kind(function, core).items():
                add(core, name, kind, f"{work / 1e6:.0f}", instructions / work, work / spent)
