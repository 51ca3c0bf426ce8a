"""One of the two graphs on show, and what a click on one of its boxes tells."""

from __future__ import annotations

import base64
import dataclasses
import functools
import io
import uuid
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._display import Table, counted, printable
from workbench.constants._constant import Constant, type_of
from workbench.constants._recipe import Recipe
from workbench.graph._changes import corner
from workbench.graph._drawing import Drawing
from workbench.graph._model import Model
from workbench.graph._nodes import held_by, name_of
from workbench.measure._sized import UNKNOWN, Sized, sized_values
from workbench.runtime._feeds import Shapes
from workbench.widgets.explorer._levels import Levels

_SIDE, _MOST_STEPS, _MOST_INPUTS = 64, 30, 8
_NEGATIVE, _POSITIVE = np.array([213, 94, 0]), np.array([0, 114, 178])


class Side:
    def __init__(self, model: Model, shapes: Shapes) -> None:
        self.model, self._shapes, self.key = model, shapes, uuid.uuid4().hex
        self.drawing = Drawing(model._ir.graph)
        folds = [dataclasses.asdict(fold) for fold in self.drawing.folds]
        self.data = {"key": self.key, "boxes": self.drawing.boxes, "folds": folds}
        self._sized: dict[str, Sized] | None = None

    @functools.cached_property
    def levels(self) -> Levels:
        return Levels(self.model, self._shapes)

    @property
    def sized(self) -> dict[str, Sized]:
        """It takes longer than the passes do, so the graph is drawn without it first."""
        if self._sized is None:  # `cached_property` would have every other side wait too, before Python 3.12
            self._sized = sized_values(self.model, self._shapes)
        return self._sized

    def sizes(self) -> list[tuple[list[str], int | None]]:
        """For each box: its results' types, and the bytes of those and of the weights that it reads."""
        found = []
        for item in self.drawing.items:
            results = item.outputs if isinstance(item, ir.Node) else [item]
            weights = {x for x in item.inputs if x and x.is_initializer()} if isinstance(item, ir.Node) else ()
            own = [self.sized.get(name_of(value), UNKNOWN) for value in (*results, *weights)]
            known = [each.nbytes for each in own if each.nbytes is not None]
            found.append(([printable(each.type) for each in own[: len(results)]], sum(known) if known else None))
        return found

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

    def _type(self, value: ir.Value) -> str:
        return self.sized.get(name_of(value), UNKNOWN).type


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
