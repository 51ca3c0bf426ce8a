"""Ever faster forms of one model, each the least harmful that is expected to be so fast."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from workbench._progress import progress
from workbench.compress.search._picture import Size, with_picture
from workbench.compress.search._trims import Narrowing, Step, Thinning, steps_of
from workbench.graph._model import Model
from workbench.runtime._feeds import Feeds

LEAST_STEP = 0.985  # of the time, from rung to rung


@dataclass(frozen=True)
class Rung:
    harm: float  # that it is expected to add
    time: float  # as a share of that before
    size: Size | None
    step: Step


class Ladder:
    def __init__(
        self,
        prices: Mapping[Narrowing | Thinning, float],
        sizes: Mapping[Size | None, tuple[float, float]],
        feeds: Feeds,
    ) -> None:
        """`sizes` has the harm that each size of picture adds, and the share of the time that it leaves."""
        self._trims, self._feeds = list(prices), feeds
        steps, self._own_size = steps_of(prices), max(sizes, key=lambda size: sizes[size][1])
        every = [Rung(harm + x.harm, time * x.time, size, x) for size, (harm, time) in sizes.items() for x in steps]
        self.rungs = [Rung(0, 1, self._own_size, steps[0])]
        for rung in sorted(every, key=lambda each: (each.harm, each.time)):
            if rung.time < LEAST_STEP * self.rungs[-1].time:
                self.rungs.append(rung)

    def last_within(self, harm: float) -> int:
        return bisect.bisect(self.rungs, max(harm, 0), key=lambda rung: rung.harm) - 1

    def climb(self, attempt: Callable[[Rung], float], strain: float, tries: int) -> None:
        """Toward the last rung whose strain is at most 1. Each attempt tells how far to trust the harms."""
        low, high, trust = 0, len(self.rungs), 1.0
        for _ in progress("Searching", range(tries), unit=" models"):
            if high - low < 2:
                return
            index = min(max(self.last_within((1 - strain) / trust), low + 1), high - 1)
            found = attempt(self.rungs[index])
            low, high = (index, high) if found <= 1 else (low, index)
            trust = max((found - strain) / max(self.rungs[index].harm, 1e-9), trust / 4)

    def made(self, model: Model, rung: Rung) -> Model:
        """From the model that the trims are of. Channels go first, and the zeros are fitted to what is left."""
        narrowed = None
        for trim, settings in zip(self._trims, rung.step.settings, strict=True):
            if any(settings) and isinstance(trim, Narrowing):
                model = narrowed = trim.sketch(settings)
            elif any(settings) and isinstance(trim, Thinning):
                model = trim.result(settings, narrowed).model
        return with_picture(model, self._feeds, rung.size) if rung.size and rung.size != self._own_size else model
