"""`accelerate`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable

from workbench._errors import WorkbenchError, check_choices, check_count, check_positive
from workbench._progress import OutOfTime, time_limit
from workbench.compress._pool import Pool
from workbench.compress.prune._prunable import expose_weights
from workbench.compress.prune._pruning import prepared
from workbench.compress.search._judge import Budget, Compare
from workbench.compress.search._report import AccelerateReport
from workbench.compress.search._search import WAYS, Search
from workbench.compress.search._trials import Trials
from workbench.graph._model import Model, Result, check_model
from workbench.passes._purposes import QUANTISING
from workbench.runtime._code import MOST_THREADS
from workbench.runtime._feeds import Feeds

_HELD, _MOST_HELD = 0.4, 2000  # of the calibration samples
_JUDGING = 0.025  # the share of the time that one candidate may take


def accelerate(
    model: Model,
    calibration: Iterable[Feeds],
    validation: Iterable[Feeds] | None = None,
    agreement: float | None = None,
    accuracy_loss: float | None = None,
    minutes: float = 10,
    threads: int = 1,
    *,
    ways: Iterable[str] = WAYS,
    compare: Compare = None,
) -> Result[AccelerateReport]:
    """The fastest form of the model on this machine that is within a budget. At worst, that is the model itself.

    Stopping it with Ctrl-C gives the best so far.

    calibration:   feeds to learn from. They need no labels.
    validation:    other feeds, to judge on. By default two fifths of `calibration` are held out for that.
    agreement:     the least share of samples on which the top answer must be the original's, such as 0.95.
                   For embeddings, the least mean cosine.
    accuracy_loss: the most top-1 accuracy to lose, such as 0.02 for two points. Without labels it is estimated.
    minutes:       how long to search and distil for.
    threads:       those that the result is to run on.
    ways:          of "int8", "picture", "channels", "zeros" and "distillation".
    compare:       "top", "cosine" or "equal", or one for each output that matters. By default the graph tells.
    """
    began = time.monotonic()
    check_model(model)
    budget, seconds = Budget(agreement, accuracy_loss), 60 * check_positive("minutes", minutes)
    threads, chosen = check_count("threads", threads, MOST_THREADS), check_choices("way", ways, WAYS)
    pool = Pool(model._ir.graph, calibration, "calibration")
    if validation is not None:
        held = Pool(model._ir.graph, validation, "validation")
    elif count := min(round(_HELD * len(pool)), _MOST_HELD):
        held, pool = pool[:count], pool[count:]
    else:
        raise WorkbenchError("calibration has one sample, so none can be held out. Give more, or validation=.")
    trials, stopped, search = Trials(model, held, budget, compare, threads, _JUDGING * seconds), False, None
    pool = pool.without(trials.judge.digests)
    try:
        with contextlib.suppress(OutOfTime), time_limit(began + seconds - time.monotonic()):
            optimised, _ = prepared(model, QUANTISING.choose())
            expose_weights(copy := optimised.to_ir())
            (search := Search(trials, Model(copy, model._label), pool, chosen, began + seconds)).run()
    except KeyboardInterrupt:
        stopped = True
    report = AccelerateReport(
        candidates=tuple(trials.all),
        chosen=trials.best.index,
        agreement=agreement,
        accuracy_loss=accuracy_loss,
        compared=trials.judge.comparisons,
        samples=len(trials.judge.held),
        threads=threads,
        seconds=time.monotonic() - began,
        stopped=stopped,
        left_out=search.left_out if search else {},
    )
    return Result(trials.model_of(trials.best), report)
