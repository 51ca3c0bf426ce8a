"""The graph after each pass that changes it: its layouts, its Transposes and the bytes that they move."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from workbench.graph._model import Model, check_model
from workbench.graph._nodes import is_op, name_of, rank, reads
from workbench.graph._permutations import CHANNELS_FIRST, CHANNELS_LAST
from workbench.graph._portable import define_operators
from workbench.graph._shapes import infer_shapes, set_input_shapes
from workbench.measure._machine import describe_machine
from workbench.measure._record import Record
from workbench.measure._sized import UNKNOWN, sized_values, transposed
from workbench.passes._driver import run_passes
from workbench.passes._pipeline import choose_passes
from workbench.passes.layout._channel_axes import channel_axes
from workbench.runtime._examples import usual_shapes
from workbench.runtime._feeds import Shapes

Row = dict[str, Any]


def trace_layouts(
    model: Model,
    shapes: Shapes | None = None,
    *,
    passes: Iterable[str] | None = None,
    disable: Iterable[str] | None = None,
    layout: str | None = None,
) -> Record:
    """Run the passes as `wb.optimize` does, and record the main graph as given and after each pass that changes it.

    `shapes` only serves to count bytes. What it leaves out is sized as in `example_feeds`.
    """
    check_model(model)
    copy, chosen = model.to_ir(), choose_passes(passes, disable, False, layout)
    sizes = usual_shapes(copy.graph, shapes)
    tables: dict[str, list[Row]] = {"steps": [], "nodes": [], "edges": []}
    last_wiring = None

    def watch(name: str, _pool: object) -> None:
        nonlocal last_wiring
        wiring = [(node.name, node.op_type, [name_of(v) for v in node.inputs if v]) for node in copy.graph]
        if wiring != last_wiring:
            last_wiring, step = wiring, len(tables["steps"])
            nodes, edges = _snapshot(copy, sizes)
            moved = [row["bytes"] for row in nodes if row["role"] == "transpose"]
            counts = {"transposes": len(moved), "bytes": sum(filter(None, moved)), "unsized": moved.count(None)}
            tables["steps"].append({"step": step, "pass": name if step else "as given", "nodes": len(wiring), **counts})
            tables["nodes"] += [{"step": step, **row} for row in nodes]
            tables["edges"] += [{"step": step, **row} for row in edges]

    run_passes(copy, chosen, watch=watch)
    settings = {"model": model._label, "shapes": {name: list(shape) for name, shape in sizes.items()}, "layout": layout}
    return Record("layouts", describe_machine(), settings, tables)


def _snapshot(model: ir.Model, shapes: Shapes) -> tuple[list[Row], list[Row]]:
    """A row for each input, node and output, and the edges between them by position.

    Of the nodes that no input reaches, only Transposes are kept.
    """
    model = model.clone()
    define_operators(model)
    sizes = sized_values(whole := Model(model, ""), shapes, transposed(whole))
    set_input_shapes(model.graph, shapes)
    infer_shapes(model)
    axes, places = channel_axes(model), dict[ir.Value, int]()
    nodes: list[Row] = []
    edges: list[Row] = []

    def add(role: str, name: str, op_type: str | None, operands: Iterable[ir.Value], result: ir.Value) -> None:
        sources = dict.fromkeys(places[value] for value in operands if value in places)
        edges.extend({"source": source, "target": len(nodes)} for source in sources)
        layout = {(rank(result) or 0) - 1: CHANNELS_LAST, 1: CHANNELS_FIRST}.get(axes.get(result, 0))
        layout = layout if (rank(result) or 0) > 2 else None
        size = sizes.get(name_of(result), UNKNOWN).nbytes
        nodes.append({"role": role, "name": name, "op_type": op_type, "layout": layout, "bytes": size})

    for value in model.graph.inputs:
        if not value.is_initializer():
            places[value] = len(nodes)
            add("input", name_of(value), None, (), value)
    for node in model.graph:
        role = "transpose" if is_op(node, "Transpose") else "operator"
        if node.outputs and (role == "transpose" or any(value in places for value in reads(node))):
            add(role, name_of(node), node.op_type, reads(node), node.outputs[0])
            places |= dict.fromkeys(node.outputs, len(nodes) - 1)
    for value in model.graph.outputs:
        add("output", name_of(value), None, [value], value)
    return nodes, edges
