"""A compiled model."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._display import Displayed, Table, counted
from workbench.constants._recipe import Recipe
from workbench.runtime._feeds import Feeds, Input, check_feeds


@dataclass(frozen=True)
class Choice:
    """How a layer's weight is stored and multiplied, and why."""

    sparse: bool
    zeros: float  # the share of its weights that are zero
    reason: str


@dataclass(frozen=True, repr=False)
class CompileReport(Displayed):
    target: str
    threads: int
    layers: Mapping[str, Choice]  # by node name
    fallbacks: Mapping[str, str]  # why each of these nodes runs in ONNX Runtime
    seconds: Mapping[str, float]  # for each step of compiling

    def _headline(self) -> str:
        sparse = sum(choice.sparse for choice in self.layers.values())
        return (
            f"{self.target}, {counted(self.threads, 'thread')}: {counted(len(self.layers), 'layer')}, {sparse} of them "
            f"sparse; {counted(len(self.fallbacks), 'fallback node')}; compiled in {sum(self.seconds.values()):.2f} s"
        )

    def _tables(self) -> list[Table]:
        layers = [(n, f"{c.zeros:.0%}", "sparse" if c.sparse else "dense", c.reason) for n, c in self.layers.items()]
        return [
            Table("Left to ONNX Runtime", ["Node", "Why"], list(self.fallbacks.items()), len(self.fallbacks) > 8),
            Table("Layers", ["Layer", "Zeros", "Kernel", "Why"], layers, folded=True),
        ]


@dataclass(frozen=True)
class Timing:
    name: str
    kernel: str
    seconds: float
    multiply_adds: int = 0  # those really done: a sparse kernel's skip the zeros
    bytes_touched: int = 0


class Stage(ABC):
    """Consecutive nodes that one engine runs."""

    name: str
    engine: str
    inputs: Sequence[str]

    @abstractmethod
    def collect(self) -> None:
        """Read the constants, and put them in the form that the code takes."""

    @abstractmethod
    def run(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values that later stages or the caller need, in arrays that nothing else holds."""

    def profile(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], list[Timing]]:
        start = time.perf_counter()
        results = self.run(values)
        return results, [Timing(self.name, self.engine, time.perf_counter() - start)]


class Function(Displayed):
    """A model compiled for fixed shapes. Get one from `wb.compile`. Several threads may call it."""

    report: CompileReport

    def __init__(
        self, inputs: Sequence[Input], outputs: Sequence[str], stages: Sequence[Stage], given: Mapping[str, Recipe]
    ) -> None:
        """`given` has the defaults of optional inputs, and the outputs that are constants."""
        self._inputs = {each.name: each for each in inputs}
        self._outputs = outputs
        self._stages = stages
        self._given = given
        self._given_arrays: dict[str, np.ndarray] = {}
        last_reader = {name: stage for stage in stages for name in stage.inputs if name not in outputs}
        self._dead_after = [[name for name in stage.inputs if last_reader.get(name) is stage] for stage in stages]

    @property
    def fallback_nodes(self) -> list[str]:
        """The names of the nodes left to ONNX Runtime. `report` says why."""
        return list(self.report.fallbacks)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """The outputs by name. The arrays are the caller's to keep."""
        return self._execute(feeds, None)

    def _collect(self) -> None:
        self._given_arrays = {name: recipe.evaluate() for name, recipe in self._given.items()}
        for stage in self._stages:
            stage.collect()

    def _profile(self, feeds: Feeds) -> list[Timing]:
        timings: list[Timing] = []
        self._execute(feeds, timings)
        return timings

    def _execute(self, feeds: Feeds, timings: list[Timing] | None) -> dict[str, Any]:
        if self._given_arrays and isinstance(feeds, Mapping):
            feeds = {name: array for name, array in self._given_arrays.items() if name in self._inputs} | dict(feeds)
        values = self._given_arrays | check_feeds(self._inputs, feeds)
        passed_through = {name: values[name].copy() for name in self._outputs if name in values}
        for stage, dead in zip(self._stages, self._dead_after, strict=True):
            if timings is None:
                values.update(stage.run(values))
            else:
                results, parts = stage.profile(values)
                values.update(results)
                timings.extend(parts)
            for name in dead:
                del values[name]
        return {name: passed_through.get(name, values[name]) for name in self._outputs}

    def _headline(self) -> str:
        return self.report._headline()

    def _tables(self) -> list[Table]:
        return self.report._tables()
