"""Graphs of sparse operators. A sparse tensor enters and leaves one as three plain tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, check_count
from workbench.graph._model import Model
from workbench.graph._names import Names
from workbench.graph._portable import DOMAIN, VERSION
from workbench.graph._sparse_ops import PARTS, SINCE, SPARSE, SPARSE_OPS
from workbench.graph.io._load import load_ir
from workbench.sparse._arrays import MOST, Compressed, Shape, as_floats, as_indices, check_shape
from workbench.sparse._convert import csr

_TYPES = (ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT32)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A placeholder, or what an operator will make of some. It has no values."""

    shape: Shape
    is_sparse: bool
    name: str | None = None  # of a placeholder
    nonzeros: int | None = None  # the most that a sparse placeholder takes
    _op_type: str | None = field(default=None, repr=False)
    _operands: tuple[Any, ...] = field(default=(), repr=False)

    __array_ufunc__ = None

    def feeds(self, array: Any) -> dict[str, np.ndarray]:
        """The feeds that give a placeholder this value."""
        if self.name is None:
            raise WorkbenchError("Only a placeholder takes feeds.")
        value = csr(array) if self.is_sparse else as_floats(array, f"'{self.name}'")
        if value.shape != self.shape:
            raise WorkbenchError(f"The placeholder '{self.name}' has shape {self.shape}, not {value.shape}.")
        if isinstance(value, np.ndarray):
            return {self.name: value.astype(np.float32, copy=False)}
        if (spare := (self.nonzeros or 0) - value.nnz) < 0:
            raise WorkbenchError(f"'{self.name}' has room for {self.nonzeros:,} entries, not {value.nnz:,}.")
        parts = (
            np.pad(value.data.astype(np.float32), (0, spare)),
            np.pad(value.indices, (0, spare)),
            value.indptr.copy(),
        )
        return {f"{self.name}_{part}": each for part, each in zip(PARTS, parts, strict=True)}


def placeholder(name: str, shape: Sequence[int], nonzeros: int) -> Tensor:
    """A sparse input of up to `nonzeros` entries: the inputs `<name>_data`, `<name>_indices` and `<name>_indptr`."""
    return Tensor(check_shape(shape), True, _checked_name(name), check_count("nonzeros", nonzeros, MOST))


def dense_placeholder(name: str, shape: Sequence[int]) -> Tensor:
    """An ordinary float32 input."""
    if (sizes := as_indices(shape, "shape")).ndim != 1 or (sizes < 0).any():
        raise WorkbenchError(f"shape is a list of sizes, none negative, not {shape!r:.200}.")
    return Tensor(tuple(sizes.tolist()), False, _checked_name(name))


def model(**outputs: Tensor) -> Model:
    """The model that computes these tensors, by name, from their placeholders. Arrays among the operands are its
    weights. A sparse output is three, named like a placeholder's inputs."""
    if not outputs or not all(isinstance(each, Tensor) and each._op_type for each in outputs.values()):
        raise WorkbenchError("Give the results of operators on placeholders by name, as in model(y=csrmm(a, b)).")
    graph = ir.Graph([], [], nodes=[], opset_imports={"": SINCE, DOMAIN: VERSION}, name="sparse")
    values: dict[int, list[ir.Value]] = {}
    waiting: list[Any] = list(reversed(outputs.values()))
    while waiting:
        if missing := [each for each in getattr(waiting[-1], "_operands", ()) if id(each) not in values]:
            waiting += reversed(missing)
        elif id(item := waiting.pop()) not in values:
            values[id(item)] = _add(
                graph, item, [value for x in getattr(item, "_operands", ()) for value in values[id(x)]]
            )
    for name, tensor in outputs.items():
        if values[id(tensor)][0].is_graph_output():
            raise WorkbenchError(f"The output '{name}' is the same tensor as an earlier one.")
        for value, own in zip(values[id(tensor)], _names(name, tensor), strict=True):
            value.name = own
            graph.outputs.append(value)
    interface = [value.name for value in (*graph.inputs, *graph.outputs)]
    if twice := [name for name in interface if interface.count(name) > 1]:
        raise WorkbenchError(f"Two of the placeholders and outputs are named '{twice[0]}'.")
    constants = [value for own in values.values() for value in own if value.const_value is not None]
    Names(
        [*graph.inputs, *graph.outputs, *constants, *(v for n in graph for v in n.outputs if not v.is_graph_output())]
    )
    for value in constants:
        graph.register_initializer(value)
    return Model(load_ir(ir.Model(graph, ir_version=8, producer_name="onnx-workbench"))._ir, "sparse")


def _add(graph: ir.Graph, item: Any, inputs: list[ir.Value]) -> list[ir.Value]:
    if not isinstance(item, Tensor):
        data, *rest = csr(item)._parts if isinstance(item, Compressed) else [item]
        arrays = zip(_names("weight", item), [data.astype(np.float32), *rest], strict=True)
        return [ir.val(name, const_value=ir.Tensor(array)) for name, array in arrays]
    shapes: list[Any] = [[item.nonzeros], [item.nonzeros], [item.shape[0] + 1]] if item.is_sparse else [item.shape]
    names = _names(item.name or str(item._op_type), item)
    made = [ir.val(name, dtype, ir.Shape(shape)) for name, dtype, shape in zip(names, _TYPES, shapes, strict=False)]
    if item._op_type is None:
        graph.inputs.extend(made)
        return made
    kinds = zip(item._operands, SPARSE_OPS[item._op_type].operands, strict=True)
    given = {f"shape_{place}": each.shape for place, (each, kind) in enumerate(kinds) if kind == SPARSE}
    name = f"{item._op_type}_{len(graph)}"
    graph.append(
        ir.node(item._op_type, inputs, given | {"shape_y": item.shape}, domain=DOMAIN, outputs=made, name=name)
    )
    return made


def _names(name: str, item: Any) -> list[str]:
    is_sparse = item.is_sparse if isinstance(item, Tensor) else isinstance(item, Compressed)
    return [f"{name}_{part}" for part in PARTS] if is_sparse else [name]


def _checked_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise WorkbenchError(f"A placeholder's first argument is its name, not {name!r:.80}.")
    return name
