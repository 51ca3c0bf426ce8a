"""A decoder's tokens a second, beside what memory would allow, and its perplexity."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from workbench._errors import WorkbenchError, check_count, check_positive
from workbench._timing import interleave
from workbench.graph._language import IDS, MASK, PAST, POSITIONS, PRESENT
from workbench.measure._machine import describe_machine
from workbench.measure._perplexity import perplexity
from workbench.measure._record import Record
from workbench.runtime._cache import Cache
from workbench.runtime._feeds import Feeds
from workbench.runtime._function import Function

_MOST_BYTES = 2**29  # that the limit is measured on. No cache is so large


def decoding(
    functions: Mapping[str, Function],
    texts: Iterable[Feeds],
    *,
    past: int = 100,
    steps: int = 100,
    seconds: float = 3.0,
) -> Record:
    """Time compiled language models on one token after another, in turns, and score each on `texts`.

    texts:       feeds from `wb.zoo.texts`. Their tokens, over and over, are also what is decoded.
    past, steps: the tokens in the cache when the timing starts, and how many it adds.
    """
    from workbench.backends.cpu._peak import peak_bytes

    if (
        not isinstance(functions, Mapping)
        or not functions
        or not all(isinstance(x, Function) for x in functions.values())
    ):
        raise WorkbenchError("functions is a dict of compiled functions by name, such as {'int4': wb.compile(model)}.")
    past, steps, seconds = check_count("past", past), check_count("steps", steps), check_positive("seconds", seconds)
    first = next(iter(functions.values()))
    if any(each.report.threads != first.report.threads for each in functions.values()):
        raise WorkbenchError("The functions must be compiled for the same number of threads.")
    caches, threads = {str(name): each.cache() for name, each in functions.items()}, first.report.threads

    feeds = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, Mapping | str) else texts
    scores = [perplexity(each, feeds) for each in functions.values()]
    tokens = np.resize(np.concatenate([np.ravel(each[IDS]) for each in feeds]), (1, past + steps))
    rows, calls = [], {}
    for (name, cache), function, score in zip(caches.items(), functions.values(), scores, strict=True):
        cache.run(step(function, tokens, 0, past))
        calls[name] = functools.partial(
            _decode, cache, past, [step(function, tokens, at) for at in range(past, past + steps)]
        )
        size = _bytes_read(function, tokens, past + steps // 2, feeds[0])
        rate = peak_bytes(min(size, _MOST_BYTES) // threads, threads, function._code.settings.isa)
        fallbacks = len(function.fallback_nodes)
        rows.append(
            {"name": name, "bytes": size, "limit": rate / size, "perplexity": score, "fallback_nodes": fallbacks}
        )
    for row, times in zip(rows, interleave(calls, seconds).values(), strict=True):
        row |= {key: 1e3 * steps / times[ms] for key, ms in (("q1", "q3_ms"), ("median", "median_ms"), ("q3", "q1_ms"))}
    isa = first.report.target.removesuffix(" code")
    settings = {"model": first._code.source.label, "threads": threads, "isa": isa, "past": past, "steps": steps}
    return Record("decoding", describe_machine(), settings | {"texts": len(feeds)}, {"decoders": rows})


def step(function: Function, tokens: np.ndarray, start: int, count: int = 1) -> dict[str, np.ndarray]:
    """The feeds for so many of a row's tokens, less the cache."""
    stop, inputs = start + count, function._code.inputs
    feeds = {IDS: tokens[:, start:stop], MASK: np.ones((1, stop)), POSITIONS: np.arange(start, stop)[None]}
    return {name: array.astype(inputs[name].dtype) for name, array in feeds.items() if name in inputs}


def _decode(cache: Cache, past: int, feeds: Iterable[Feeds]) -> None:
    cache.rewind(past)
    for each in feeds:
        cache.run(each)


def _bytes_read(function: Function, tokens: np.ndarray, past: int, sample: Mapping[str, Any]) -> int:
    """By the products of one step: their weights, and the cache."""
    empty = {name: array[:1] for name, array in sample.items() if name.startswith(PAST)}
    held = function.run(step(function, tokens, 0, past) | empty)
    feeds = step(function, tokens, past) | {name: held[name.replace(PAST, PRESENT)] for name in empty}
    return sum(each.bytes_touched for each in function._profile(feeds) if each.multiply_adds)
