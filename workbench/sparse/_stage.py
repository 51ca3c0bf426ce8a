"""A run of sparse operators in a graph. Their sizes depend on the data, so each allocates its own result."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.backends._packing import Plain
from workbench.backends._partition import Part
from workbench.backends._stage import Memory, Runner, Stage
from workbench.backends.cpu._target import Target
from workbench.graph._nodes import constant, name_of, required
from workbench.graph._sparse_ops import SPARSE, SPARSE_OPS
from workbench.lower._places import Slot
from workbench.sparse._arrays import CSR, as_floats, check_shape, from_parts
from workbench.sparse._engine import Engine, result_shape
from workbench.sparse._operators import native_engine

Key = tuple[tuple[str, ...], tuple[int, ...]]  # the names of a sparse tensor's parts, and its shape


def sparse_refusal(node: ir.Node) -> str | None:
    types = {required(node, index).dtype for index in range(len(node.inputs))}
    return None if types <= {ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64, None} else "it is not float32"


class SparseStage(Stage):
    packings: list[Plain]

    def __init__(self, part: Part, backend: str, isa: str | Target | None) -> None:
        super().__init__(part)
        self._engine = native_engine(isa) if backend == "cpu" else Engine()
        self.engine = self._engine.name
        self._constants = {v: recipe for node in part.nodes for v in node.inputs if v and (recipe := constant(v))}
        self.packings = [Plain(Slot.of(value)) for value, recipe in self._constants.items() if not recipe.readable]

    def bind(self, memory: Memory) -> Runner:
        constants = {name_of(v): recipe.evaluate() for v, recipe in self._constants.items() if recipe.readable}
        constants |= {each.slot.name: each.slot.from_raw(memory.constants[each]) for each in self.packings}
        weights: dict[Key, CSR] = {}  # sparse constants are checked at their first use, and not again

        def run(values: Any) -> dict[str, Any]:
            live, checked = constants | {name: values[name] for name in self.inputs}, dict(weights)
            for node in self.part.nodes:
                self._run(node, live, checked)
            weights.update({key: array for key, array in checked.items() if constants.keys() >= set(key[0])})
            return {name: live[name] if live[name].flags.writeable else live[name].copy() for name in self.outputs}

        return self.timed(run)

    def _run(self, node: ir.Node, live: dict[str, Any], checked: dict[Key, CSR]) -> None:
        op, names = SPARSE_OPS[node.op_type], (name_of(value) for value in node.inputs if value)
        operands: list[Any] = []
        for place, kind in enumerate(op.operands):
            own = tuple(itertools.islice(names, op.arity(kind)))
            try:
                if kind != SPARSE:
                    operands.append(as_floats(live[own[0]], f"'{own[0]}'"))
                    continue
                if (key := (own, check_shape(node.attributes.get_ints(f"shape_{place}")))) not in checked:
                    checked[key] = from_parts(live[own[0]], live[own[1]], live[own[2]], key[1], spare=True)
                operands.append(checked[key])
            except WorkbenchError as error:
                raise WorkbenchError(f"The node '{node.name}' cannot take '{', '.join(own)}'. {error}") from error
        if any(each.dtype != np.float32 for each in operands):
            raise WorkbenchError(f"The node '{node.name}' takes float32.")
        shape = result_shape(f"the node '{node.name}'", node.op_type, operands, tuple(node.attributes["shape_y"].value))
        result, results = self._engine.run(node.op_type, operands, shape), tuple(map(name_of, node.outputs))
        if op.result == SPARSE:
            checked[results, shape] = result
        live.update(zip(results, result._parts if op.result == SPARSE else [result], strict=True))
