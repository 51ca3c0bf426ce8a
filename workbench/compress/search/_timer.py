"""Timing the forms of a model on this machine."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workbench._progress import progress
from workbench._timing import beside, interleave
from workbench.compress.quantize._quantize import quantize
from workbench.graph._model import Model
from workbench.runtime._compile import compile
from workbench.runtime._examples import shapes_of
from workbench.runtime._feeds import Feeds
from workbench.runtime._function import Function

RACE_SECONDS, _PROFILE_SECONDS, _FEWEST_RUNS = 0.6, 0.3, 5


@dataclass(frozen=True)
class Timer:
    feeds: Feeds
    threads: int
    int8: Sequence[Feeds] = ()  # with these, a model is timed as it would run once it is quantised

    def compiled(self, model: Model) -> Function:
        return compile(model, shapes_of(self.feeds), threads=self.threads)

    def sketch(self, model: Model) -> Function:
        """As fast as the finished one would be, and made sooner."""
        return self.compiled(quantize(model, calibration=self.int8).model if self.int8 else model)

    def race(self, function: Function, against: Function, seconds: float = RACE_SECONDS) -> dict[str, Any]:
        calls = {own: functools.partial(each.run, self.feeds) for own, each in enumerate((function, against))}
        return beside(*interleave(calls, seconds).values())

    def by_node(self, functions: Sequence[Function]) -> list[dict[str, float]]:
        """The best seconds of each node's kernels, in runs that take turns."""
        best, start = [dict[str, float]() for _ in functions], time.perf_counter()
        for run in progress("Timing layers", range(50), unit=" runs"):
            if run >= _FEWEST_RUNS and time.perf_counter() - start > _PROFILE_SECONDS * len(functions):
                break
            for function, own in zip(functions, best, strict=True):
                function.run(self.feeds)  # so that the caches hold its weights
                took = dict[str, float]()
                for timing in function._profile(self.feeds):
                    took[timing.name] = took.get(timing.name, 0) + timing.seconds
                own |= {name: min(seconds, own.get(name, seconds)) for name, seconds in took.items()}
        return best
