"""Whether a model is within the budget, on samples that it was not made from."""

from __future__ import annotations

import math
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from workbench._dataset import Dataset, check_scores
from workbench._drift import Outputs, answers
from workbench._errors import WorkbenchError, check_choice, is_share
from workbench._progress import progress
from workbench.compress._augment import is_pictures, zoomed
from workbench.compress._outputs import comparison_for, vectors
from workbench.compress._pool import Pool, digest
from workbench.compress.search._interval import Interval, of_amounts, of_events
from workbench.graph._nodes import name_of
from workbench.runtime._feeds import Feeds

Run = Callable[[Feeds], Outputs]
Compare = str | Mapping[str, str] | None
COMPARISONS = ("top", "cosine", "equal")
_VIEWS, _VIEWS_EACH, _LEAST_ZOOMED = 2000, 4, 0.9
_FEWEST = 200  # samples
_LIKELIEST = 32  # answers whose probabilities are kept
_MOST_BYTES = 2**29  # of embeddings


@dataclass(frozen=True)
class Budget:
    agreement: float | None
    accuracy_loss: float | None

    def __post_init__(self) -> None:
        given = [each for each in (self.agreement, self.accuracy_loss) if each is not None]
        if not given or not all(map(is_share, given)):
            raise WorkbenchError("Give a budget from 0 to 1: agreement=0.95, or accuracy_loss=0.01 for one point.")


@dataclass(frozen=True)
class Verdict:
    agreement: Interval  # of the output that agrees least
    loss: Interval | None  # of top-1 accuracy, as estimated without labels
    accuracy: float | None  # by the labels
    harm: float  # as a share of the budget. Those of several changes roughly add up
    strain: float  # the same, at the far end of its interval

    @property
    def within(self) -> bool:
        return self.strain <= 1


class _Expected(NamedTuple):
    """Of the original, on one sample."""

    answers: dict[str, np.ndarray]
    tops: np.ndarray  # of the scores, as [view, row]
    likeliest: np.ndarray  # answers over all the views, as [row, place]
    probabilities: np.ndarray


class Judge:
    def __init__(
        self, graph: ir.Graph, original: Run, held: Pool, budget: Budget, compare: Compare, seconds: float = math.inf
    ) -> None:
        """It goes by as many of the samples as the original runs in so many seconds."""
        self._budget, outputs, first = budget, original(held[0]), list(held[0].values())
        runs = min(_VIEWS, seconds / timeit.timeit(lambda: original(held[0]), number=1))  # samples come before views
        self.comparisons = _comparisons(graph, outputs, compare)
        self._scores = next((name for name, kind in self.comparisons.items() if kind == "top"), None)
        if budget.accuracy_loss is not None and self._scores is None:
            raise WorkbenchError("accuracy_loss is for a model that gives scores. For this one, give agreement=.")
        has_views = budget.accuracy_loss is not None and len(first) == 1 and is_pictures(first[0])
        self._views = int(np.clip(runs // len(held), 1, _VIEWS_EACH)) if has_views else 1
        self._labels = held.labels if self._scores else None
        if self._labels is not None and self._scores and isinstance(held.source, Dataset):
            check_scores(self._scores, np.size(outputs[self._scores]), held.source)
        self.held, self.digests, self._expected = held, set[bytes](), list[_Expected]()
        room, until = _MOST_BYTES, time.monotonic() + seconds
        for index in progress("Running the original", range(len(held)), unit=" samples"):
            self.digests.add(digest(held[index]))
            self._expected.append(self._expect([original(view) for view in self._views_of(index)]))
            room -= sum(each.nbytes for each in self._expected[-1].answers.values())
            if room < 0 or (index + 1 >= _FEWEST and time.monotonic() > until):
                break
        self.held = held[: len(self._expected)]
        self._right = None if self._labels is None else self._is_right([each.tops for each in self._expected])

    def of_the_original(self) -> Verdict:
        accuracy = None if self._right is None else float(self._right.mean())
        return Verdict(Interval(1, 1, 1), Interval(0, 0, 0) if self._scores else None, accuracy, 0, 0)

    def verdict(self, run: Run) -> Verdict:
        differences, tops = {name: list[float]() for name in self.comparisons}, []
        for index, expected in enumerate(progress("Scoring", self._expected, unit=" samples")):
            outputs = [run(view) for view in self._views_of(index)]
            for name, kind in self.comparisons.items():
                differences[name].append(_difference(kind, _answers(kind, outputs[0][name]), expected.answers[name]))
            tops.append(self._tops(outputs))
        apart = {
            name: (of_amounts if self.comparisons[name] == "cosine" else of_events)(np.array(own))
            for name, own in differences.items()
        }
        worst = max(apart, key=lambda name: apart[name].high)
        loss = of_events(np.array(list(map(_expected_loss, tops, self._expected)))) if self._scores else None
        right, shares = None if self._right is None else self._is_right(tops), []
        if self._budget.agreement is not None:
            # Answers change in proportion to an error's size, and it is the squares of errors that add up.
            power = 1 if self.comparisons[worst] == "cosine" else 2
            shares.append([_share(each, 1 - self._budget.agreement) ** power for each in apart[worst][1:]])
        if loss and (allowed := self._budget.accuracy_loss) is not None:
            most = loss.high
            if right is not None and self._right is not None:  # few labels cannot prove much, but they can object
                counted = of_events(self._right - right)
                most = min(counted.high, max(loss.high, counted.value))
            shares.append([_share(min(loss.value, most), allowed), _share(most, allowed)])
        harm, strain = np.max(shares, axis=0).tolist()
        return Verdict(apart[worst].from_one(), loss, None if right is None else float(right.mean()), harm, strain)

    def _views_of(self, index: int) -> Iterator[Feeds]:
        yield (feeds := self.held[index])
        for view in range(1, self._views):
            rng = np.random.default_rng([index, view])
            yield {name: zoomed(x, rng, _LEAST_ZOOMED) for name, x in feeds.items()}

    def _tops(self, outputs: list[Outputs]) -> np.ndarray:
        return np.stack([_answers("top", x[self._scores]) for x in outputs]) if self._scores else np.empty((1, 0), int)

    def _expect(self, outputs: list[Outputs]) -> _Expected:
        answers = {name: _answers(kind, outputs[0][name]) for name, kind in self.comparisons.items()}
        chances = np.mean([_probabilities(x[self._scores]) for x in outputs], 0) if self._scores else np.empty((1, 0))
        likeliest = np.argsort(-chances, axis=1, kind="stable")[:, :_LIKELIEST].copy()
        return _Expected(answers, self._tops(outputs), likeliest, np.take_along_axis(chances, likeliest, 1))

    def _is_right(self, tops: list[np.ndarray]) -> np.ndarray:
        assert self._labels is not None
        return np.array([own[0, 0] == label for own, label in zip(tops, self._labels, strict=False)], float)


def _comparisons(graph: ir.Graph, outputs: Outputs, given: Compare) -> dict[str, str]:
    values = {name_of(value): value for value in graph.outputs}
    if given is None:
        found = {name: comparison_for(value, np.asarray(outputs[name])) for name, value in answers(values).items()}
        if unknown := [name for name, kind in found.items() if kind is None]:
            raise WorkbenchError(
                f"The output '{unknown[0]}' is not plainly scores or an embedding. Say how each output that matters is "
                f"judged, as in compare={{'{unknown[0]}': 'cosine'}}, by its 'top' answer, by 'cosine' or as 'equal'."
            )
        return {name: kind for name, kind in found.items() if kind}
    chosen = dict(given) if isinstance(given, Mapping) and given else dict.fromkeys(answers(values), given)
    for name, kind in chosen.items():
        check_choice("output", name, values)
        check_choice("comparison", kind, COMPARISONS)
        if kind != "equal" and vectors(np.asarray(outputs[name])).shape[1] < 2:
            raise WorkbenchError(f"A budget compares along the last axis, and '{name}' has no two scores there.")
    return {name: str(kind) for name, kind in chosen.items()}


def _answers(kind: str, output: np.ndarray) -> np.ndarray:
    if kind == "equal":
        return np.array(output)
    rows = vectors(np.asarray(output))
    if kind == "top":
        return np.where(np.isnan(rows).any(1), -1, rows.argmax(1))
    rows = rows.astype(np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


def _difference(kind: str, got: np.ndarray, expected: np.ndarray) -> float:
    """From 0 to 1."""
    if got.shape != expected.shape or not got.size:
        return float(got.shape != expected.shape)
    if kind != "cosine":
        return float(np.mean(got != expected))
    return float(np.nan_to_num(np.square(got - expected).sum(1) / 2, nan=1).clip(0, 1).mean())  # 1 less the cosine


def _probabilities(scores: np.ndarray) -> np.ndarray:
    from scipy.special import softmax

    rows = np.nan_to_num(vectors(np.asarray(scores)).astype(np.float32))
    return rows if rows.min(initial=0) >= 0 and np.allclose(rows.sum(1), 1, atol=1e-2) else softmax(rows, axis=1)


def _expected_loss(tops: np.ndarray, expected: _Expected) -> float:
    """Where two answers differ, one is taken to be right, by the odds that the original gives them.

    Those are its odds over all the views. On one view they would favour whatever chance made it say there.
    """
    if tops.shape != expected.tops.shape or not tops.size:
        return float(tops.shape != expected.tops.shape)
    old, new = (((x[..., None] == expected.likeliest) * expected.probabilities).sum(2) for x in (expected.tops, tops))
    return float(np.mean((old - new) / np.maximum(old + new, 1e-30)))


def _share(amount: float, allowed: float) -> float:
    return max(amount, 0) / max(allowed, 1e-9)
