"""A compiled model, as its user holds it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench._display import Displayed, Table
from workbench._errors import WorkbenchError, listed
from workbench._files import StrPath, as_path
from workbench.backends._backend import Plan
from workbench.backends._packing import Read
from workbench.backends._schedule import Schedule
from workbench.backends._stage import Timing
from workbench.graph._model import Model
from workbench.graph._nodes import name_of
from workbench.graph._sizing import shape_of
from workbench.runtime._bundle import BundleView
from workbench.runtime._cache import Cache, takes_any_step
from workbench.runtime._code import Code
from workbench.runtime._collector import Collector, reader_for, weights_for
from workbench.runtime._examples import example_feeds
from workbench.runtime._feeds import Feeds, Shapes
from workbench.runtime._instance import Instance
from workbench.runtime._levels import KernelsView, ProgramView
from workbench.runtime._report import CompileReport
from workbench.runtime._rescheduling import rescheduled
from workbench.runtime._resizing import Resizer
from workbench.runtime._weights import Weights
from workbench.runtime.archive._archive import write_archive


class Function(Displayed):
    """A compiled model. Several threads may call it.

    Get one from `wb.compile`, `wb.compile_without_constants` or `wb.runtime.load`.
    """

    def __init__(self, code: Code, seconds: Mapping[str, float]) -> None:
        self._code = code
        self._instance: Instance | None = None
        self._ms: dict[str, float] = {}  # of its kernels, as last measured
        settings = code.settings
        self.report = CompileReport(
            target=settings.engine.description,
            threads=settings.threads,
            passes=code.source.passes,
            layers=dict(code.plan),
            layouts={name: choice for stage in code.stages for name, choice in stage.layouts.items()},
            fused=tuple(kernel for stage in code.stages for kernel in stage.kernels),
            transposes=tuple(name for stage in code.stages for name in stage.transposes),
            fallbacks=dict(code.fallbacks),
            seconds=seconds,
        )

    @property
    def fallback_nodes(self) -> list[str]:
        """The names of the nodes left to ONNX Runtime. `report` says why."""
        return list(self.report.fallbacks)

    @property
    def has_constants(self) -> bool:
        return self._instance is not None

    @functools.cached_property
    def program(self) -> ProgramView:
        """Its fused groups, and why each stopped."""
        return ProgramView(self._code.stages)

    @property
    def kernels(self) -> KernelsView:
        """Each one's nodes, schedule, code and time."""
        return KernelsView(self._code.stages, self._timed_call, self._ms)

    def with_schedules(self, schedules: Mapping[str, Schedule]) -> Function:
        """Another function, in which these kernels have these schedules. The two share what constants they can.

        A schedule with only a tile or a band keeps the kernel and the layout. An empty one is the compiler's own again.
        """
        start = time.perf_counter()
        code = rescheduled(self._code, schedules)
        function = Function(code, {"generate": time.perf_counter() - start})
        if self._instance:
            start = time.perf_counter()
            function._take(self._resizer.instance_of(code), self._resizer.spare, self.report.layers, start)
        return function

    @property
    def bundle(self) -> BundleView:
        """Its symbol table and memory plan, to look at. A symbolic batch is 1 there, and another symbolic size 32."""
        return self.bundle_for({})

    def bundle_for(self, shapes: Shapes) -> BundleView:
        """The same, for inputs of these shapes."""
        code, collected = self._code, self._instance.constants if self._instance else {}
        sizes = {packing: raw.nbytes for packing, raw in collected.items()}
        return code.bundle.view(code.source.label, sizes, code.symbols_for(shapes))

    def collect_constants(self, model: Model) -> None:
        """Take the weights of `model`, which has the graph that was compiled, by name. No code is generated.

        Call it again to swap in other weights. If it fails, the old ones stay in use.
        """
        start = time.perf_counter()
        weights = weights_for(self._code.source, model)
        self._collect(reader_for(self._code.source, model, weights), start, weights)

    def run(self, feeds: Feeds, *, on_device: bool = False) -> dict[str, Any]:
        """The outputs by name. The arrays are the caller's to keep.

        For sizes of a symbolic dimension that its code does not take, it first compiles again.

        With backend="cuda", a feed may be on the GPU, as anything that has DLPack's methods. `on_device` leaves the
        outputs there too, as PyTorch's tensors, and does not wait for them.
        """
        self._collected()
        if on_device and self._code.settings.backend != "cuda":
            raise WorkbenchError(f"on_device is for backend='cuda', not '{self._code.settings.backend}'.")
        return self._resizer.run(feeds, on_device)

    def cache(self) -> Cache:
        """For a decoder: an empty cache, whose `run` keeps each `present` as the next `past` without copying it."""
        instance = self._collected()
        return Cache(instance if takes_any_step(instance.code) else self._resizer.general() or instance)

    def save(self, path: StrPath, *, constants: bool | None = None) -> None:
        """Write it for `wb.runtime.load`, by default with its constants if it has them. No machine code is written."""
        if not isinstance(constants, bool | None):
            raise WorkbenchError(f"constants must be None, True or False, not {constants!r}.")
        with_constants = self.has_constants if constants is None else constants
        write_archive(as_path(path), self._code, self._collected().reader() if with_constants else None)

    def export(self, folder: StrPath, target: str | None = None, *, name: str = "model") -> list[Path]:
        """Write it for a C program: an object file, its header, the weights, and an example `main.c`.

        target: a processor, such as "cortex-a53" or "x86-64-v3". By default the code is this function's own.
        name:   of the files, and the start of each symbol.
        """
        from workbench.runtime.export._export import export  # loads LLVM

        self._collected()
        return export(as_path(folder), self._code, self._resizer.constants_for, target, name)

    def _collect(self, read: Read, start: float, weights: Weights | None = None) -> None:
        collector = Collector(self._code, read)
        instance = Instance(self._code, collector.in_one_block(), self._instance)
        spare = {name: np.array(weights[name].evaluate()) for name in self._code.source.sized_weights if weights}
        self._take(instance, spare, collector.layers, start)

    def _take(self, instance: Instance, spare: Mapping[str, np.ndarray], layers: Plan, start: float) -> None:
        self._resizer = Resizer(instance, spare)
        self._ms.clear()
        seconds = {**self.report.seconds, "collect": time.perf_counter() - start}
        self._instance, self.report = instance, replace(self.report, layers=layers, seconds=seconds)

    def _collected(self) -> Instance:
        if self._instance is None:
            waiting = f", such as {listed(weights, 3)}" if (weights := self._code.source.weights) else ""
            raise WorkbenchError(f"The function has no constants yet{waiting}. Call collect_constants(model) first.")
        return self._instance

    def _profile(self, feeds: Feeds) -> list[Timing]:
        timings: list[Timing] = []
        self._collected().run(feeds, timings)
        return timings

    def _warm_profile(self, feeds: Feeds) -> list[Timing]:
        """Making the timings of one call takes the caches, which would slow the next by a fifth."""
        self._collected().run(feeds)
        return self._profile(feeds)

    def _timed_call(self, feeds: Feeds | None) -> Callable[[], list[Timing]]:
        self._collected()
        if feeds is not None:
            return functools.partial(self._warm_profile, feeds)
        known = {name_of(value): shape_of(value) for value in self._code.source.model.graph.inputs}
        shapes = {name: [n if isinstance(n, int) else None for n in x] for name, x in known.items() if x is not None}
        return functools.partial(self._warm_profile, example_feeds(Model(self._code.source.model, ""), shapes))

    def _headline(self) -> str:
        return self.report._headline()

    def _tables(self) -> list[Table]:
        return self.report._tables()
