"""The edits that the layout passes share. Each gives its new values their types and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from workbench.constants._recipe import literal
from workbench.graph._nodes import argument, constant, only_reader, operand, required
from workbench.graph._permutations import Perm, inverse, is_identity, permute
from workbench.graph._portable import DOMAIN, VERSION
from workbench.passes._editor import Editor


def transposed(before: ir.Node, value: ir.Value, perm: Perm, editor: Editor) -> ir.Value:
    """A constant that nothing else reads is transposed lazily, here. For a shared one, `fold-constants` decides."""
    if is_identity(perm):
        return value
    if value.is_initializer() and only_reader(value) and (recipe := constant(value)) and not recipe.dtype.is_string():
        return editor.add_constant(before, f"{value.name}.transposed", recipe.transpose(*perm))
    result = editor.add_node(before, f"{value.name}.transposed", "Transpose", [value], {"perm": perm})
    result.type, result.shape = value.type, permuted_shape(value, perm)
    return result


def permute_input(node: ir.Node, position: int, perm: Perm, editor: Editor) -> None:
    editor.set_input(node, position, transposed(node, required(node, position), perm, editor))


def permute_result(value: ir.Value, perm: Perm, editor: Editor) -> None:
    """Its node now gives the value with its axes in the order `perm`. A Transpose gives its readers the old one."""
    if not is_identity(perm):
        editor.add_after(value, "permuted", "Transpose", {"perm": inverse(perm)})
        value.shape = permuted_shape(value, perm)


def permuted_shape(value: ir.Value, perm: Perm) -> ir.Shape | None:
    fits = value.shape is not None and len(value.shape) == len(perm)
    return ir.Shape(permute(value.shape.dims, perm)) if value.shape is not None and fits else None


def unsqueezed(before: ir.Node, value: ir.Value, axes: Sequence[int], editor: Editor) -> ir.Value:
    assert value.shape is not None
    old = iter(value.shape)
    dims = [1 if axis in axes else next(old) for axis in range(len(value.shape) + len(axes))]
    result = editor.add_node(before, f"{value.name}.unsqueezed", "Unsqueeze", [value], {})
    result.type, result.shape = value.type, ir.Shape(dims)
    node = result.producer()
    assert node is not None
    set_argument(node, "axes", 1, axes, editor)
    return result


def become(node: ir.Node, op_type: str, editor: Editor, domain: str = "") -> None:
    """Change its operator. It keeps its name and its notes, by which plans and reports know it."""
    node.domain, node.op_type, node.version = domain, op_type, None
    if domain:
        editor.model.opset_imports[DOMAIN] = VERSION


def become_reshape(node: ir.Node, target: Sequence[int], editor: Editor) -> None:
    become(node, "Reshape", editor)
    node.attributes.clear()
    set_argument(node, "shape", 1, target, editor)


def become_unsqueeze(node: ir.Node, axes: Sequence[int], editor: Editor) -> None:
    become(node, "Unsqueeze", editor)
    node.attributes.clear()
    old = operand(node, 1)
    node.resize_inputs(1)
    editor.drop_if_unused(old)
    set_argument(node, "axes", 1, axes, editor)


def set_argument(node: ir.Node, name: str, position: int, values: Any, editor: Editor, dtype: Any = np.int64) -> None:
    """As an attribute or an input, whichever this opset has."""
    if name in onnx.defs.get_schema(node.op_type, editor.opset).attributes:
        node.attributes[name] = ir.convenience.convert_attribute(name, np.asarray(values).tolist())
    else:
        editor.set_input(node, position, editor.add_constant(node, f"{node.name}.{name}", literal(values, dtype)))


def permute_argument(node: ir.Node, name: str, position: int, places: Sequence[int], editor: Editor) -> None:
    """Pick these places of a vector: now if it is known, and otherwise when the graph runs."""
    if (known := argument(node, name, position)) is not None:
        set_argument(node, name, position, known.ravel()[list(places)], editor, known.dtype)
    elif (vector := operand(node, position)) is not None:
        indices = editor.add_constant(node, f"{node.name}.places", literal(places, np.int64))
        picked = editor.add_node(node, f"{vector.name}.permuted", "Gather", [vector, indices], {})
        picked.type, picked.shape = vector.type, ir.Shape([len(places)])
        editor.set_input(node, position, picked)
