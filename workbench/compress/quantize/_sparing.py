"""The convolutions that are better left in floats, by measuring the whole network."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from workbench._drift import drift_of, pairs
from workbench._progress import progress
from workbench.compress._samples import THREADS
from workbench.graph._model import Model
from workbench.graph._session import open_session
from workbench.runtime._compile import compile
from workbench.runtime._feeds import Feeds

WithIntegers = Callable[[Collection[str]], Model]  # the model with just these layers quantised
MOST_DRIFT = 0.05  # that one layer may cause
_RUNS, _MOST_TIME = 20, 1.25  # a layer in floats also costs its neighbours a conversion


def too_wrong(with_integers: WithIntegers, layers: Sequence[str], samples: Sequence[Feeds]) -> dict[str, str]:
    """Errors add up, so only a half that moves the outputs too far can have a layer in it that does.

    If every layer does, the outputs jump, as a sign or an index does, and say nothing of any layer.
    """

    def outputs(some: Sequence[str]) -> list[dict[str, np.ndarray]]:
        session = open_session(with_integers(some), threads=THREADS, optimized=False, spin=False)
        return [session.run(feeds) for feeds in samples]

    def search(some: Sequence[str]) -> Iterator[tuple[str, float]]:
        compared = (pair for each in zip(outputs(some), expected, strict=True) for pair in pairs(*each))
        drift = drift_of((got, wanted) for _, got, wanted in compared if _compares(got, wanted)) or 0
        if drift <= MOST_DRIFT or len(some) == 1:
            yield from ((name, drift) for name in some)
        else:
            yield from search(some[: len(some) // 2])
            yield from search(some[len(some) // 2 :])

    expected = outputs([])
    found = progress("Measuring errors", search(layers), total=len(layers), unit=" layers")
    blamed = {name: f"in integers, it alone moved the outputs by {x:.0%}" for name, x in found if x > MOST_DRIFT}
    return blamed if len(blamed) < len(layers) else {}


def _compares(got: np.ndarray, wanted: np.ndarray) -> bool:
    """Not an output that any rounding may give another size, or an infinity."""
    return wanted.dtype.kind == "f" and got.shape == wanted.shape and bool(np.isfinite(got[np.isfinite(wanted)]).all())


def too_slow(with_integers: WithIntegers, layers: Sequence[str], feeds: Feeds) -> dict[str, str]:
    """On this machine's kernels, with one thread. Each layer's best time counts, of runs that take turns."""
    shapes = {name: np.shape(array) for name, array in feeds.items()}
    functions = [compile(with_integers(some), shapes) for some in ([], layers)]
    floats, integers = best = dict[str, float](), dict[str, float]()
    for _ in progress("Timing layers", range(_RUNS), unit=" runs"):
        for function, own in zip(functions, best, strict=True):
            for timing in function._profile(feeds):
                own[timing.name] = min(timing.seconds, own.get(timing.name, timing.seconds))
    ratios = {name: integers[name] / floats[name] for name in layers if floats.get(name) and name in integers}
    return {name: f"in integers, it took {x:.1f} times as long here" for name, x in ratios.items() if x > _MOST_TIME}
