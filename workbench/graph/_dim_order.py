"""Dim order: a value's axes as they lie in memory, from the outermost in. Its shape does not change with it.

A user declares it for inputs and outputs, where it is saved as a note on the value. Inside a graph only a dim-order
copy or view gives a result that is not contiguous.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError, check_choice
from workbench.graph._nodes import describe_type, name_of, rank, values_of
from workbench.graph._permutations import (
    CHANNELS_FIRST,
    IMAGE_RANKS,
    LAYOUTS,
    Perm,
    check_permutation,
    identity,
    inverse,
    is_identity,
    permute,
    to_last,
)

DimOrder = str | Sequence[int]
_NOTE = "onnx-workbench.dim_order"  # a key of a value's metadata


def declared_order(value: ir.Value) -> Perm | None:
    """None for a contiguous value."""
    note = value.metadata_props.get(_NOTE)
    return tuple(json.loads(note)) if note and (value.is_graph_input() or value.is_graph_output()) else None


def declare_order(value: ir.Value, order: Perm | None) -> None:
    value.metadata_props.pop(_NOTE, None)
    if order and not is_identity(order):
        value.metadata_props[_NOTE] = json.dumps(order)


def declared_orders(graph: ir.Graph) -> dict[ir.Value, Perm]:
    return {value: order for value in (*graph.inputs, *graph.outputs) if (order := declared_order(value))}


def declare_orders(graph: ir.Graph, orders: Mapping[str, DimOrder]) -> None:
    if not isinstance(orders, Mapping):
        raise WorkbenchError(f"Dim orders are a dict by name, such as {{'image': 'channels_last'}}, not {orders!r}.")
    interface = {name_of(value): value for value in (*graph.inputs, *graph.outputs)}
    for name, order in orders.items():
        check_choice("input or output", name, interface)
        declare_order(interface[name], _checked(interface[name], order))


def check_declared_orders(model: ir.Model) -> None:
    """Of a model that is being loaded. A note that was left on an inner value means nothing, and is dropped."""
    for position, value in enumerate((*model.graph.inputs, *model.graph.outputs)):
        if note := model.metadata_props.pop(f"{_NOTE}.{position}", None):
            value.metadata_props[_NOTE] = note
    interface = {*model.graph.inputs, *model.graph.outputs}
    for value in (value for graph in model.graphs() for value in values_of(graph) if _NOTE in value.metadata_props):
        note = value.metadata_props.pop(_NOTE)
        if value in interface:
            try:
                order = json.loads(note)
            except (ValueError, RecursionError):
                order = [note]
            declare_order(value, _checked(value, order))


def move_orders_to_model(model: ir.Model) -> None:
    """For the text form, in which only the model has notes. Inputs and then outputs go by position."""
    interface = (*model.graph.inputs, *model.graph.outputs)
    for position, value in enumerate(interface):
        if order := declared_order(value):
            model.metadata_props[f"{_NOTE}.{position}"] = json.dumps(order)


def resolve_order(what: str, order: DimOrder, count: int) -> Perm:
    if not isinstance(order, str):
        return check_permutation(what, order, count)
    check_choice("dim order", order, LAYOUTS)
    if order != CHANNELS_FIRST and count not in IMAGE_RANKS:
        raise WorkbenchError(f"{what} cannot be '{order}', which is for 3 to 5 axes: it has {count}.")
    return identity(count) if order == CHANNELS_FIRST else to_last(count)


def in_order(array: Any, order: Perm | None, dtype: Any = None) -> np.ndarray:
    """The array, aligned and with this dim order: a copy only if it is not so already."""
    if order is None:
        return np.require(array, dtype, ["C", "A"])
    return np.require(array.transpose(order), dtype, ["C", "A"]).transpose(inverse(order))


def empty_in_order(shape: Sequence[int], order: Perm | None, dtype: Any) -> np.ndarray:
    return np.empty(permute(shape, order), dtype).transpose(inverse(order)) if order else np.empty(shape, dtype)


def _checked(value: ir.Value, order: DimOrder) -> Perm:
    if (count := rank(value)) is None or not isinstance(value.type, ir.TensorType):
        raise WorkbenchError(f"A dim order needs a tensor of known rank, and '{value.name}' is {describe_type(value)}.")
    return resolve_order(f"The dim order of '{value.name}'", order, count)
