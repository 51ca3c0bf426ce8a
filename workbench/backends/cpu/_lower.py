"""From steps to kernel calls, in the layouts that were chosen."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from workbench._errors import WorkbenchError
from workbench.backends._backend import Plan
from workbench.backends._packing import Slot
from workbench.backends._partition import Part
from workbench.backends._stage import LayoutChoice
from workbench.backends.cpu._bands import in_bands
from workbench.backends.cpu._choose import Chooser, copy_between
from workbench.backends.cpu._constants import Weights
from workbench.backends.cpu._kernels.copy import Copy
from workbench.backends.cpu._kernels.kernel import Kernel, Weighted
from workbench.backends.cpu._kernels.sparse import Sparse
from workbench.backends.cpu._layout import MOST_BYTES, Kind, Layout
from workbench.backends.cpu._operation import Operation, Place
from workbench.backends.cpu._steps import Step, Steps, Tensor
from workbench.backends.cpu._support import shape_of
from workbench.backends.cpu._target import Target
from workbench.graph._nodes import operand, required

_GROUP_BYTES = 2**22  # a batch runs in groups of images whose largest activation is at most this size


def group_size(part: Part) -> int | None:
    """How many images go through all the layers together. None if the values do not share one batch."""
    shapes = [shape_of(value) for value in (*part.inputs, *(node.outputs[0] for node in part.nodes))]
    if len({shape[0] for shape in shapes}) > 1:
        return None
    batch, largest = shapes[0][0], max(4 * int(np.prod(shape[1:])) for shape in shapes)
    groups = -(-batch // max(1, _GROUP_BYTES // largest))
    return -(-batch // groups)


class Lowering:
    def __init__(self, part: Part, plan: Plan, target: Target, threads: int, layout: str | None) -> None:
        self._plan, self._target, self._threads = plan, target, threads
        self._copies: dict[tuple[Tensor, Kind], Place] = {}
        self.images = group_size(part)
        self.operations: list[Operation] = []
        self.layouts: dict[str, LayoutChoice] = {}

        steps = Steps(part, plan).all
        self._names = {step.result.buffer for step in steps}  # of buffers in the arena
        self._chooser = Chooser(steps, target, layout)
        for step in steps:
            self._lower(step)
        self.operations = list(in_bands(self.operations, self._fresh))

    def _lower(self, step: Step) -> None:
        option, kind = self._chooser.option(step), self._chooser.kind
        kernel = option.kernel(step, self._target, self._threads, self.images)
        self._check_size(step.result, kernel.result)
        readable = option.can_read(step.source, kind(step.source))
        source = _place(step.source) if readable else self._copied(step.source, option.reads)
        residual = None
        if other := step.residual:
            readable = kind(other) is option.writes and not other.outside
            residual = _place(other) if readable else self._copied(other, option.writes)

        final = replace(_place(step.result), offset=4 * (step.channel or 0) * kernel.result.channel_step)
        result = final if option.writes is kind(step.result) else self._fresh(step.result.buffer, option.writes.name)
        self.operations.append(
            Operation(step.name, kernel, source, result, residual, self._weights(step, kernel), step.bounds)
        )
        if result != final:
            self._copy(step.result, option.writes, kind(step.result), result, final)
        if not isinstance(kernel, Copy):
            self.layouts[step.name] = LayoutChoice(option.reads.name, option.writes.name, self._chooser.reason(step))

    def _weights(self, step: Step, kernel: Kernel) -> Weights | None:
        if (layer := step.layer) is None:
            return None
        assert isinstance(kernel, Weighted)
        bias = Slot.of(given) if (given := operand(layer.node, 2)) else None
        zeros = self._plan[layer.name].zeros if isinstance(kernel, Sparse) else None
        return Weights(kernel, Slot.of(required(layer.node, 1)), layer.output_axis, bias, zeros)

    def _copied(self, tensor: Tensor, kind: Kind) -> Place:
        """In the arena, in this layout. Later readers share the copy."""
        if (tensor, kind) not in self._copies:
            self._copies[tensor, kind] = place = self._fresh(tensor.buffer, kind.name)
            self._copy(tensor, self._chooser.kind(tensor), kind, _place(tensor), place)
        return self._copies[tensor, kind]

    def _copy(self, tensor: Tensor, before: Kind, after: Kind, source: Place, result: Place) -> None:
        layouts = before.of(tensor.shape, self.images), after.of(tensor.shape, self.images)
        self._check_size(tensor, layouts[1])
        self.operations.append(
            Operation(tensor.buffer, copy_between(self._target, self._threads, *layouts), source, result)
        )

    def _fresh(self, name: str, suffix: str) -> Place:
        while name in self._names:
            name = f"{name}, {suffix}"
        self._names.add(name)
        return Place(name)

    def _check_size(self, tensor: Tensor, layout: Layout) -> None:
        if layout.nbytes > MOST_BYTES:  # only where the batch cannot be cut into groups
            raise WorkbenchError(f"'{tensor.buffer}' would take more than 4 GiB. Compile for a smaller batch.")


def _place(tensor: Tensor) -> Place:
    return Place(tensor.buffer, tensor.outside)
