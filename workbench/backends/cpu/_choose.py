"""Choosing a layout for each buffer and a kernel for each step, so that the estimated cycles are fewest.

A step's cost depends on the layouts of what it reads and what it writes. With two layouts that is a minimum cut.
Estimates are for one image on one thread, so that functions for other batches choose alike, and share their weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench._min_cut import Choices
from workbench.backends.cpu._kernels.copy import Copy
from workbench.backends.cpu._kernels.kernel import Kernel
from workbench.backends.cpu._layout import Kind, Layout, Pixels, Planes
from workbench.backends.cpu._steps import Family, Step, Tensor
from workbench.backends.cpu._target import Target

_KINDS = (Planes, Pixels)  # not chosen, and chosen
_NEAR_BYTES, _FAR_BYTES_A_CYCLE = 2**20, 8  # beyond about a second-level cache, memory sets the pace
_TRANSPOSING = 2**40  # a copy that transposes is for where no kernel can make the change
_UNWANTED = 2**34  # for a kernel of the other layout than was asked for: more than any kernel, and less than that


@dataclass(frozen=True)
class Option:
    """A kernel for a step, with the layouts that it reads and writes. Copies bridge to buffers that lie otherwise."""

    family: Family
    reads: Kind
    writes: Kind

    def kernel(self, step: Step, target: Target, threads: int, images: int | None) -> Kernel:
        kernel, fields = self.family
        source, result = self.reads.of(step.source.shape, images), self.writes.of(step.result.shape, images)
        result = result if step.channel is None else result.part(source.channels)
        return kernel(target, threads, source, result, bool(step.residual), bool(step.bounds), *fields)

    def can_read(self, tensor: Tensor, kind: Kind) -> bool:
        return kind is self.reads and (self.family[0].exact or not tensor.outside)


class Chooser:
    def __init__(self, steps: Sequence[Step], target: Target, wanted: str | None) -> None:
        """With a layout that is `wanted`, a step takes a kernel for the other one only to spare a Transpose."""
        self._target, self._wanted = target, wanted
        self._cycles = {id(step): self._estimates(step) for step in steps}
        choices = Choices[str]()
        for step in steps:
            _charge(choices, step.source, step.result, lambda a, b, step=step: self._best(step, a, b)[0])
            if other := step.residual:
                _charge(
                    choices, other, step.result, lambda a, b, other=other: (a is not b) * self._copying(other, a, b)
                )
        self._last = choices.cheapest()

    def kind(self, tensor: Tensor) -> Kind:
        return tensor.kind or _KINDS[tensor.buffer in self._last]

    def option(self, step: Step) -> Option:
        return self._best(step, self.kind(step.source), self.kind(step.result))[1]

    def reason(self, step: Step) -> str:
        cycles: dict[str, float] = {}
        for option, estimate in self._cycles[id(step)].items():
            name = _native_layout(option.family)
            cycles[name] = min(estimate, cycles.get(name, estimate))
        if len(cycles) == 1:
            return "it has no other kernel"
        if self._wanted:
            obeyed = _native_layout(self.option(step).family) == self._wanted
            return f"layout='{self._wanted}' {'was asked for' if obeyed else 'would need a Transpose'}"
        return "thousands of cycles, estimated: " + ", ".join(f"{c / 1e3:,.1f} {name}" for name, c in cycles.items())

    def _estimates(self, step: Step) -> dict[Option, float]:
        options = (Option(f, *kinds) for f in step.families for kinds in itertools.product(f[0].reads, f[0].writes))
        kernels = {option: option.kernel(step, self._target, 1, 1) for option in options}
        return {option: _cycles(kernel) for option, kernel in kernels.items() if kernel.fits}

    def _best(self, step: Step, source: Kind, result: Kind) -> tuple[float, Option]:
        def cycles(option: Option, own: float) -> float:
            before = 0 if option.can_read(step.source, source) else self._copying(step.source, source, option.reads)
            after = 0 if option.writes is result else self._copying(step.result, option.writes, result)
            return before + own + after + _UNWANTED * (self._wanted not in (None, _native_layout(option.family)))

        options = self._cycles[id(step)].items()
        if step.families[0][0] is Copy:  # it needs no bridge, and must have none: it may write only a part
            return next((own, o) for o, own in options if (o.reads, o.writes) == (source, result))
        return min(((cycles(option, own), option) for option, own in options), key=lambda pair: pair[0])

    def _copying(self, tensor: Tensor, source: Kind, result: Kind) -> float:
        return _cycles(copy_between(self._target, 1, source.of(tensor.shape, 1), result.of(tensor.shape, 1)))


def copy_between(target: Target, threads: int, source: Layout, result: Layout) -> Copy:
    return Copy(target, threads, source, result, False, False)


def _cycles(kernel: Kernel) -> float:
    if isinstance(kernel, Copy) and kernel.transposes:
        return _TRANSPOSING + kernel.cycles
    traffic = 4 * sum(layout.channels * layout.pixels for layout in (kernel.source, kernel.result))
    return kernel.changing + max(kernel.cycles, traffic / _FAR_BYTES_A_CYCLE if traffic > _NEAR_BYTES else 0)


def _native_layout(family: Family) -> str:
    return family[0].reads[0].name


def _charge(choices: Choices[str], x: Tensor, y: Tensor, cycles: Callable[..., float]) -> None:
    """Any table of costs for two choices is a constant, a cost for each alone, and one for y chosen without x."""
    (neither, only_y), (only_x, both) = ([round(cycles(x.kind or a, y.kind or b)) for b in _KINDS] for a in _KINDS)
    for tensor, extra in ((x, only_x - neither), (y, both - only_x)):
        choices.charge(extra, chosen=[tensor.buffer])
        choices.charge(-extra, spared=[tensor.buffer])
    choices.charge(only_x + only_y - neither - both, chosen=[y.buffer], spared=[x.buffer])
