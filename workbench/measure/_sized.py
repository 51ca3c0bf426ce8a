"""The type and the size of each value, for inputs of given sizes. Nothing is run."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.graph._model import Model
from workbench.graph._nodes import describe_type, is_op, name_of, static_shape, values_of
from workbench.graph._shapes import infer_shapes, set_input_shapes
from workbench.graph._symbolic import Facts
from workbench.passes._driver import run_passes
from workbench.passes.rules._fold_constants import FOLD_CONSTANTS
from workbench.runtime._feeds import Shapes


class Sized(NamedTuple):
    type: str  # such as "float32[1, 3]"
    nbytes: int | None


UNKNOWN = Sized("unknown", None)


def sized_values(model: Model, shapes: Shapes, wanted: Iterable[str] | None = None) -> dict[str, Sized]:
    """By name. Some amounts that exporters compute, such as a Pad's, are known only once they are folded. That is
    done if any value that is `wanted`, by default any of the main graph, is left without a size."""
    copy = model.to_ir()
    set_input_shapes(copy.graph, shapes)
    infer_shapes(copy)
    _follow_sizes(copy)
    sized = _as_annotated(copy)
    if all(
        sized[name].nbytes is not None for name in (map(name_of, values_of(copy.graph)) if wanted is None else wanted)
    ):
        return sized
    with contextlib.suppress(WorkbenchError):  # the model may not work at these sizes, which measuring then says
        run_passes(copy, [FOLD_CONSTANTS])
    infer_shapes(copy)
    return sized | {name: each for name, each in _as_annotated(copy).items() if each.nbytes is not None}


def transposed(model: Model) -> list[str]:
    return [name_of(node.outputs[0]) for node in model._ir.graph if is_op(node, "Transpose") and node.outputs[0].name]


def transposed_bytes(model: Model, sized: Mapping[str, Sized]) -> int:
    """What the main graph's Transposes move in one run, as far as their sizes are known."""
    return sum(sized[name].nbytes or 0 for name in transposed(model))


def _follow_sizes(model: ir.Model) -> None:
    """ONNX's inference stops at most sizes that are computed."""
    if all(static_shape(value) is not None for value in values_of(model.graph)) or "" not in model.opset_imports:
        return
    facts = Facts(model.graph, model.opset_imports[""])
    for node in progress("Following sizes", model.graph):
        facts.visit(node)
    for value, shape in facts.shapes.items():
        if shape is not None and len(sizes := [size for size in shape if isinstance(size, int)]) == len(shape):
            value.shape = ir.Shape(sizes)


def _as_annotated(model: ir.Model) -> dict[str, Sized]:
    return {name_of(x): Sized(describe_type(x), _bytes(x)) for graph in model.graphs() for x in values_of(graph)}


def _bytes(value: ir.Value) -> int | None:
    shape, dtype = static_shape(value), value.dtype
    return None if shape is None or dtype is None or dtype.is_string() else math.prod(shape) * dtype.bitwidth // 8
