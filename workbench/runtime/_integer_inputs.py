"""What a model does with each of its integer inputs, which tells what values it can take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from workbench.constants._recipe import Recipe
from workbench.graph._model import Model
from workbench.graph._nodes import BROADCASTING_OPS, UNARY_OPS, attributes, constant, dims_of, name_of, operand
from workbench.graph._shapes import infer_shapes, set_input_shapes
from workbench.runtime._feeds import Shapes
from workbench.runtime._weights import flattened

# These pass on their first operand's numbers, and the next ones any operand's.
_MOVES = """Cast CastLike Compress Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice Split
Squeeze Tile Transpose Unsqueeze""".split()
_JOINS = ("Concat", "Where")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_ARITHMETIC = (*UNARY_OPS, *BROADCASTING_OPS)
_PRODUCTS = "Conv ConvInteger Einsum Gemm MatMul MatMulInteger QLinearConv QLinearMatMul".split()
_OF_SIZES = ("CumSum", "Range", "ReduceMax", "ReduceSum", "Resize")  # the others that make a size of floats
_POSITIONS = ("ArgMax", "ArgMin", "NonZero", "Shape", "Size")  # their results are valid whatever the numbers
_DELICATE_FIRST = ("ConstantOfShape", "Loop", "OneHot", "Range", "Scan", "SequenceMap")
# For an operand that holds indices: the operand that they index, and the axis unless an attribute names it.
_INDEXED = {
    **{(op, 1): (0, 0) for op in "Gather GatherBlockQuantized GatherElements Scatter ScatterElements".split()},
    **{(op, 1): (0, 1) for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")},
    **{("EmbedLayerNormalization", ids): (table, 0) for ids, table in ((0, 2), (1, 4), (8, 3))},
}


@dataclass
class Use:
    bounds: list[int] = field(default_factory=list)  # the sizes of the axes that it indexes
    tables: list[Recipe] = field(default_factory=list)  # the constants whose rows it picks
    compared_with: list[int] = field(default_factory=list)
    shifted: list[int] = field(default_factory=list)  # the sizes of axes that something computed from it indexes
    is_delicate: bool = False  # a size, a length, or whatever else few values suit
    divides: bool = False
    is_converted: bool = False  # to floats or booleans, as a mask is
    suits: tuple[int, ...] | None = None  # a value that is known to do


def integer_uses(model: Model, shapes: Shapes) -> dict[str, Use]:
    if not any(map(_is_integer, model._ir.graph.inputs)):
        return {}
    copy = flattened(model)
    set_input_shapes(copy.graph, shapes)
    infer_shapes(copy)
    return {name_of(value): _use_of(value) for value in copy.graph.inputs if _is_integer(value)}


def _is_integer(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype.is_integer() and not value.is_initializer()


def _use_of(source: ir.Value) -> Use:
    """Follows its numbers, and what is computed from them element by element. `plain` ones are still the same."""
    use, left = Use(), [(source, True)]
    seen = set(left)
    while left:
        value, plain = left.pop()
        if value.dtype is not None and not value.dtype.is_integer():
            use.is_converted = True
        if value.dtype == ir.DataType.BOOL:  # whatever the numbers were, these are valid
            continue
        for node, position in value.uses():
            found = [each for each in _follow(use, node, position, plain) if each not in seen]
            seen.update(found)
            left += found
        if value.is_graph_output() and value.graph is not source.graph:
            use.is_delicate = True  # it is not followed out of a subgraph
    return use


def _follow(use: Use, node: ir.Node, position: int, plain: bool) -> Iterator[tuple[ir.Value, bool]]:
    op, value = node.op_type, node.inputs[position]
    assert value is not None
    if size := _size_indexed(node, position):
        (use.bounds if plain else use.shifted).append(size)
        use.is_delicate |= not plain
        if plain and op == "Gather" and not attributes(node).get("axis") and (table := constant(node.inputs[0])):
            use.tables.append(table)
    elif op in _COMPARISONS:
        if (other := constant(node.inputs[1 - position])) and other.is_at_hand:
            use.compared_with += [int(x) for x in other.evaluate().ravel()[:4] if plain and abs(float(x)) < 2**31]
        elif op != "Equal":
            use.is_delicate = True  # a length, beside positions
    elif op in _JOINS or (op in _MOVES and position == 0):
        yield from ((result, plain) for result in node.outputs)
    elif op in _ARITHMETIC:
        if op in ("Log", "Reciprocal") or (op in ("Div", "Mod") and position == 1):
            use.divides |= plain or bool(value.dtype and value.dtype.is_integer())
            use.is_delicate |= use.divides
        yield from ((result, False) for result in node.outputs)
    elif op in _PRODUCTS or (value.dtype and value.dtype.is_floating_point() and op not in _OF_SIZES):
        pass
    elif position > 0 or node.domain or op in _DELICATE_FIRST:
        use.is_delicate = True
        use.suits = _suiting(node, position, value) if value.is_graph_input() else use.suits
    elif op not in _POSITIONS:
        yield from ((result, False) for result in node.outputs)


def _size_indexed(node: ir.Node, position: int) -> int | None:
    if (node.op_type, position) == ("OneHot", 0):
        depth = constant(node.inputs[1])
        return max(int(depth.evaluate().item()), 0) if depth and depth.is_at_hand and sum(depth.shape) <= 1 else None
    if (node.op_type, position) in (("GatherND", 1), ("ScatterND", 1)):
        dims, length = dims_of(node.inputs[0]) or (), (dims_of(node.inputs[1]) or (None,))[-1]
        return min((size or 0 for size in dims[attributes(node).get("batch_dims", 0) :][:length]), default=None)
    if (node.op_type, position) not in _INDEXED:
        return None
    indexed, axis = _INDEXED[node.op_type, position]
    dims, own = dims_of(operand(node, indexed)) or (), attributes(node)
    axis = own.get("axis", own.get("gather_axis", axis))
    return dims[axis] if -len(dims) <= axis < len(dims) else None


def _suiting(node: ir.Node, position: int, value: ir.Value) -> tuple[int, ...] | None:
    """Where ones would fail, or leave nothing."""
    dims, (length, *_) = dims_of(node.inputs[0]) or (None,), dims_of(value) or (None,)
    if (node.op_type, position) == ("Slice", 2):
        return (4,)
    if (node.op_type, position) not in (("Reshape", 1), ("Resize", 3)) or not length:
        return None
    if length == len(dims) and None not in dims:
        return tuple(size or 0 for size in dims)
    return (*[1] * (length - 1), -1) if node.op_type == "Reshape" else None
