"""Questions about nodes and values that onnx-ir leaves to its callers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.constants._recipe import Recipe
from workbench.constants._tensors import recipe_of

Dims = tuple[int | None, ...]  # None for a size that is not static

# Element-wise operators.
UNARY_OPS = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu Erf Exp Floor
DynamicQuantizeLinear Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal Relu Round
Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""".split()
BROADCASTING_OPS = """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual
Max Mean Min Mod Mul Or Pow PRelu Sub Sum Where Xor""".split()
_RANDOM_OPS = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.op_type in op_types and node.domain == ""


def name_of(item: ir.Node | ir.Value) -> str:
    return item.name or ""


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input, whether it was left empty or left off."""
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator's schema demands, so loading has checked that it is there."""
    value = node.inputs[index]
    assert value is not None
    return value


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def constant(value: ir.Value | None) -> Recipe | None:
    """What the value always holds. An initializer that is also an input is only a default, so it does not count."""
    if value is None or value.is_graph_input():
        return None
    if value.const_value is not None:
        return recipe_of(value.const_value, value.name)
    node = value.producer()
    tensor = constant_tensor(node) if node and is_op(node, "Constant") else None
    return None if tensor is None else recipe_of(tensor, value.name)


def held_by(value: ir.Value) -> Recipe | None:
    """A constant, or the default of an optional input."""
    return constant(value) if value.const_value is None else recipe_of(value.const_value, value.name)


def constant_tensor(node: ir.Node) -> ir.TensorProtocol | None:
    """What a Constant node holds."""
    for name, content in attributes(node).items():
        if name == "value":
            return content
        if name in _CONSTANT_TYPES:
            return ir.Tensor(np.array(content, _CONSTANT_TYPES[name]))
    return None


def argument(node: ir.Node, name: str, index: int, default: Any = None) -> Any:
    """An argument that is an attribute in old opsets and an input in new ones. None if only known at run time."""
    if name in node.attributes:
        return np.asarray(node.attributes[name].value)
    if (value := operand(node, index)) is None:
        return default
    return recipe.evaluate() if (recipe := constant(value)) and recipe.readable else None


def static_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    if value is None or value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    dims = tuple(dim for dim in value.shape if isinstance(dim, int) and dim >= 0)
    return dims if len(dims) == len(value.shape) else None


def dims_of(value: ir.Value | None) -> Dims | None:
    if value is None or value.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape)


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def count_nodes(graph: ir.Graph) -> int:
    """With those in its subgraphs."""
    return sum(1 for _ in graph.all_nodes())


def count_uses(value: ir.Value) -> int:
    """Being an output of the graph is a use too."""
    # `uses` copies its list, which would be quadratic for a constant that every layer reads.
    return value.is_graph_output() + len(value._uses)


def is_used(value: ir.Value) -> bool:
    return count_uses(value) > 0


def only_reader(value: ir.Value) -> ir.Node | None:
    """The one node that needs this value. Uses inside subgraphs count."""
    if value.is_graph_output() or len(value._uses) != 1:
        return None
    return value.consumers()[0]


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.data.values():  # the mapping's own view is slow, and passes ask this of every node
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS and not attribute.is_ref():
            yield from attribute.as_graphs()


def with_nested(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and the values that its subgraphs take from outside."""
    inner = {graph for nested in with_nested(node) for graph in subgraphs(nested)}
    values = (value for nested in with_nested(node) for value in nested.inputs if value is not None)
    return list(dict.fromkeys(value for value in values if value.graph not in inner))


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """The values that this graph defines, not counting its subgraphs."""
    results = (value for node in graph for value in node.outputs if value.name)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *results]))


def describe_type(value: ir.Value) -> str:
    if not isinstance(value.type, ir.TensorType):
        return "unknown" if value.type is None else str(value.type)
    dims = "..." if value.shape is None else ", ".join(str(d).replace("None", "?") for d in value.shape)
    names = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64"}
    return f"{names.get(value.type.dtype, value.type.dtype.name.lower())}[{dims}]"


def is_random(node: ir.Node) -> bool:
    if is_op(node, "Dropout"):
        training = argument(node, "training_mode", 2, default=False)
        return training is None or bool(np.any(training))
    return is_op(node, *_RANDOM_OPS)
