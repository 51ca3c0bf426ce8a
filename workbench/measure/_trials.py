"""Holding one model to another's results: on enough feeds to show a difference, and saying what those left untried."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench._drift import Outputs
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.graph._model import Model
from workbench.graph._nodes import dims_of, name_of
from workbench.measure import _variations
from workbench.measure._branches import Traced
from workbench.measure._engines import open_reference
from workbench.measure._quality import compare, leeway
from workbench.runtime._examples import example_feeds
from workbench.runtime._feeds import Feeds, Shapes

GivenFeeds = Feeds | Sequence[Feeds]
_MOST_NAMED = 3


@dataclass(frozen=True)
class Trial:
    words: str  # how its feeds differ from the first
    feeds: Feeds
    expected: Outputs


@dataclass(frozen=True)
class Verdict:
    results: list[tuple[Trial, Outputs]]
    not_run: str | None
    is_whole: bool | None  # None if made-up feeds left a part untried. Given ones answer for the parts that they reach

    def worst(self, names: Iterable[str] | None = None) -> tuple[Trial, Outputs, dict[str, Any]]:
        """The trial on which these outputs, or all, are furthest from the expected, and how they compare."""
        names = list(self.results[0][0].expected if names is None else names)
        compared = [(each, got, compare(got, {n: each.expected[n] for n in names})) for each, got in self.results]
        return max(compared, key=lambda x: (not x[2]["agrees"], math.inf if x[2]["error"] is None else x[2]["error"]))


class Trials:
    """The reference results of a model: on the feeds that are given, or else on several that are made up."""

    def __init__(self, model: Model, shapes: Shapes | None = None, feeds: GivenFeeds | None = None) -> None:
        self._model, self._made_up = model, feeds is None
        self.trials, self._filled = list[Trial](), set[str]()
        given = [example_feeds(model, shapes)] if feeds is None else several(feeds)
        runner, self._first = _Runner(model, given[0]), given[0]
        if feeds is None:
            self._make_up(runner, shapes)
        for number, own in enumerate([] if feeds is None else given, 1):
            self._keep(Trial(f"the feeds numbered {number}" * (len(given) > 1), own, runner.run(own)))
        self._untried = self._left(runner)
        self._branches = {each.name for each in runner.traced.branches}

    def judge(self, other: Model) -> Verdict:
        trials, runner = list(self.trials), _Runner(other, self._first)
        if self._made_up and (rows := list(_variations.of_changed_rows(self._model, other, self._first))):
            own = open_reference(self._model, self._first)
            for words, replaced in rows:
                with contextlib.suppress(WorkbenchError):
                    trials.append(Trial(words, feeds := {**self._first, **replaced}, own.run(feeds)))
        results = []
        for trial in progress("Comparing", trials):
            try:
                results.append((trial, runner.run(trial.feeds)))
            except WorkbenchError as error:
                raise WorkbenchError(f"With {trial.words}: {error}" if trial.words else str(error)) from error
        added = [f"{name} was not run" for name in runner.missed() if name not in self._branches]
        not_run = _sentence([*self._untried, *added])
        return Verdict(results, not_run, None if not_run and self._made_up else True)

    def is_matched(self, trial: Trial, got: Outputs) -> bool:
        """Unlike `compare`, it allows for what rounding does to quantised activations."""
        return compare(got, trial.expected, self._leeway)["agrees"]

    @functools.cached_property
    def _leeway(self) -> Mapping[str, float]:
        return leeway(self._model, self.trials[0].feeds, self.trials[0].expected)

    def _make_up(self, runner: _Runner, shapes: Shapes | None) -> None:
        failures = []

        def attempt(words: str, replaced: Feeds, only_if_new: bool) -> None:
            seen = len(runner.ran) + len(self._filled)
            try:
                trial = Trial(words, feeds := {**self._first, **replaced}, runner.run(feeds))
            except WorkbenchError as error:
                failures.append(error)
                return
            is_new = len(runner.ran) + len(self._filled | _filled(trial.expected)) > seen
            # Values that make the model overflow are not ones that it is meant for.
            is_sound = not self.trials or _is_finite(trial.expected) or not _is_finite(self.trials[0].expected)
            if is_new or (is_sound and not only_if_new):
                self._keep(trial)

        for words, replaced in progress("Running", [("", {}), *_variations.of_values(self._model, self._first)]):
            attempt(words, replaced, only_if_new=False)
        others = _variations.of_last_resort(self._model, shapes, self._first)
        for words, replaced in progress("Trying branches", others):
            if not self.trials or not self._left(runner):
                break
            attempt(words, replaced, only_if_new=True)
        if not self.trials:
            raise WorkbenchError(f"{failures[0]} Those inputs were made up, so give feeds=.") from failures[0]

    def _keep(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._filled |= _filled(trial.expected)

    def _left(self, runner: _Runner) -> list[str]:
        outputs = [name_of(value) for value in self._model._ir.graph.outputs if 0 not in (dims_of(value) or ())]
        hollow = [f"the output '{name}' was empty or NaN" for name in outputs if name not in self._filled]
        return [f"{name} was not run" for name in runner.missed()] + hollow


def several(feeds: GivenFeeds) -> list[Feeds]:
    given = list(feeds) if isinstance(feeds, list | tuple) else [feeds]
    if not given or not all(isinstance(each, Mapping) for each in given):
        raise WorkbenchError("feeds is a dict of arrays by input name, or a list of such dicts.")
    return given  # type: ignore[return-value]


class _Runner:
    """The reference engine. It notes the branches that have run."""

    def __init__(self, model: Model, feeds: Feeds) -> None:
        self.traced, self.ran = Traced(model), set[int]()
        self._engine = open_reference(self.traced.model, feeds)

    def run(self, feeds: Feeds) -> Outputs:
        outputs = self._engine.run(feeds)
        if self.traced.output:
            self.ran.update(np.flatnonzero(outputs.pop(self.traced.output)).tolist())
        return outputs

    def missed(self) -> list[str]:
        return self.traced.missed(self.ran)


def _sentence(untried: list[str]) -> str | None:
    if not untried:
        return None
    text = "; ".join(untried[:_MOST_NAMED]) + f"; and {len(untried) - _MOST_NAMED:,} more" * (
        len(untried) > _MOST_NAMED
    )
    return f"{text[0].upper()}{text[1:]}. Give feeds= that reach there."


def _floats(output: Any) -> bool:
    return isinstance(output, np.ndarray) and output.dtype.kind == "f"


def _filled(outputs: Outputs) -> set[str]:
    """Those in which there is something to compare."""
    return {name for name, x in outputs.items() if (not np.isnan(x).all() if _floats(x) else getattr(x, "size", 1))}


def _is_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(x).all() for x in outputs.values() if _floats(x))
