"""The workbench's model type."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import onnx
import onnx_ir as ir

from workbench._display import Displayed, Listing, Table, counted, in_bytes
from workbench._errors import WorkbenchError
from workbench.constants._constant import Constant
from workbench.graph._dim_order import DimOrder, declare_orders, declared_order, declared_orders
from workbench.graph._nodes import constant, count_nodes, describe_type, name_of, values_of
from workbench.graph._serialize import serialize
from workbench.graph._tensors import tensors_of
from workbench.graph._text import text_of

PROTOBUF_LIMIT = 2**31 - 2**26  # bytes of weights in one message, leaving room for the graph
Report = TypeVar("Report", bound=Displayed)


class Model(Displayed):
    """An ONNX model. Get one from `wb.load`. No call changes it: passes and pruning return new ones."""

    def __init__(self, model: ir.Model, label: str) -> None:
        self._ir = model
        self._label = label
        self._source: str | None = None  # the name or the path that loads this very model
        self._memo: list[Any] | None = None  # for `infer_shapes`, if its owner runs passes on it again and again

    def __deepcopy__(self, memo: object) -> Model:
        return self  # it never changes

    def to_onnx(self) -> onnx.ModelProto:
        """A new `onnx.ModelProto` with all the weights in it."""
        if (size := weight_bytes(self._ir)) > PROTOBUF_LIMIT:
            raise WorkbenchError(f"{in_bytes(size)} of weights do not fit in one ModelProto. Use wb.save instead.")
        return serialize(self.to_ir())

    def to_ir(self) -> ir.Model:
        """A new onnx-ir model, yours to edit. It shares the weights, and `wb.load` takes it back."""
        return self._ir.clone()

    def to_text(self, elide_above: int | None = 1024) -> str:
        """ONNX's text form. A constant of more than `elide_above` bytes is left out, and is not read."""
        if elide_above is not None and (not isinstance(elide_above, numbers.Integral) or elide_above < 0):
            raise WorkbenchError(f"elide_above must be None or a number of bytes, not {elide_above!r}.")
        return "".join(text_of(self.to_ir(), elide_above))

    @property
    def constants(self) -> dict[str, Constant]:
        """The main graph's constants by name, unread."""
        recipes = {name_of(value): constant(value) for value in values_of(self._ir.graph)}
        return {name: Constant(recipe) for name, recipe in recipes.items() if recipe and not recipe.dtype.is_string()}

    @property
    def dim_orders(self) -> dict[str, tuple[int, ...]]:
        """By name, the inputs and outputs that are not contiguous: their axes in memory, from the outermost in."""
        return {name_of(value): order for value, order in declared_orders(self._ir.graph).items()}

    def with_dim_order(self, orders: Mapping[str, DimOrder]) -> Model:
        """The model with these inputs or outputs declared "channels_last", "channels_first", or in an order of axes.

        Their shapes stay. A compiled function takes and gives arrays with those strides, without rearranging them.
        """
        copy = self.to_ir()
        declare_orders(copy.graph, orders)
        return Model(copy, self._label)

    def _headline(self) -> str:
        nodes = count_nodes(self._ir.graph)
        parameters = sum(tensor.size for tensor in tensors_of(self._ir))
        return (
            f"{self._label}: {counted(nodes, 'node')}, {counted(parameters, 'parameter')} "
            f"({in_bytes(weight_bytes(self._ir))}), opset {self._ir.opset_imports.get('', 'none')}"
        )

    def _tables(self) -> list[Table]:
        graph = self._ir.graph
        interface = [
            *(("optional input" if v.is_initializer() else "input", v) for v in graph.inputs),
            *(("output", v) for v in graph.outputs),
        ]
        operators = Counter(".".join(filter(None, (node.domain, node.op_type))) for node in graph.all_nodes())
        largest = sorted(graph.initializers.values(), key=lambda v: -_size(v.const_value))[:10]
        return [
            Table("Interface", ["Role", "Name", "Type"], [(r, name_of(v), _with_order(v)) for r, v in interface]),
            Table("Operators", ["Operator", "Nodes"], operators.most_common()),
            Table(
                "Largest weights",
                ["Name", "Type", "Size"],
                [(name_of(v), describe_type(v), in_bytes(_size(v.const_value))) for v in largest],
                folded=True,
            ),
        ]


@dataclass(frozen=True, repr=False)
class Result(Displayed, Generic[Report]):
    """A new model, and the report of how it was made."""

    model: Model
    report: Report

    def _headline(self) -> str:
        return self.report._headline()

    def _tables(self) -> Sequence[Table | Listing]:
        return self.report._tables()


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        hint = "Pass its .model." if isinstance(model, Result) else "Open it with wb.load first."
        raise WorkbenchError(f"Expected a wb.Model, not a {type(model).__name__}. {hint}")


def weight_bytes(model: ir.Model) -> int:
    return sum(_size(tensor) for tensor in tensors_of(model))


def _with_order(value: ir.Value) -> str:
    order = declared_order(value)
    return describe_type(value) + (f" in dim order {order}" if order else "")


def _size(tensor: ir.TensorProtocol | None) -> int:
    return 0 if tensor is None or tensor.dtype.is_string() else tensor.nbytes
