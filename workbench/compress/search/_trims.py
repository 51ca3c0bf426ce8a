"""The channels and weights that a model can lose, each with the time that it saves here and the harm that it does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.compress._samples import Samples
from workbench.compress.prune._channels import Channels
from workbench.compress.prune._patterns import CHANNELS, Pattern
from workbench.compress.prune._prunable import listed_layers
from workbench.compress.prune._pruning import Pruning, by_magnitude
from workbench.compress.prune._reconstruct import Reconstruction
from workbench.compress.prune._report import PruneReport
from workbench.compress.prune._shares import Costs, Dial, Settings, cheaper_and_cheaper, cost_left, harm_of
from workbench.compress.search._timer import Timer
from workbench.graph._model import Model, Result
from workbench.passes._report import PassSummary
from workbench.runtime._feeds import Feeds

SCOPE = "time"
_SHARES, _TIMED_SHARES = (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95), (0.5, 0.7, 0.9)  # with fewer zeros no kernel gains
_NOISE = 0.05  # of a node's time
SKETCHED_FROM, _AIMS = 4, 4


class Narrowing:
    """A node's time is taken to follow a power of its work, which a model of half the widths tells."""

    def __init__(self, channels: Channels, timer: Timer) -> None:
        self._channels, by_work = channels, channels.dials()
        half = tuple(int(np.abs(own / own[0] - 0.5).argmin()) for own in channels.widths)
        self.costs, narrow = timer.by_node([timer.sketch(self.sketch(each)) for each in ((0,) * len(half), half)])
        powers = {}
        for name in self.costs.keys() & narrow.keys():
            if (work := cost_left(by_work, half, {name: 1})) < 1 and self.costs[name] and narrow[name]:
                powers[name] = np.clip(math.log(narrow[name] / self.costs[name]) / math.log(work), 0, 1.5)
        self.dials = [
            Dial(x.harm, {n: left ** powers[n] for n, left in x.left.items() if n in powers}) for x in by_work
        ]

    def sketch(self, settings: Settings) -> Model:
        return self._channels.narrowed(settings)

    def result(self, settings: Settings) -> Result[PruneReport]:
        return self._channels.result(settings, SCOPE)


class Thinning:
    """Each layer is timed at a few shares of zeros."""

    def __init__(
        self,
        model: Model,
        passes: Sequence[PassSummary],
        calibration: Iterable[Feeds],
        layers: Iterable[str] | None,
        pattern: Pattern,
        timer: Timer,
    ) -> None:
        self._model, self._given = model, (calibration, listed_layers(layers), SCOPE, pattern)
        self._reconstruction = Reconstruction(model, passes, *self._given)
        harms = self._reconstruction.harms(_SHARES)
        self._names = list(harms)
        uniform = progress("Compiling", [(_SHARES.index(share),) * len(harms) for share in (0, *_TIMED_SHARES)])
        functions = [timer.sketch(self.sketch(settings)) for settings in uniform]
        self.costs, *sparse = timer.by_node(functions)
        self.dials = []
        for name, harm in harms.items():
            timed, left = [], np.ones(len(_SHARES))
            for share, function, own in zip(_TIMED_SHARES, functions[1:], sparse, strict=True):
                if (choice := function.report.layers.get(name)) and choice.sparse and self.costs.get(name):
                    timed.append((share, own.get(name, math.inf) / self.costs[name]))
            if timed:
                shares, ratios = np.array([*timed, (1, timed[-1][1] / 2)]).T
                left = np.interp(_SHARES, shares, ratios, left=1)
            self.dials.append(Dial(harm, {name: np.where(left < 1 - _NOISE, left, 1)}))

    def sketch(self, settings: Settings) -> Model:
        by_magnitude(pruning := Pruning(self._model, (), *self._given[1:]), self._shares(settings), True)
        return pruning.finished()

    def result(self, settings: Settings, narrowed: Model | None = None) -> Result[PruneReport]:
        reconstruction = Reconstruction(narrowed, (), *self._given) if narrowed else self._reconstruction
        return reconstruction.prune(self._shares(settings) if any(settings) else 0)

    def _shares(self, settings: Settings) -> dict[str, float]:
        return {name: _SHARES[at] for name, at in zip(self._names, settings, strict=True)}


def trim_for(
    pattern: Pattern,
    model: Model,
    passes: Sequence[PassSummary],
    samples: Samples,
    layers: Iterable[str] | None,
    timer: Timer,
) -> Narrowing | Thinning:
    if pattern.name == CHANNELS:
        return Narrowing(Channels(model, passes, samples, layers), timer)
    return Thinning(model, passes, samples.given, layers, pattern, timer)


@dataclass(frozen=True)
class Step:
    """A setting of every dial, with what is expected of it."""

    harm: float
    time: float  # as a share of the time before
    settings: tuple[Settings, ...]  # of each trim


def steps_of(prices: Mapping[Narrowing | Thinning, float]) -> list[Step]:
    """From nothing on, those that harm least for their time. A price puts a trim's harms on the scale of the others."""
    dials = [Dial(price * dial.harm, dial.left) for trim, price in prices.items() for dial in trim.dials]
    costs: Costs = next((trim.costs for trim in prices), {"": 1})
    ends = np.cumsum([0, *(len(trim.dials) for trim in prices)])
    return [
        Step(harm_of(dials, own), cost_left(dials, own, costs), tuple(own[a:b] for a, b in itertools.pairwise(ends)))
        for own in cheaper_and_cheaper(dials, costs)
    ]


def faster_by(
    speedup: float,
    model: Model,
    passes: Sequence[PassSummary],
    calibration: Iterable[Feeds],
    layers: Iterable[str] | None,
    pattern: Pattern,
) -> Result[PruneReport]:
    """Nodes do not take their time quite apart, so the whole is timed too, and the aim corrected."""
    given = (samples := Samples(model._ir, calibration)).given
    timer = Timer(given[0], 1, given[:SKETCHED_FROM] if pattern.run > 1 else ())
    trim = trim_for(pattern, model, passes, samples, layers, timer)
    steps, dense, aim, tried = steps_of({trim: 1}), timer.sketch(model), 1 / speedup, dict[Settings, float]()
    for _ in progress("Aiming", range(_AIMS)):
        step = next((each for each in steps if each.time <= aim), steps[-1])
        if (settings := step.settings[0]) in tried:
            break
        tried[settings] = timer.race(timer.sketch(trim.sketch(settings)), dense)["speedup"] if any(settings) else 1
        aim = step.time * tried[settings] / speedup * (1 - _NOISE / 2 * (tried[settings] < speedup))
    if not (enough := [each for each in tried if tried[each] >= speedup]):
        raise WorkbenchError(
            f"With the pattern '{pattern.name}', the model ran at most {max(tried.values()):.2f}x as fast here, "
            f"not {speedup:g}x. Ask for less, or try wb.accelerate."
        )
    result = trim.result(settings := min(enough, key=sum))
    return Result(result.model, replace(result.report, speedup=tried[settings]))
