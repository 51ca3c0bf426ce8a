"""More feeds, to bring out a difference that `example_feeds` would hide. The model may refuse any of them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from workbench._errors import WorkbenchError
from workbench.constants._recipe import Recipe
from workbench.graph._model import Model
from workbench.graph._nodes import dims_of
from workbench.runtime._examples import distinct, example_feeds, is_mask, shapes_of
from workbench.runtime._feeds import Feeds, Shapes, settle_shapes
from workbench.runtime._integer_inputs import Use, integer_uses

Variation = tuple[str, dict[str, np.ndarray]]  # in words, and the feeds that it replaces
_ALL_WAYS = 4  # switches that are tried in every combination
_MOST_SIZE = 2**16  # of a number that may be taken as a size
_AT_ONCE = 2**20  # elements of a table


def of_values(model: Model, feeds: Feeds) -> Iterator[Variation]:
    """The switches in other positions, and then each other input that is not float, by itself."""
    switches = [name for name, x in feeds.items() if x.dtype == bool and x.size == 1]
    counts = range(1, len(switches) + 1) if len(switches) <= _ALL_WAYS else (1, len(switches))
    for off in itertools.chain.from_iterable(itertools.combinations(switches, count) for count in counts):
        yield _worded({name: ~feeds[name] for name in off})
    uses, rng = integer_uses(model, shapes_of(feeds)), np.random.default_rng(1)
    for name, x in feeds.items():
        if x.size and (name in uses or x.dtype == bool) and name not in switches:
            others = (np.asarray(each).astype(x.dtype) for each in _others(name, x, uses.get(name, Use()), rng))
            unique = {each.tobytes(): each for each in others if not np.array_equal(each, x)}
            yield from (_worded({name: each}) for each in unique.values())


def of_last_resort(model: Model, shapes: Shapes | None, feeds: Feeds) -> Iterator[Variation]:
    """For a branch that hangs on floats, on a size, or on several inputs together."""
    floats = [name for name, x in feeds.items() if x.dtype.kind == "f"]
    for names in [floats] + [[name] for name in floats] * (len(floats) > 1):
        for factor in (1, -1, 0, 100, -100) if names else ():
            yield _worded({name: np.asarray(factor * np.abs(feeds[name])) for name in names})
    for sizes in _other_sizes(model, shapes, feeds):
        if changed := [f"'{name}' of shape {sizes[name]}" for name, x in feeds.items() if sizes[name] != x.shape]:
            with contextlib.suppress(WorkbenchError):
                yield " and ".join(changed), example_feeds(model, sizes)
    for (_, first), (_, second) in itertools.islice(itertools.combinations(of_values(model, feeds), 2), 200):
        if not first.keys() & second.keys():
            yield _worded(first | second)


def of_changed_rows(before: Model, after: Model, feeds: Feeds) -> Iterator[Variation]:
    """A few dozen tokens would miss the one row of a table that differs, so those that differ most are looked up."""
    if not (old := {name: use for name, use in integer_uses(before, shapes_of(feeds)).items() if use.tables}):
        return
    new = integer_uses(after, {})
    for name in (name for name in old if name in new):
        for tables in zip(old[name].tables, new[name].tables, strict=False):
            if (gaps := _row_gaps(*tables)[: min(old[name].bounds)]).any() and (x := feeds[name]).size:
                rows = np.resize(np.argsort(-gaps, kind="stable")[: x.size], x.shape)
                yield _worded({name: rows.astype(x.dtype)})


def _others(name: str, x: np.ndarray, use: Use, rng: np.random.Generator) -> Iterator[np.ndarray]:
    if use.bounds:
        ends = distinct(rng, min(use.bounds), x)
        ends.flat[0], ends.flat[-1] = 0, min(min(use.bounds) - 1, np.iinfo(x.dtype).max)
        yield from (ends, np.zeros(x.shape))
    elif is_mask(name, x):
        scattered = rng.integers(2, size=x.shape)
        np.atleast_1d(scattered)[..., 0] = x.size > 1  # attention to nothing at all is left to rounding
        yield from (scattered, np.ones(x.shape))
        return
    elif use.is_delicate:
        yield from (distinct(rng, min(use.shifted) // share or 1, x) for share in (1, 2, 8) if use.shifted)
        yield from (x + 1, x * 3, rng.integers(1, 5, x.shape), *[x * 0] * (not use.divides))
    else:
        yield from (rng.integers(-100 * (x.dtype.kind == "i"), 100, x.shape), rng.integers(2, 10, x.shape))
        yield np.full(x.shape, use.is_converted and x.size > 1)  # zeros, but for what may be a mask
    for number in sorted(set(use.compared_with))[:8]:
        near: Sequence[int] = (number - 1, number, number + 1) if x.size == 1 else [number]
        for each in near if abs(number) <= _MOST_SIZE or not use.is_delicate else ():
            yield np.where(np.arange(x.size).reshape(x.shape) % 3 == (x.size > 1), each, x.astype(np.int64))


def _other_sizes(model: Model, shapes: Shapes | None, feeds: Feeds) -> Iterator[Shapes]:
    """Of the axes that neither the model nor `shapes` fixes."""
    graph = model._ir.graph
    batched = {v.name for v in graph.inputs if (dims_of(v) or (0,))[0] is None} - set(shapes or ())
    yield {name: (2, *x.shape[1:]) if name in batched else x.shape for name, x in feeds.items()}
    for size in (1, 2, 33):
        yield settle_shapes(graph, shapes, lambda *_, size=size: size)


def _row_gaps(old: Recipe, new: Recipe) -> np.ndarray:
    if old.shape != new.shape or not (old.readable and new.readable) or old.dtype.is_string() or 0 in old.shape:
        return np.zeros(0)
    if old.stored is not None and old.stored is new.stored:
        return np.zeros(0)
    gaps, rows = [], range(old.shape[0])
    for start in rows[:: (step := max(_AT_ONCE // math.prod(old.shape[1:]), 1))]:
        a, b = (each.slice(0, rows[start : start + step]).evaluate().astype(np.float64) for each in (old, new))
        with np.errstate(invalid="ignore"):
            apart = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(np.abs(a - b), nan=np.inf))
        gaps.append(apart.reshape(len(a), -1).max(1))
    return np.concatenate(gaps)


def _worded(replaced: dict[str, np.ndarray]) -> Variation:
    def words(x: np.ndarray) -> str:
        return f"= {x.tolist()}" if x.size <= 4 else f"from {x.min():.6g} to {x.max():.6g}"

    arrays = {name: np.asarray(x) for name, x in replaced.items()}
    return " and ".join(f"'{name}' {words(x)}" for name, x in arrays.items()), arrays
