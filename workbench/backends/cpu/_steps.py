"""From a Program to the steps that run it: kernels, layouts, copies and bands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from workbench._arithmetic import round_up
from workbench.backends._schedule import Schedule
from workbench.backends._stage import LayoutChoice
from workbench.backends.cpu._attention import with_attention
from workbench.backends.cpu._bands import Bands, is_block
from workbench.backends.cpu._choose import Chooser
from workbench.backends.cpu._jobs import Copies, Job, bridged
from workbench.backends.cpu._layout import laid_out, pixels_of
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.kernel import Step, source_of
from workbench.backends.cpu.kernels.sparse_window import Pad, SparseWindow, with_padded_source
from workbench.graph._permutations import CHANNELS_FIRST, CHANNELS_LAST
from workbench.graph._sizes import is_symbolic, typical
from workbench.lower._batches import batch_of, for_images
from workbench.lower._formula import ROW
from workbench.lower._places import Buffer, Place
from workbench.lower._program import Contraction, Group, Program

_TURN_BYTES = 2**22  # a batch runs in turns of images whose largest buffer is at most this size
_FEWEST_ROWS = 2  # in some layer of one image. A batch of single rows is better as one product
_NO_BLOCK = "bands are for one image going through a convolution, a window and a pointwise layer"


def images_in_a_turn(program: Program) -> int:
    batch, one = batch_of(program), for_images(program, 1)
    if is_symbolic(batch):
        has_rows = one and any(typical(group.frame[ROW]) >= _FEWEST_ROWS for group in one.groups if group.anchor)
        return 1 if one and has_rows and _fixes_sizes(one) else batch
    if batch == 1 or one is None or not all(map(_suits_turns, one.groups)):
        return batch
    if not _fixes_sizes(one):
        return batch
    largest = max(x.nbytes for group in one.groups for x in group.places if isinstance(x, Buffer) and x.is_cut)
    most = min(max(1, _TURN_BYTES // largest), batch)
    # The last turn overlaps the one before it, so a count that leaves a remainder repeats work.
    return min(range(most, most // 2, -1), key=lambda images: round_up(batch, images))


def _fixes_sizes(one: Program) -> bool:
    """Whether the program for one image has no symbolic size left."""
    buffers = (x for group in one.groups for x in group.places if isinstance(x, Buffer))
    offsets = (view.offset for group in one.groups for _, view in group.operands)
    return not any(group.symbols for group in one.groups) and not is_symbolic(*offsets, *(x.size for x in buffers))


def _suits_turns(group: Group) -> bool:
    """Each turn would repeat a group that has no batch. With attention, each would have few rows for many weights."""
    attends = isinstance(group.anchor, Contraction) and not group.anchor.weight.constant
    return not attends and any(isinstance(x, Buffer) and x.is_cut for x in group.places)


class Steps:
    def __init__(
        self, program: Program, target: Target, threads: int, layout: str | None, asked: Mapping[str, Schedule]
    ) -> None:
        """The estimates are for one image, so that functions for other batches choose alike and share weights."""
        self._target, self._threads, self._asked = target, threads, asked
        self.images = images_in_a_turn(program)
        counts = self.images, self.images if is_symbolic(self.images) else 1
        groups, of_one = ((for_images(program, count) or program).groups for count in counts)
        chooser = Chooser(of_one, target, layout, asked)
        self.refused, self.layouts, self.all = chooser.refused, dict[str, LayoutChoice](), list[Step]()
        self._choices = {name: [(name, each) for each in able] for name, able in chooser.able.items()}
        self.channels_first: set[Place] = set()
        for group, one in zip(groups, of_one, strict=True):
            self.channels_first.update(
                x for x, y in zip(group.places, one.places, strict=True) if y in chooser.channels_first
            )

        jobs, copies = list[Job](), Copies()
        for group, one in zip(groups, of_one, strict=True):
            before, job, after = bridged(Job(group, chooser.kind(one)), self.channels_first, copies)
            if job.kind.layout:
                ends = (self._layout_of(job, at) for at in (source_of(group), group.stored[0]))
                self.layouts[group.name] = LayoutChoice(next(ends), next(ends), chooser.reason(one))
            if job.kind is SparseWindow:
                pad, padded = with_padded_source(job.group)
                self.channels_first.add(pad.places[1])
                before, job = [*before, Job(pad, Pad)], Job(padded, job.kind)
            jobs += [*before, job, *after]

        uses = Counter(place for job in jobs for place in job.group.places)
        while jobs:
            del jobs[: self._add(jobs[:3], uses)]
        self._apart, self.all = self.all, with_attention(self.all)

    def choices(self, name: str) -> list[tuple[str, Schedule]]:
        """As `Stage.choices`. An attention has those of its first product."""
        own = next(step.kernel for step in self._apart if step.groups[0].name == name)
        tiles = [(name, replace(own.schedule, tile=tile)) for tile in own.possible_tiles]
        return [*self._choices[name], *tiles] if name in self._choices else []

    def _layout_of(self, job: Job, operand: int) -> str:
        view = laid_out(job.group, self.channels_first).view(operand)
        if 1 in (view.shape[-1], pixels_of(view)):  # both layouts are one
            return job.kind.layout or CHANNELS_LAST
        return CHANNELS_LAST if view.is_dense_along(-1) else CHANNELS_FIRST

    def _add(self, jobs: Sequence[Job], uses: Counter[Place]) -> int:
        """The first, or all three in bands. Gives how many it took."""
        names = {job.group.name for job in jobs}
        asked = {name: each.band for name, each in self._asked.items() if name in names and each.band is not None}
        if not is_block(jobs, uses):
            if asked.get(name := jobs[0].group.name):
                self.refused[name] = _NO_BLOCK
            self._step(jobs[:1], None)
            return 1
        heights = [0, *(bands.rows for bands in Bands.options(jobs))]
        for name in names:
            self._choices[name] += [(jobs[0].group.name, Schedule(band=height)) for height in heights]
        rows = next(reversed(asked.values()), None)  # the latest
        bands = "none were wanted" if rows == 0 else Bands.choose(jobs, self._target, self._threads, rows)
        turns = bands if isinstance(bands, str) else bands.turns(self._target, self._threads, self.channels_first)
        if isinstance(turns, str):
            self.refused |= dict.fromkeys(asked if rows else (), turns)
        for each in [[job] for job in jobs] if isinstance(turns, str) else turns:
            self._step(each, 0 if isinstance(turns, str) or isinstance(bands, str) else bands.rows)
        return len(jobs)

    def _step(self, jobs: Sequence[Job], band: int | None) -> None:
        groups, name = [laid_out(job.group, self.channels_first) for job in jobs], jobs[0].group.name
        if band and (earlier := next((step for step in self.all[-3:] if step.groups[0].name == name), None)):
            self.all.append(earlier._replace(groups=groups))
            return
        kernel = jobs[0].kind.of(self._target, groups[0])
        if (tile := self._asked.get(name, Schedule()).tile) and name not in self.refused:
            if isinstance(tiled := kernel.with_tile(*tile), str):
                self.refused[name] = tiled
            else:
                kernel = tiled
        self.all.append(Step(kernel, replace(kernel.schedule, band=band), groups))
