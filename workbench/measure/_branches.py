"""Which branches and loop bodies a run goes through."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench.graph._model import Model
from workbench.graph._names import name_everything
from workbench.graph._nodes import is_op, is_random, name_of, reads, required, static_shape
from workbench.graph._shapes import infer_shapes
from workbench.graph._symbolic import Facts
from workbench.runtime._weights import flattened

_CONTROL = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}


@dataclass(frozen=True)
class Branch:
    name: str
    within: int | None  # the branch that it lies in
    is_settled: bool  # no input has a say in whether it runs


class Traced:
    """A model with one more `output`, which has a 1 for each of the `branches` that ran. Or the model itself."""

    def __init__(self, model: Model) -> None:
        self.model, self.output, self.branches = model, "", list[Branch]()
        graphs = model._ir.graph, *model._ir.functions.values()
        if not any(is_op(node, *_CONTROL) for graph in graphs for node in graph):
            return
        copy = flattened(model)
        self._settled, self._opset = _settled(copy.clone()), copy.opset_imports.get("", 0)
        self._count = sum(len(_CONTROL[node.op_type]) for node in copy.graph.all_nodes() if is_op(node, *_CONTROL))
        if self._count:
            self._names = name_everything(copy)[1]
            self.output, self.model = name_of(self._trace(copy.graph, None)), Model(copy, model._label)

    def missed(self, ran: Collection[int]) -> list[str]:
        """The outermost of those that could have run, and did not."""
        return [
            each.name
            for at, each in enumerate(self.branches)
            if at not in ran and not each.is_settled and (each.within is None or each.within in ran)
        ]

    def _trace(self, graph: ir.Graph, own: int | None) -> ir.Value:
        """Each graph gives a row: its own mark, and those of its subgraphs. A loop stacks its body's rows."""

        def add(op_type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
            graph.append(node := ir.node(op_type, inputs, attributes))  # type: ignore[arg-type]
            node.outputs[0].name = self._names.fresh("ran")
            return node.outputs[0]

        def number(array: np.ndarray) -> ir.Value:
            return add("Constant", value=ir.Tensor(array))

        rows = [number(np.array([[at == own for at in range(self._count)]], np.float32))]
        for node in [node for node in graph if is_op(node, *_CONTROL)]:
            for key in _CONTROL[node.op_type]:
                name = f"the {key} of the {node.op_type} node '{node.name}'"
                self.branches.append(Branch(name, own, node.name in self._settled))
                self._trace(node.attributes[key].as_graph(), len(self.branches) - 1)
            for key in node.attributes.keys() & {"scan_output_axes", "scan_output_directions"}:
                node.attributes[key] = ir.AttrInt64s(key, [*node.attributes[key].value, 0])
            node.resize_outputs(len(node.outputs) + 1)
            node.outputs[-1].name = self._names.fresh("ran")
            rows.append(add("Reshape", node.outputs[-1], number(np.array([-1, self._count], np.int64))))
        stacked = add("Concat", *rows, axis=0)
        if self._opset < 18:
            row = add("ReduceMax", stacked, axes=[0])
        else:
            row = add("ReduceMax", stacked, number(np.zeros(1, np.int64)))
        row.type, row.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([1, self._count])
        graph.outputs.append(row)
        return row


def _settled(model: ir.Model) -> set[str]:
    """The nodes whose way is fixed by constants and static sizes. Exporters leave many."""
    infer_shapes(model)
    facts, settled = Facts(model.graph, model.opset_imports.get("", 0)), set()
    varying = {value for graph in model.graphs() for value in graph.inputs}
    for node in model.graph.all_nodes():
        facts.visit(node)
        if is_op(node, "If", "Loop") and varying.isdisjoint(node.inputs[:2]):
            settled.add(name_of(node))
        content = facts.content(node.outputs[0]) if node.outputs else None
        is_known = content is not None and all(isinstance(each, int | np.integer | np.bool_) for each in content.flat)
        is_known |= is_op(node, "Shape", "Size") and static_shape(required(node, 0)) is not None
        if not is_known and (is_random(node) or not varying.isdisjoint(reads(node))):
            varying.update(node.outputs)
    return settled
