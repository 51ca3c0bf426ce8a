"""A compiled function's levels, to look at: its Program, and each kernel from its loops down to its time."""

from __future__ import annotations

import contextlib
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from workbench._display import Displayed, Listing, Source, Table, counted
from workbench._errors import WorkbenchError, check_choice
from workbench.backends._schedule import Schedule
from workbench.backends._stage import FusedKernel, Stage, Timing
from workbench.graph._nodes import name_of
from workbench.lower._text import kind_of, lines_of
from workbench.runtime._feeds import Feeds

Profile = Callable[[Feeds | None], Callable[[], list[Timing]]]  # gives a timed call
_DIRECTIVE = re.compile(r"^\s*\.(?!LBB).*\n", re.MULTILINE)
_LOCATION = re.compile(r"^(\s*\.(loc|file)\s|\$L__(tmp|func)).*\n", re.MULTILINE)


@dataclass(frozen=True)
class GroupView:
    name: str
    kind: str
    nodes: tuple[str, ...]
    formula: Source
    stops: tuple[str, ...]  # why each of its results goes to memory

    def __str__(self) -> str:
        nodes = ", ".join(map(repr, self.nodes)) or "no node"
        lines = [*self.formula.splitlines(), *(f"# stops: {why}" for why in self.stops)]
        return "\n    ".join([f"{self.name!r}: {self.kind}, for {nodes}", *lines])


class ProgramView(Displayed):
    """Get it from `fn.program`."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.groups = tuple(group for stage in stages for group in _groups(stage))

    def _headline(self) -> str:
        return f"{counted(sum(len(x.nodes) for x in self.groups), 'node')} in {counted(len(self.groups), 'group')}"

    def _tables(self) -> list[Table | Listing]:
        return [Listing("Groups, in running order", "\n".join(map(str, self.groups)))]


def _groups(stage: Stage) -> Iterator[GroupView]:
    if stage.program is None:
        yield GroupView(stage.part.name, f"in {stage.engine}", tuple(map(name_of, stage.part.nodes)), Source(""), ())
    for group in stage.program.groups if stage.program else ():
        formula = Source("\n".join(text for text, _ in lines_of(group)))
        yield GroupView(group.name, kind_of(group), group.nodes, formula, tuple(map(str, group.stops)))


class KernelView(Displayed):
    """One of `fn.kernels`."""

    def __init__(self, kernel: FusedKernel, stage: Stage, timed: Callable[[], dict[str, float]]) -> None:
        self.name, self.kind, self.nodes = kernel.name, kernel.kind, kernel.nodes
        self.schedule, self._stage, self._timed = kernel.schedule or Schedule(), stage, timed

    @property
    def loops(self) -> Source:
        return Source(self._stage.code_of(self.name, "loops"))

    @property
    def llvm(self) -> Source:
        """Before LLVM's own passes."""
        return Source(self._stage.code_of(self.name, "llvm"))

    @property
    def assembly(self) -> Source:
        return Source(_DIRECTIVE.sub("", self._stage.code_of(self.name, "assembly")).expandtabs())

    @property
    def triton(self) -> Source:
        return Source(self._stage.code_of(self.name, "triton"))

    @property
    def ptx(self) -> Source:
        """Less its debugging information. Triton's interpreter makes none."""
        code, _, _ = self._stage.code_of(self.name, "ptx").partition("\t.section\t.debug")
        return Source(_LOCATION.sub("", code).expandtabs())

    @property
    def ms(self) -> float | None:
        """Its median time. None if it is simulated, or if the function cannot run on made-up inputs."""
        return self._timed().get(self.name)

    def _headline(self) -> str:
        return f"'{self.name}': {self.kind}" + ("" if self.ms is None else f", {self.ms:.4f} ms")

    def _tables(self) -> list[Table | Listing]:
        table = Table("Kernel", ["Schedule", "Nodes"], [[self.schedule, ", ".join(self.nodes)]])
        if triton := self.triton:
            return [
                table,
                Listing("Triton", triton),
                *([Listing("PTX", ptx, folded=True)] if (ptx := self.ptx) else []),
            ]
        return [
            table,
            Listing("Loops", self.loops),
            Listing("LLVM IR", self.llvm, folded=True),
            Listing("Assembly", self.assembly, folded=True),
        ]


K = TypeVar("K", FusedKernel, KernelView)


def kernel_named(name: str, kernels: Sequence[K]) -> K:
    """By its own name, or else by a node's."""
    named = {node: x for x in kernels for node in x.nodes} | {x.name: x for x in reversed(kernels)}
    check_choice("kernel", name, named)
    return named[name]


class KernelsView(Displayed, Sequence[KernelView]):
    """Get it from `fn.kernels`. They are in running order, and are found by number, by name or by a node."""

    def __init__(self, stages: Sequence[Stage], profile: Profile, ms: dict[str, float]) -> None:
        self._profile, self._ms = profile, ms
        self._kernels = [KernelView(kernel, stage, self._timed) for stage in stages for kernel in stage.kernels]
        self._with_times = [x.name for x in self._kernels if x.schedule.kernel and x._stage.times_kernels]

    def __len__(self) -> int:
        return len(self._kernels)

    def __getitem__(self, key: int | str) -> KernelView:  # type: ignore[override]
        return kernel_named(key, self._kernels) if isinstance(key, str) else self._kernels[key]

    def measure(self, feeds: Feeds | None = None, seconds: float = 0.3) -> KernelsView:
        """Time them again, on these feeds or on made-up ones. Otherwise they are timed when a time is first wanted."""
        (call := self._profile(feeds))()
        runs, start, count = defaultdict[str, list[float]](list), time.perf_counter(), 0
        while (count := count + 1) <= 3 or time.perf_counter() - start < seconds:
            for timing in call():
                runs[timing.name].append(1e3 * timing.seconds)
        self._ms.update({name: statistics.median(runs[name]) for name in self._with_times})
        return self

    def _timed(self) -> dict[str, float]:
        if not self._ms and self._with_times:
            with contextlib.suppress(WorkbenchError):  # the code is still worth seeing, and `measure` says why not
                self.measure()
        return self._ms

    def _headline(self) -> str:
        return counted(len(self), "kernel") + (f", {sum(self._ms.values()):.3f} ms in all" if self._timed() else "")

    def _tables(self) -> list[Table | Listing]:
        rows = [
            (x.name, "-" if x.ms is None else f"{x.ms:.4f}", x.kind, x.schedule, len(x.nodes)) for x in self._kernels
        ]
        return [Table("Kernels, in running order", ["Name", "ms", "Kind", "Schedule", "Nodes"], rows)]
