"""Cutting a recipe into boxes that each fit in a fixed amount of memory, and computing one.

The result is halved again and again, along whichever axis costs least to read and to write: first into slabs, which
are gathered in memory and written at once, and those into tiles, which are computed at once. So a transposed weight
is read in whole rows and written in whole rows, and neither file is gone through more than once.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from workbench.constants._box import Box, count_runs, extents, halves, hull, index, size, whole
from workbench.constants._step import Needs, Step
from workbench.constants._storage import Reader, Storage

TILE_BYTES = 2**23  # for all the steps' arrays that are alive at once
_READ_COST, _WRITE_COST, _COPY_COST = 2**13, 2**15, 2**7  # of one run of elements, in bytes that could be computed
_MOST_REPEATED = 1.25  # how much more work two halves may be than the whole


@dataclass(frozen=True)
class Slab:
    box: Box
    tiles: list[Box]


@dataclass
class _Plan:
    """How one box of the result is computed. A step with several readers computes the hull of what they need."""

    box: Box
    steps: dict[Step, tuple[Box, Needs]] = field(default_factory=dict)  # operands first
    last_reader: dict[Step, Step] = field(default_factory=dict)
    waste: Counter[Step] = field(default_factory=Counter)  # elements that a step handles beyond those asked of it
    work: int = 0  # bytes read or computed
    peak: int = 0  # bytes alive at once
    reads: int = 0

    def done_after(self, step: Step) -> set[Step]:
        """The results that no later step reads."""
        operands = (operand for operand, _ in self.steps[step][1])
        return {operand for operand in operands if operand in self.steps and self.last_reader[operand] is step}


class Tiler:
    def __init__(self, recipe: Step, spilled: Mapping[Step, Storage]) -> None:
        self.recipe, self._spilled = recipe, spilled
        self._steps = [step for step in recipe.walk(stop=self._storage) if not self._storage(step)]
        self._reader: Callable[[Storage], Reader] = functools.cache(lambda storage: storage.reader())

    def cut(self, slab_bytes: float, in_order: bool) -> list[Slab] | Step:
        """Slabs that make up the result or else, where halving only repeats work, the step that is to blame."""
        shape, slabs = self.recipe.shape, list[Slab]()
        stack: list[tuple[_Plan, Slab | None]] = [] if 0 in shape else [(self._costed(whole(shape)), None)]

        def repeats(parts: Sequence[_Plan]) -> bool:
            return sum(part.work for part in parts) > _MOST_REPEATED * plan.work

        def cost(parts: Sequence[_Plan]) -> tuple[bool, int]:
            per_run = _COPY_COST if slab else _WRITE_COST
            calls = sum(_READ_COST * part.reads + per_run * count_runs(part.box, shape) for part in parts)
            return repeats(parts), calls + sum(part.work for part in parts)

        while stack:
            plan, slab = stack.pop()
            axes = [axis for axis, n in enumerate(extents(plan.box)) if n > 1][: 1 if in_order else None]
            fits = plan.peak <= TILE_BYTES or not axes
            if not slab and (fits or _bytes(self.recipe, plan.box) <= slab_bytes):
                slabs.append(slab := Slab(plan.box, []))
            if slab and fits:
                slab.tiles.append(plan.box)
                continue
            first, second = min(([self._costed(half) for half in halves(plan.box, axis)] for axis in axes), key=cost)
            if repeats([first, second]) and (waste := first.waste + second.waste):
                return waste.most_common(1)[0][0]
            stack += [(second, slab), (first, slab)]
        return slabs

    def compute(self, box: Box) -> np.ndarray:
        plan, arrays = self._plan(box), dict[Step, np.ndarray]()

        def take(operand: Step, need: Box) -> np.ndarray:
            if storage := self._storage(operand):
                return self._reader(storage)(need)
            return arrays[operand][index(need, plan.steps[operand][0])]

        for step, (own, needs) in plan.steps.items():
            arrays[step] = _computed(step, own, [take(*need) for need in needs])
            for operand in plan.done_after(step):
                del arrays[operand]
        return take(self.recipe, box)

    def _plan(self, box: Box) -> _Plan:
        plan, boxes, asked = _Plan(box), {self.recipe: box}, Counter({self.recipe: size(box)})
        for step in reversed(self._steps):
            if step in boxes:
                needs = step.needs(boxes[step])
                plan.steps[step] = boxes[step], needs
                plan.waste[step] = size(boxes[step] if step.same_bytes is step else needs[0][1]) - asked[step]
                for operand, need in needs:
                    boxes[operand] = hull(boxes[operand], need) if operand in boxes else need
                    asked[operand] += size(need)
                    plan.last_reader.setdefault(operand, step)
        plan.steps = dict(reversed(plan.steps.items()))
        return plan

    def _costed(self, box: Box) -> _Plan:
        plan, alive = self._plan(box), 0

        def count(made: int, needs: Needs) -> None:
            read = 0
            for operand, need in needs:
                if storage := self._storage(operand):
                    read += _bytes(operand, need)
                    plan.reads += count_runs(need, operand.shape) * storage.seeks
            plan.work += made + read
            plan.peak = max(plan.peak, alive + made + read)

        for step, (own, needs) in plan.steps.items():
            count(_bytes(step, own), needs)
            alive += _bytes(step, own) - sum(_bytes(done, plan.steps[done][0]) for done in plan.done_after(step))
        count(0, [(self.recipe, box)])
        return plan

    def _storage(self, recipe: Step) -> Storage | None:
        return self._spilled.get(recipe) or recipe.stored


def compute_if_small(recipe: Step) -> np.ndarray | None:
    """The whole value, if all its steps and sources together fit in one tile. Planning would take longer than this."""
    steps = list(recipe.walk(stop=lambda step: step.stored))
    sizes = [math.prod(step.shape) * step.dtype.numpy().itemsize for step in steps]
    if not all(sizes) or sum(sizes) > TILE_BYTES:
        return None
    arrays: dict[Step, np.ndarray] = {}
    for step in steps:
        box = whole(step.shape)
        if step.stored:
            arrays[step] = step.stored.reader()(box)
        else:
            arrays[step] = _computed(step, box, [arrays[operand][index(need)] for operand, need in step.needs(box)])
    return arrays[recipe]


def _computed(step: Step, box: Box, operands: Sequence[np.ndarray]) -> np.ndarray:
    array = step.compute(box, operands)
    # onnx-ir trusts a lazy tensor's declaration, and would save a mismatch as garbage.
    assert (array.dtype, array.shape) == (step.dtype.numpy(), extents(box)), step.label
    return array


def _bytes(recipe: Step, box: Box) -> int:
    return size(box) * recipe.dtype.numpy().itemsize
