"""Choosing a layout for each buffer and a kernel for each group, so that the estimated cycles are fewest.

A group's cost depends on the layouts of what it reads and what it writes. With two layouts that is a minimum cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from onnx_ir import DataType

from workbench._min_cut import Choices
from workbench.backends._schedule import Schedule
from workbench.backends.cpu._jobs import Job, Kind, kinds_for
from workbench.backends.cpu._layout import Chosen, channels_first_view, laid_out
from workbench.backends.cpu._target import Target
from workbench.graph._permutations import CHANNELS_FIRST, CHANNELS_LAST
from workbench.graph._sizes import is_symbolic
from workbench.lower._places import Buffer, Place
from workbench.lower._program import Contraction, Group, Pool

_FAR_BYTES_A_CYCLE = 8  # beyond the second-level cache, memory sets the pace
_TRANSPOSING = 2**40  # a copy that transposes is for where no kernel can make the change
_UNWANTED = 2**34  # for a buffer in the other layout than was asked for: more than any kernel, and less than that


class Chooser:
    def __init__(
        self, groups: Sequence[Group], target: Target, layout: str | None, asked: Mapping[str, Schedule]
    ) -> None:
        """With a `layout`, a buffer has the other one only if a kernel needs that, or to spare a Transpose."""
        self._target, self._layout, self._asked = target, layout, asked
        self._estimates: dict[object, dict[Kind, float]] = {}
        self._own: dict[Group, dict[Kind, float]] = {}  # each kernel's cycles, by itself
        self.refused: dict[str, str] = {}
        self.able: dict[str, list[Schedule]] = {}  # the kernels that could do each group's work
        self._kinds = {group.name: self._allowed(group) for group in groups}
        self._free = _in_question(groups, self._wants_planes)
        choices = Choices[Place]()
        for group in groups:
            self._weigh(choices, group)
        self.channels_first = choices.cheapest()

    def kind(self, group: Group) -> Kind:
        estimates = self._estimate(group, self.channels_first)
        return min(estimates, key=estimates.__getitem__)

    def reason(self, group: Group) -> str:
        estimates = self._estimate(group, self.channels_first)
        if len(estimates) == 1:
            return "its schedule says so" if group.name in self._asked else "it has no other kernel"
        asked = f"layout='{self._layout}' was asked for; " * bool(self._layout)
        each = (f"{self._own[group][kind] / 1e3:,.1f} {kind.name} {kind.layout}" for kind in estimates)
        return f"{asked}thousands of cycles, estimated: {', '.join(each)}"

    def _allowed(self, group: Group) -> tuple[Kind, ...]:
        refusals, asked = kinds_for(group, self._target), self._asked.get(group.name, Schedule())
        # A lone kernel was planned for the whole batch, which may fill vectors that one image would not.
        able = tuple(kind for kind, refusal in refusals.items() if not refusal or len(refusals) == 1)
        self.able[group.name] = [Schedule(kind.name, kind.layout) for kind in able]
        named = [kind for kind in refusals if asked.kernel in (None, kind.name) and asked.layout in (None, kind.layout)]
        if allowed := tuple(kind for kind in named if kind in able):
            return allowed
        choices = "; ".join(map(str, self.able[group.name]))
        self.refused[group.name] = f"{refusals[named[0]] if named else 'it has no such kernel'}. It can be: {choices}"
        return able

    def _wants_planes(self, group: Group) -> bool:
        """Kernels for bytes all lie channels last."""
        anchor, asked = group.anchor, self._asked.get(group.name, Schedule()).layout
        in_floats = isinstance(anchor, Contraction | Pool) and group.operands[anchor.source].dtype == DataType.FLOAT
        sparse = isinstance(anchor, Contraction) and anchor.weight.block
        return bool((in_floats and (group.window or sparse)) or CHANNELS_FIRST in (self._layout, asked))

    def _weigh(self, choices: Choices[Place], group: Group) -> None:
        """Its first result is weighed against each other buffer in turn, while the rest lie as the result does."""
        result, buffers = group.places[group.stored[0]], self._free.intersection(group.places)
        others = [place for place in dict.fromkeys(group.places) if place is not result and place in buffers]

        def cycles(other: Place | None, other_first: bool, rest_first: bool) -> float:
            chosen = {x for x in buffers if (other_first if x is other else rest_first)}
            return min(self._estimate(group, chosen).values())

        last = cycles(None, False, False)
        if result not in buffers:
            for other in others:
                _charge(choices, other, cycles(other, True, False) - last)
            return
        first = cycles(None, False, True)
        _charge(choices, result, first - last)
        # A table for two choices is a cost for each alone, and one for the result without the other.
        for other in others:
            only_other, only_result = cycles(other, True, False) - last, cycles(other, False, True) - first
            _charge(choices, other, only_other)
            _charge(choices, result, -only_other)
            choices.charge(math.ceil(only_other + only_result), chosen=[result], spared=[other])

    def _estimate(self, group: Group, channels_first: Chosen) -> dict[Kind, float]:
        """With copies, changes of layout, and the penalties. Many groups are alike."""
        if group.symbols or is_symbolic(*(x.size for x in group.places if isinstance(x, Buffer))):
            return {self._kinds[group.name][0]: 0}
        places = tuple(
            (x.rows, x.columns, x.outside, x in channels_first) if isinstance(x, Buffer) else None for x in group.places
        )
        if (found := self._estimates.get(key := (group, places, kinds := self._kinds[group.name]))) is None:
            inside = [x for x in set(group.places) if isinstance(x, Buffer) and not x.outside and x.rows > 1]
            unwanted = sum(self._layout == (CHANNELS_LAST if x in channels_first else CHANNELS_FIRST) for x in inside)
            laid, own = laid_out(group, channels_first), self._own.setdefault(group, {})
            found = {
                kind: self._cycles(Job(group, kind), laid, channels_first, own) + _UNWANTED * unwanted for kind in kinds
            }
            self._estimates[key] = found
        return found

    def _cycles(self, job: Job, laid: Group, channels_first: Chosen, own: dict[Kind, float]) -> float:
        copied = [laid.view(operand) for operand in job.misfits(channels_first, laid)]
        last = job.kind.layout == CHANNELS_LAST
        copying = sum(3 * math.prod(view.shape) / self._target.lanes for view in copied)
        in_layout = (view if last else view.transposed((-1, *range(len(view.axes) - 1))) for view in copied)
        across = sum(not view.is_in_order for view in in_layout)
        if across and job.kind in own:
            return own[job.kind] + copying + _TRANSPOSING * across
        kernel = job.kind.of(self._target, laid)
        traffic = sum(place.nbytes for place in set(laid.places) if isinstance(place, Buffer))
        cycles = max(kernel.cycles, traffic / _FAR_BYTES_A_CYCLE * (traffic > self._target.l2))
        own[job.kind] = min(cycles, own.get(job.kind, cycles))
        return cycles + copying + (_TRANSPOSING * across or kernel.detours)


def _in_question(groups: Sequence[Group], wants_planes: Callable[[Group], bool]) -> set[Place]:
    """The buffers that may lie channels first: those of the groups that could want it, and of their neighbours.
    So a dense transformer keeps one form of weights for all lengths."""
    uses = [(place, channels_first_view(group, at)) for group in groups for at, place in enumerate(group.places)]
    able = {place for place, _ in uses} - {place for place, view in uses if view is None}
    own = able.intersection(place for group in groups if wants_planes(group) for place in group.places)
    return able.intersection(place for group in groups if not own.isdisjoint(group.places) for place in group.places)


def _charge(choices: Choices[Place], x: Place, extra: float) -> None:
    choices.charge(math.ceil(extra), chosen=[x])
    choices.charge(-math.ceil(extra), spared=[x])
