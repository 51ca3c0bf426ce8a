"""`prune_within`: the search of `accelerate`, for one pattern of pruning and nothing else."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from workbench._errors import WorkbenchError, check_count
from workbench.compress._pool import Pool
from workbench.compress._samples import Samples
from workbench.compress.prune._patterns import UNSTRUCTURED, Pattern
from workbench.compress.prune._pruning import prepared
from workbench.compress.prune._report import Candidate, PruneReport
from workbench.compress.search._judge import Budget
from workbench.compress.search._ladder import Ladder, Rung
from workbench.compress.search._report import Form
from workbench.compress.search._trials import Trials
from workbench.compress.search._trims import trim_for
from workbench.graph._model import Model, Result, check_model
from workbench.graph._nodes import name_of
from workbench.passes._purposes import REFITTING
from workbench.passes._registry import Options
from workbench.runtime._code import MOST_THREADS
from workbench.runtime._feeds import Feeds

_PRICE = 10  # a first guess, by which a drift of a third uses up the budget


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
    accuracy_loss: the most top-1 accuracy to lose, such as 0.01 for a point. Without labels it is estimated.
    tries:         the most sparsities to try.
    passes, disable, options: the passes to run before pruning, as for `optimize`. They are not for compiling.
    """
    check_model(model)
    budget = Budget(agreement, accuracy_loss)
    if (shape := Pattern.named(pattern)).among:
        raise WorkbenchError(f"The pattern '{pattern}' has one sparsity, so there is nothing to choose. Use wb.prune.")
    tries, threads = check_count("tries", tries, 12), check_count("threads", threads, MOST_THREADS)
    chosen, graph = REFITTING.choose(passes, disable, options), model._ir.graph
    held = Pool(graph, validation, "validation", whole=True)
    trials = Trials(model, held, budget, {name_of(graph.outputs[0]): "top"}, threads)
    dense, ran = prepared(model, chosen)
    trim = trim_for(shape, dense, ran, Samples(dense._ir, calibration), layers, trials.timer)
    results = [trim.result((0,) * len(trim.dials))]

    def attempt(rung: Rung) -> float:
        results.append(trim.result(rung.step.settings[0]))
        return trials.add(results[-1].model, Form()).verdict.strain

    Ladder({trim: _PRICE}, {None: (0, 1)}, trials.timer.feeds).climb(attempt, 0, tries)
    candidates = [
        Candidate(result.report.sparsity, each.median_ms, each.agreement.value, each.accuracy, each.within)
        for result, each in zip(results, trials.all, strict=True)
    ]
    best = results[trials.best.index]
    return Result(best.model, replace(best.report, candidates=tuple(sorted(candidates, key=lambda c: c.sparsity))))
