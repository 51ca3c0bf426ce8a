"""How well a language model predicts texts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from workbench._drift import Outputs
from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.compress._samples import THREADS
from workbench.graph._language import IDS, LOGITS, MASK
from workbench.graph._model import Model
from workbench.graph._session import open_session
from workbench.runtime._feeds import Feeds, copy_feeds
from workbench.runtime._function import Function


def perplexity(subject: Model | Function, feeds: Iterable[Feeds]) -> float:
    """Of a causal language model, on feeds such as `wb.zoo.texts` gives. Lower is better.

    It is e to the mean loss of each token that follows another in its row. Padding is left out, and all tokens
    weigh the same. A model is run in ONNX Runtime, without its optimisations.
    """
    if isinstance(feeds, Mapping | str | np.ndarray) or not isinstance(feeds, Iterable):
        raise WorkbenchError(f"feeds is an iterable of feeds, as from wb.zoo.texts, not a {type(feeds).__name__}.")
    run, total, count = _runner(subject), 0.0, 0
    for number, each in enumerate(progress("Scoring", feeds, unit=" texts"), 1):
        try:
            losses = _losses(run, each)
        except WorkbenchError as error:
            raise WorkbenchError(f"Cannot score the feeds numbered {number}. {error}") from error
        total, count = total + sum(losses), count + len(losses)
    if not count:
        raise WorkbenchError("There is nothing to predict: feeds has no text of two tokens or more.")
    with np.errstate(over="ignore"):
        return float(np.exp(total / count))


def _runner(subject: Model | Function) -> Callable[[Feeds], Outputs]:
    if isinstance(subject, Function):
        return subject.run
    if not isinstance(subject, Model):
        raise WorkbenchError(f"Perplexity is of a wb.Model or a compiled function, not a {type(subject).__name__}.")
    session = open_session(subject, threads=THREADS, optimized=False, spin=False, lean=True)
    return lambda feeds: session.run(copy_feeds(subject._ir.graph, feeds))


def _losses(run: Callable[[Feeds], Outputs], feeds: Feeds) -> list[float]:
    if not isinstance(feeds, Mapping) or IDS not in feeds:
        raise WorkbenchError(f"They must be a dict of arrays with '{IDS}' in it, as from wb.zoo.texts.")
    outputs = run(feeds)
    name = LOGITS if LOGITS in outputs else next(iter(outputs))
    ids, logits = np.asarray(feeds[IDS]), np.asarray(outputs[name])
    if ids.ndim != 2 or logits.shape[:-1] != ids.shape or ids.max(initial=0) >= logits.shape[-1]:
        raise WorkbenchError(
            f"'{name}' has shape {logits.shape}, which is not a score for each word of the vocabulary "
            f"at each place of '{IDS}', {ids.shape}."
        )
    mask = np.asarray(feeds.get(MASK, np.ones_like(ids)))
    if mask.ndim != 2 or len(mask) != len(ids) or mask.shape[1] < ids.shape[1]:
        raise WorkbenchError(f"'{MASK}' has shape {mask.shape}, which does not cover '{IDS}', {ids.shape}.")
    losses = [
        _loss(scores[before], tokens[at])
        for tokens, scores, kept in zip(ids, logits, mask[:, mask.shape[1] - ids.shape[1] :], strict=True)
        for before, at in itertools.pairwise(np.flatnonzero(kept))
    ]
    if np.isnan(losses).any():
        raise WorkbenchError(f"'{name}' holds NaN or infinity.")
    return losses


@np.errstate(invalid="ignore")
def _loss(scores: np.ndarray, token: int) -> float:
    """A place at a time, since a long text's scores would take gigabytes in float64."""
    shifted = scores.astype(np.float64) - float(scores.max())
    return float(np.log(np.exp(shifted).sum()) - shifted[token])
