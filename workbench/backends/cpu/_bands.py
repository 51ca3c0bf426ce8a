"""Running a block of layers over bands of rows, so that what lies between them never leaves the cache.

A block is a convolution, one with a window and a pointwise one, such as expand, depthwise and project. The first two
treat a band as a small image, with their usual padding. That spoils the rows at a cut, so a band has a few to spare,
and the last layer skips those. At the top and the bottom of the image the band moves inward instead of shrinking. So
every band has the same height, and the same three kernels serve for all. Each thread takes whole bands, in buffers of
its own.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, MutableSet, Sequence
from dataclasses import dataclass, replace

from workbench.backends.cpu._jobs import Job
from workbench.backends.cpu._layout import LINE, can_lay_out
from workbench.backends.cpu._target import Target
from workbench.backends.cpu.kernels.kernel import ChannelsFirst, source_of, window_of
from workbench.backends.cpu.kernels.sparse_window import SparseWindow
from workbench.graph._window import Axis, Spread
from workbench.lower._formula import BATCH, ROW
from workbench.lower._places import Buffer, Place, element_bytes
from workbench.lower._program import Contraction, Group
from workbench.lower._view import View

_WORTH = 2  # what lies between a block's layers must be so many times the room in the cache
_MOST_REPEATED = 1.45  # of the first two layers' work


def is_block(jobs: Sequence[Job], uses: Counter[Place]) -> bool:
    groups = [job.group for job in jobs]
    layers = [
        g for g in groups if isinstance(g.anchor, Contraction) and g.anchor.weight.constant and g.frame[BATCH] == 1
    ]
    if len(layers) < 3 or not groups[1].window or groups[2].window or any(job.kind is SparseWindow for job in jobs):
        return False
    if any(group.window and isinstance(group.window[0], Spread) for group in groups):
        return False
    for group, after in itertools.pairwise(groups):
        (stored, *others), source = group.stored, source_of(after)
        between, views = group.places[stored], (group.view(stored), after.view(source))
        alone = not others and between is after.places[source] and uses[between] == 2
        if not alone or not isinstance(between, Buffer) or between.outside or between.columns != group.frame[-1]:
            return False
        if any(view != View.contiguous(view.shape) or math.prod(view.shape) != between.size for view in views):
            return False
        if views[1].shape[-1] != between.columns:
            return False
    return not groups[0].window or groups[0].window[0].outputs == window_of(groups[1])[0].extent


@dataclass(frozen=True)
class Bands:
    """In rows of the block's result."""

    jobs: Sequence[Job]
    height: int  # of the whole
    rows: int  # that a band gives
    above: int  # that it has to spare
    below: int

    @classmethod
    def options(cls, jobs: Sequence[Job]) -> list[Bands]:
        """From the lowest to the highest."""
        axes = _axes(jobs)
        height, width = axes[2].extent, window_of(jobs[1].group)[1].outputs
        first, final, above, below = 0, height - 1, 0, 0  # the rows that the result's first and final rows reach
        for axis, scale in zip(axes[::-1], _scales(axes)[::-1], strict=True):
            first, final = first * axis.stride + axis.offsets[0], final * axis.stride + axis.offsets[-1]
            above, below = max(above, -(first // scale)), max(below, -((axis.extent - 1 - final) // scale))

        # A kernel on planes stores whole vectors, and loads them fastest from the start of a line.
        step = LINE // math.gcd(LINE, width) if issubclass(jobs[2].kind, ChannelsFirst) else 1
        above += -above % step
        return [cls(jobs, height, each, above, below) for each in range(step, height - above - below, step)]

    @classmethod
    def choose(cls, jobs: Sequence[Job], target: Target, threads: int, rows: int | None) -> Bands | str:
        """Of so many `rows`, or else those that fit in the cache and repeat the least work. Or why there are none."""
        options, room = cls.options(jobs), target.l2 * 7 // 8
        if rows is not None:
            step = options[0].rows if options else None
            sizes = f"from {step} to {options[-1].rows} rows, in steps of {step}" if options else "no room"
            return next((each for each in options if each.rows == rows), f"its block's bands have {sizes}")
        between = sum(math.prod(g.frame) * element_bytes(g.operands[g.stored[0]].dtype) for g, _ in jobs[:2])
        if between < _WORTH * room:
            return "they would not pay"
        options = [each for each in options if between * each.span <= room * each.height and each.suit(threads)]
        best = min(options, key=lambda bands: bands.repeated, default=None)
        return best if best and best.repeated <= _MOST_REPEATED else "they would not pay"

    @property
    def span(self) -> int:
        return self.above + self.rows + self.below

    @property
    def firsts(self) -> list[int]:
        """The last band overlaps the one before it."""
        return [min(first, self.height - self.rows) for first in range(0, self.height, self.rows)]

    @property
    def repeated(self) -> float:
        return len(self.firsts) * self.span / self.height

    def suit(self, threads: int) -> bool:
        """Each has as many bands, and the two that overlap go to the same one."""
        each, left = divmod(len(self.firsts), threads)
        return not left and (each > 1 or self.height % self.rows == 0)

    def turns(self, target: Target, threads: int, channels_first: MutableSet[Place]) -> list[list[Job]] | str:
        """For each step, a job for each thread that has a band left. Their buffers join `channels_first`."""
        firsts, shares = self.firsts, []
        for thread in range(min(threads, len(firsts))):
            buffers = list(self._buffers(thread, channels_first))
            count, more = divmod(len(firsts), threads)
            own = firsts[thread * count + min(thread, more) :][: count + (thread < more)]
            shares.append([job for first in own for job in self._band(first, *buffers)])
        found = [[job for job in share if job and can_lay_out(job.group, channels_first)] for share in shares]
        if list(map(len, found)) != list(map(len, shares)) or any(job.misfits(channels_first) for job in found[0][:3]):
            return "an operand of its block does not lie in rows that a band can take"
        if reason := next(filter(None, (job.kind.refusal(job.group, target) for job in found[0][:3])), None):
            return f"for so few rows, {reason}"
        return [[job for job in step if job] for step in itertools.zip_longest(*found)]

    def _heights(self) -> list[int]:
        """Of each layer's source, in a band."""
        axes = _axes(self.jobs)
        return [
            axis.extent - (self.height - self.span) * scale for axis, scale in zip(axes, _scales(axes), strict=True)
        ]

    def _buffers(self, thread: int, channels_first: MutableSet[Place]) -> Iterator[Buffer]:
        for job, axis, height in zip(self.jobs, _axes(self.jobs)[1:], self._heights()[1:], strict=False):
            whole = job.group.places[job.group.stored[0]]
            assert isinstance(whole, Buffer)
            name = whole.name + f", thread {thread}" * (thread > 0)
            yield (band := Buffer(name, whole.dtype, (whole.rows // axis.extent * height, whole.columns)))
            if whole in channels_first:
                channels_first.add(band)

    def _band(self, first: int, *buffers: Buffer) -> Iterator[Job | None]:
        axes, heights, top = _axes(self.jobs), self._heights(), min(max(first - self.above, 0), self.height - self.span)
        sources = [
            range(top * scale, top * scale + height) for scale, height in zip(_scales(axes), heights, strict=True)
        ]
        given = range(first, first + self.rows)
        rows = itertools.chain(itertools.pairwise(sources), [(given, given)])
        for layer, (job, axis, (read, written)) in enumerate(zip(self.jobs, axes, rows, strict=True)):
            group = _rows(job.group, axis, read, written) if min(heights) > 0 else None
            if group and layer > 0:
                source = group.view(source_of(group))
                skipped = (first - top) * buffers[1].size // self.span * (layer == 2)
                group = group.using(
                    source_of(group), buffers[layer - 1], View(View.contiguous(source.shape).axes, skipped)
                )
            if group and layer < 2:
                group = group.using(group.stored[0], buffers[layer], View.contiguous(group.frame))
            yield Job(group, job.kind) if group else None


def _axes(jobs: Sequence[Job]) -> list[Axis]:
    """Each layer's vertical one."""
    head, middle = jobs[0].group.window, window_of(jobs[1].group)[0]
    return [head[0] if head else Axis(middle.extent, 1), middle, Axis(middle.outputs, 1)]


def _scales(axes: Sequence[Axis]) -> list[int]:
    """How many rows of each layer's source go to one of the block's result."""
    return [math.prod(axis.stride for axis in axes[index:]) for index in range(len(axes))]


def _rows(group: Group, axis: Axis, read: range, written: range) -> Group | None:
    """The same layer on some rows of its source, for some of its result."""

    def cut(view: View, height: int, kept: range) -> View | None:
        batch, rows, *others = view.shape
        apart = view.reshaped((batch, height, rows // height, *others))
        some = apart and apart.sliced(ROW, kept)
        return some and some.reshaped((batch, len(kept) * rows // height, *others))

    anchor = group.anchor
    assert isinstance(anchor, Contraction)
    frame = 1, group.frame[ROW] // axis.outputs * len(written), group.frame[-1]
    shorter = group.reframed(frame, lambda view: cut(view, axis.outputs, written))
    views = {at: cut(group.view(at), axis.extent, read) for at in (anchor.source, anchor.zero) if at is not None}
    if not shorter or not all(views.values()):
        return None
    window = anchor.window and (replace(axis, extent=len(read)), anchor.window[1])
    return shorter.seeing(
        {at: view for at, view in views.items() if view}, anchor=replace(anchor, window=window, padded=())
    )
