"""What the stages that run a Program share: its constants, and the checks that its code leaves out."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from workbench._errors import WorkbenchError
from workbench.backends._packing import Packing, Plain
from workbench.backends._partition import Part
from workbench.backends._stage import Memory, Stage, Values
from workbench.graph._dim_order import declared_order, empty_in_order, in_order
from workbench.graph._nodes import constant, name_of, static_shape
from workbench.lower._places import Slot
from workbench.lower._program import Program


class LoweredStage(Stage):
    program: Program

    def __init__(self, part: Part, program: Program, packings: Iterable[Packing]) -> None:
        """It also keeps the weights that no group reads here, since code for other sizes may want them."""
        super().__init__(part)
        self.program, used = program, dict.fromkeys(packings)
        self._arrays = {
            name_of(value): (static_shape(value) or (), declared_order(value), value.dtype and value.dtype.numpy())
            for value in (*part.inputs, *part.outputs)
        }
        operands = (value for node in part.nodes for value in node.inputs if value)
        given = (Slot.of(value) for value in operands if (own := constant(value)) and not own.readable)
        held = {packing.slot for packing in used}
        indices = (check.place for check in program.checks if isinstance(check.place, Slot))
        self.packings = list(dict.fromkeys([*used, *map(Plain, [*indices, *(x for x in given if x not in held)])]))

    def check_constants(self, memory: Memory) -> None:
        for check in self.program.checks:
            if isinstance(check.place, Slot):
                check(check.place.from_raw(memory.constants[Plain(check.place)]))

    def checked_inputs(self, values: Values) -> dict[str, np.ndarray]:
        """In their declared orders. An earlier stage can contradict shape inference, and no kernel would notice."""
        inputs = {}
        for name in self.inputs:
            array, (shape, order, dtype) = np.asarray(values[name]), self._arrays[name]
            if array.shape != shape or array.dtype != dtype:
                raise WorkbenchError(f"'{name}' is {array.dtype}{array.shape}, not {dtype}{shape}.")
            inputs[name] = in_order(array, order)
        for check in self.program.checks:
            if not isinstance(check.place, Slot):
                check(inputs[check.place.name])
        return inputs

    def empty_outputs(self) -> dict[str, np.ndarray]:
        return {name: empty_in_order(*self._arrays[name]) for name in self.outputs}
