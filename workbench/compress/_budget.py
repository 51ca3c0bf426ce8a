"""The fastest pruned model that is still good enough."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from workbench._dataset import Dataset, check_scores, labels_of
from workbench._errors import WorkbenchError, check_count, is_share
from workbench._progress import progress
from workbench._sampling import MOST_STREAMED, bytes_of
from workbench._timing import interleave
from workbench.compress.prune._patterns import UNSTRUCTURED, Pattern
from workbench.compress.prune._reconstruct import Reconstruction
from workbench.compress.prune._report import Candidate, PruneReport
from workbench.graph._model import Model, Result, check_model
from workbench.passes._purposes import REFITTING
from workbench.passes._registry import Options
from workbench.runtime._code import MOST_THREADS
from workbench.runtime._compile import compile
from workbench.runtime._examples import shapes_of
from workbench.runtime._feeds import Feeds
from workbench.runtime._function import Function

_RANGE = 0.3, 1.0  # of the search. With fewer zeros no kernel is faster
_SECONDS = 0.5  # of timing, for each candidate
_MOST_BYTES = 2**32  # of validation that comes as a stream


def prune_within(
    model: Model,
    calibration: Iterable[Feeds],
    validation: Iterable[Feeds],
    *,
    agreement: float | None = None,
    accuracy_loss: float | None = None,
    pattern: str = UNSTRUCTURED,
    layers: Iterable[str] | None = None,
    threads: int = 1,
    tries: int = 4,
    passes: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    options: Options | None = None,
) -> Result[PruneReport]:
    """Prune by reconstruction at several sparsities, and give the model within the budget that measures fastest here.

    That is the dense one if no other is both. Give one budget, or both:

    agreement:     the least share of `validation` on which the top answer must be the dense model's, such as 0.95.
    accuracy_loss: the most top-1 accuracy to lose, such as 0.01 for a point. `validation` must then have labels.
    tries:         how many sparsities to try, by bisection.
    passes, disable, options: the passes to run before pruning, as for `optimize`. They are not for compiling.
    """
    check_model(model)
    budgets = [each for each in (agreement, accuracy_loss) if each is not None]
    if not budgets or not all(map(is_share, budgets)):
        raise WorkbenchError("Give a budget from 0 to 1: agreement=0.95, or accuracy_loss=0.01 for one point.")
    if (shape := Pattern.named(pattern)).among:
        raise WorkbenchError(f"The pattern '{pattern}' has one sparsity, so there is nothing to choose. Use wb.prune.")
    tries, threads = check_count("tries", tries, 12), check_count("threads", threads, MOST_THREADS)
    labels = labels_of(validation) if accuracy_loss is not None else getattr(validation, "labels", None)
    if not isinstance(validation, Dataset | Sequence):
        validation = _listed(validation) if isinstance(validation, Iterable) else []
    if not isinstance(first := next(iter(validation), None), Mapping):
        raise WorkbenchError("validation is an iterable of feeds, such as a dataset, with at least one in it.")
    chosen = REFITTING.choose(passes, disable, options)
    expected = _answers(compile(model, shapes_of(first), threads=threads), validation)
    reconstruction = Reconstruction(model, chosen, calibration, layers, "speed", shape)

    def attempt(share: float) -> tuple[Result[PruneReport], Function, Candidate]:
        result = reconstruction.prune(share)
        function = compile(result.model, shapes_of(first), threads=threads)
        answers = _answers(function, validation) if share else expected
        same, right = float(np.mean(answers == expected)), None if labels is None else float(np.mean(answers == labels))
        lost = 0 if labels is None else np.mean(expected == labels) - (right or 0)
        within = same >= (agreement or 0) and (accuracy_loss is None or lost <= accuracy_loss + 1e-9)
        return result, function, Candidate(result.report.sparsity, 0, same, right, bool(within))

    attempts, (low, high) = [attempt(0)], _RANGE
    for _ in progress("Searching", range(tries)):
        attempts.append(attempt(middle := (low + high) / 2))
        low, high = (middle, high) if attempts[-1][2].within else (low, middle)
    calls = {index: functools.partial(function.run, first) for index, (_, function, _) in enumerate(attempts)}
    times = [1e3 * float(np.median(np.concatenate(own))) for own in interleave(calls, _SECONDS * len(calls)).values()]
    candidates = [replace(each, median_ms=ms) for (_, _, each), ms in zip(attempts, times, strict=True)]
    # A model with no sparse layer runs the dense one's code, and only noise could put it ahead.
    eligible = [
        index
        for index, (_, function, each) in enumerate(attempts)
        if each.within and (index == 0 or any(choice.sparse for choice in function.report.layers.values()))
    ]
    best = attempts[min(eligible, key=times.__getitem__)][0]
    return Result(best.model, replace(best.report, candidates=tuple(sorted(candidates, key=lambda c: c.sparsity))))


def _listed(stream: Iterable[Feeds]) -> list[Feeds]:
    """All of it, since the budget is to hold on all. Copies, since a generator may fill the same array again."""
    kept, room = [], _MOST_BYTES
    for feeds in progress("Reading samples", stream):
        kept.append(copy.deepcopy(feeds))
        if (room := room - bytes_of(feeds)) < 0 or len(kept) > MOST_STREAMED:
            raise WorkbenchError(f"validation has not ended after {len(kept):,} samples. Give a list or a dataset.")
    return kept


def _answers(function: Function, validation: Iterable[Feeds]) -> np.ndarray:
    """The top one along the last axis of the first output."""
    answers = []
    for feeds in progress("Scoring", validation):
        name, scores = next(iter(function.run(feeds).items()))
        if isinstance(validation, Dataset) and validation.labels is not None:
            check_scores(name, np.size(scores), validation)
        while np.ndim(scores) > 2 and scores.shape[-1] == 1:  # as a pool leaves them
            scores = scores[..., 0]
        if np.ndim(scores) == 0 or scores.shape[-1] < 2:
            raise WorkbenchError(f"A budget compares top answers, and '{name}' has no two scores on its last axis.")
        answers.append(np.ravel(np.argmax(scores, -1)))
    return np.concatenate(answers)
