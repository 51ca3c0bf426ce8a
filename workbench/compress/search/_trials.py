"""The models that a search has tried: each is compiled, judged and timed, and the best so far is always at hand."""

from __future__ import annotations

import functools
import math
import time
from dataclasses import dataclass, replace

from workbench._drift import Outputs
from workbench._sampling import bytes_of
from workbench.compress._pool import Pool
from workbench.compress._samples import THREADS
from workbench.compress.search._judge import Budget, Compare, Judge, Run, Verdict
from workbench.compress.search._report import Form, Trial
from workbench.compress.search._timer import RACE_SECONDS, Timer
from workbench.graph._model import Model
from workbench.graph._session import open_session
from workbench.runtime._examples import shapes_of
from workbench.runtime._feeds import Feeds
from workbench.runtime._function import Function

_LOOKED_AT = 33  # samples, of which the one of middle size is timed
_LEAST_GAIN = 1.02  # less may be noise
_RACING, _LONGEST_RACE = 0.2, 2.5  # as a share of the time that judging took, and in seconds


@dataclass(frozen=True)
class Tried:
    index: int
    form: Form
    verdict: Verdict
    speedup: float


class Trials:
    def __init__(
        self, original: Model, held: Pool, budget: Budget, compare: Compare, threads: int, seconds: float = math.inf
    ) -> None:
        """Judging one is to take about so many `seconds` at most."""
        self.began, some = time.monotonic(), sorted(held[:_LOOKED_AT], key=bytes_of)
        self.timer = Timer(some[len(some) // 2], threads)
        self._fastest = self.timer.compiled(original)  # of those within the budget
        run = self._runner(original, self._fastest)
        self.judge = Judge(original._ir.graph, run, held, budget, compare, seconds)
        # The last candidates differ by a few percent, which a short race cannot tell.
        self._racing = min(max(_RACING * (time.monotonic() - self.began), RACE_SECONDS), _LONGEST_RACE)
        self.all, self._harms = list[Trial](), list[float]()
        self.best = self._note(original, Form(), self.judge.of_the_original(), self._fastest)

    def add(self, model: Model, form: Form) -> Tried:
        function = self.timer.compiled(model)
        tried = self._note(model, form, self.judge.verdict(self._runner(model, function)), function)
        if tried.verdict.within and tried.speedup > max(self.best.speedup, _LEAST_GAIN):
            self.best, self._fastest = tried, function
        for index, (trial, harm) in enumerate(zip(self.all, self._harms, strict=True)):
            is_beaten = any(
                x.speedup > trial.speedup and own <= harm for x, own in zip(self.all, self._harms, strict=True)
            )
            if is_beaten and index not in (0, self.best.index, tried.index):
                self.all[index] = replace(trial, _model=None)
        return tried

    def model_of(self, tried: Tried) -> Model:
        """Of the best one, or of the last."""
        model = self.all[tried.index]._model
        assert model is not None
        return model

    def _note(self, model: Model, form: Form, verdict: Verdict, function: Function) -> Tried:
        # A busy neighbour slows floats and integers differently, so it races the one that it has to beat.
        race = self.timer.race(function, self._fastest, self._racing)
        speedup = 1.0 if function is self._fastest else self.best.speedup * race["speedup"]
        seconds = time.monotonic() - self.began
        scores = verdict.agreement, verdict.loss, verdict.accuracy, verdict.within
        self._harms[len(self.all) :] = [verdict.harm]
        ms = self.all[0].median_ms / speedup if self.all else race["median_ms"]
        self.all.append(Trial(form, ms, speedup, *scores, seconds, model))
        return Tried(len(self.all) - 1, form, verdict, speedup)

    def _runner(self, model: Model, function: Function) -> Run:
        """Compiling for every length of a text would take longer than ONNX Runtime does."""
        session = functools.cache(lambda: open_session(model, threads=THREADS, optimized=False, spin=False))

        def run(feeds: Feeds) -> Outputs:
            return (function if shapes_of(feeds) == shapes_of(self.timer.feeds) else session()).run(feeds)

        return run
