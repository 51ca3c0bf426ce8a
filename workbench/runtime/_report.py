"""What compiling chose, and how long it took."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from workbench._display import Displayed, Table, counted
from workbench.backends._backend import Choice
from workbench.backends._stage import FusedKernel, LayoutChoice
from workbench.passes._report import PassSummary, table_of


@dataclass(frozen=True, repr=False)
class CompileReport(Displayed):
    target: str
    threads: int
    passes: tuple[PassSummary, ...]  # those that ran, in their order
    layers: Mapping[str, Choice]  # by node name
    layouts: Mapping[str, LayoutChoice]  # by the name of a kernel's first node
    fused: tuple[FusedKernel, ...]  # the kernels, in running order
    transposes: tuple[str, ...]  # the steps that do nothing but put elements in another order
    fallbacks: Mapping[str, str]  # why each of these nodes runs in ONNX Runtime
    seconds: Mapping[str, float]  # for each step of compiling. "collect" is the last collection, if there was one

    def _headline(self) -> str:
        sparse = sum(choice.sparse for choice in self.layers.values())
        return (
            f"{self.target}, {counted(self.threads, 'thread')}: {counted(len(self.layers), 'layer')}, {sparse} of them "
            f"sparse; {counted(len(self.fallbacks), 'fallback node')}; compiled in {sum(self.seconds.values()):.2f} s"
        ) + ", without constants" * ("collect" not in self.seconds)

    def _tables(self) -> list[Table]:
        layers = [
            (name, "-" if c.zeros is None else f"{c.zeros:.0%}", "sparse" if c.sparse else "dense", c.reason)
            for name, c in self.layers.items()
        ]
        layouts = [(name, c.reads, c.writes, c.reason) for name, c in self.layouts.items()]
        fused = [(k.kind, "x".join(map(str, k.tile or "-")), ", ".join(k.nodes)) for k in self.fused]
        return [
            Table("Transposed at run time", ["Step"], [[name] for name in self.transposes], len(self.transposes) > 8),
            Table("Left to ONNX Runtime", ["Node", "Why"], list(self.fallbacks.items()), len(self.fallbacks) > 8),
            Table("Layers", ["Layer", "Zeros", "Kernel", "Why"], layers, folded=True),
            Table("Layouts", ["Step", "Reads", "Writes", "Why"], layouts, folded=True),
            Table("Fused kernels", ["Kernel", "Tile", "Nodes"], fused, folded=True),
            table_of(self.passes),
        ]


@contextlib.contextmanager
def timed(seconds: dict[str, float], step: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[step] = seconds.get(step, 0) + time.perf_counter() - start
