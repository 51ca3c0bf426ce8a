"""One of the two graphs on show, and what a click on one of its boxes tells."""

from __future__ import annotations

import base64
import dataclasses
import functools
import io
import re
import uuid
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._display import Table, counted
from workbench._errors import WorkbenchError
from workbench.constants._constant import Constant, type_of
from workbench.constants._recipe import Recipe
from workbench.graph._changes import corner
from workbench.graph._drawing import Drawing
from workbench.graph._model import Model
from workbench.graph._nodes import describe_type, held_by, name_of, values_of
from workbench.graph._outline import folds_of
from workbench.graph._shapes import infer_shapes, set_input_shapes
from workbench.measure._configuration import Configuration
from workbench.runtime._code import Code, Settings
from workbench.runtime._compile import plan_code
from workbench.runtime._examples import usual_shapes
from workbench.runtime._feeds import Shapes

_SIDE, _MOST_LINES, _MOST_STEPS, _MOST_INPUTS = 64, 1500, 30, 8
_DIRECTIVE = re.compile(r"\s+\.|\.LCPI|\s*$")  # and the labels of constants
_NEGATIVE, _POSITIVE = np.array([213, 94, 0]), np.array([0, 114, 178])


class Side:
    def __init__(self, model: Model, shapes: Shapes | None) -> None:
        self.model, self._shapes, self.key = model, shapes, uuid.uuid4().hex
        self.drawing = Drawing.of(model._ir.graph)
        self._planned: tuple[str, dict[str, Any], Code] | None = None  # for the latest backend and passes

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        folds = folds_of(
            [box.op_type if box.role == "node" else f"{box.role} {at}" for at, box in enumerate(self.drawing.boxes)]
        )
        return {"key": self.key, "boxes": self.drawing.boxes, "folds": [dataclasses.asdict(fold) for fold in folds]}

    def details(self, index: int) -> dict[str, Any]:
        if not isinstance(node := self.drawing.items[index], ir.Node):
            return {"tables": [Table("Value", ["Name", "Type"], [(node.name, self._type(node))]).plain()]}
        values = [("input", value) for value in node.inputs if value] + [("output", value) for value in node.outputs]
        tables = [
            Table(
                "Values", ["Role", "Name", "Type"], [(role, value.name, self._type(value)) for role, value in values]
            ),
            Table("Attributes", ["Name", "Value"], [(name, _shown(each)) for name, each in node.attributes.items()]),
        ]
        pictures = []
        for value in list(filter(None, node.inputs))[:_MOST_INPUTS]:
            if recipe := held_by(value):
                (chain,) = (constant := Constant(recipe))._tables()
                title = f"'{value.name}': {constant._headline()}"
                tables.append(Table(title, chain.header, chain.rows[-_MOST_STEPS:], folded=not constant.pending))
                pictures += _pictures(name_of(value), recipe)
        return {"tables": [table.plain() for table in tables if table.rows], "pictures": pictures}

    def code(self, index: int, configuration: Configuration) -> dict[str, str]:
        """For one thread."""
        name = name_of(node := self.drawing.items[index])
        if not isinstance(node, ir.Node):
            return {}
        try:
            code = self._plan(configuration.backend, configuration.compiling)
        except WorkbenchError as error:
            return {"title": f"It does not compile. {error}"}
        if reason := code.fallbacks.get(name):
            return {"title": f"It runs in ONNX Runtime: {reason}."}
        for stage in code.stages:
            for own in (each for each in stage.part.nodes if each.name == name):
                what, text = stage.listing(own)
                lines = [line for line in text.expandtabs().splitlines() if not _DIRECTIVE.match(line)]
                more = [f"... and {counted(len(lines) - _MOST_LINES, 'more line')}"] * (len(lines) > _MOST_LINES)
                return {"title": f"It runs in {what}.", "text": "\n".join(lines[:_MOST_LINES] + more)}
        return {"title": "It has no code: compiling folds it away."}

    def _plan(self, backend: str, passes: dict[str, Any]) -> Code:
        if self._planned is None or self._planned[:2] != (backend, passes):
            sizes = usual_shapes(self.model._ir.graph, self._shapes)
            self._planned = backend, passes, plan_code(self.model, sizes, Settings(backend, 1, None, None), **passes)
        return self._planned[2]

    def _type(self, value: ir.Value) -> str:
        return self._types.get(name_of(value), "unknown")

    @functools.cached_property
    def _types(self) -> dict[str, str]:
        copy = self.model.to_ir()
        set_input_shapes(copy.graph, self._shapes or {})
        infer_shapes(copy)
        return {name_of(value): describe_type(value) for value in values_of(copy.graph)}


def _shown(attribute: ir.Attr) -> str:
    if attribute.type == ir.AttributeType.GRAPH:
        return f"a graph of {counted(len(attribute.as_graph()), 'node')}"
    if attribute.type == ir.AttributeType.TENSOR:
        return f"{attribute.value.dtype.numpy()}{list(attribute.value.shape)}"
    return f"{attribute.value!s:.200}"


def _pictures(name: str, recipe: Recipe) -> list[dict[str, str]]:
    """A corner of it, with a row for each index of its first axis. Zero is transparent, to suit any theme."""
    from PIL import Image

    if not recipe.readable or recipe.dtype.is_string() or recipe.dtype.numpy().kind == "c" or 0 in recipe.shape:
        return []
    part = np.atleast_2d(corner(recipe, _SIDE).evaluate().astype(np.float64))
    if (matrix := np.nan_to_num(part.reshape(len(part), -1)[:, :_SIDE])).size <= 8:
        return [{"caption": f"{name} = {np.array2string(matrix.ravel(), precision=4)}"}]
    sizes = np.abs(matrix) / (np.abs(matrix).max() or 1)
    pixels = np.dstack(
        [np.where(matrix[..., None] < 0, _NEGATIVE, _POSITIVE), (matrix != 0) * (70 + 185 * np.sqrt(sizes))]
    )
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "png")
    caption = f"{name}, {type_of(recipe)}. Of this corner {np.mean(matrix == 0):.0%} is zero; blue is positive."
    return [{"caption": caption, "source": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}]
