"""Shape inference that reads no weights and trusts no stale annotation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from workbench.constants._recipe import SMALL_BYTES
from workbench.constants._tensors import is_readable
from workbench.graph._model import Model
from workbench.graph._nodes import constant, is_op, name_of, operand, static_shape, subgraphs, values_of
from workbench.graph._serialize import serialize
from workbench.graph._sticks import to_standard_operators
from workbench.graph._tensors import hollow_out, is_large
from workbench.graph._validate import graphs_of

_MOST_FOLLOWED = 2**20  # elements


def with_input_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> Model:
    copy = model.to_ir()
    set_input_shapes(copy.graph, shapes)
    return Model(copy, model._label)


def set_input_shapes(graph: ir.Graph, shapes: Mapping[str, Sequence[int]]) -> None:
    for value in graph.inputs:
        if value.name in shapes:
            value.shape = ir.Shape(shapes[name_of(value)])


@contextlib.contextmanager
def inferred_shapes(model: ir.Model) -> Iterator[None]:
    """Infer every shape afresh. On leaving, the outputs get back the shapes that the model declared."""
    declared = [value.shape for value in model.graph.outputs]
    infer_shapes(model)
    yield
    for value, shape in zip(model.graph.outputs, declared, strict=True):  # by position: a pass may replace them
        if shape is not None:
            value.shape = shape


@contextlib.contextmanager
def no_new_annotations(model: ir.Model) -> Iterator[None]:
    """On leaving, inner values that had no type have none again. Any runtime infers those, and they take room."""
    annotated = {value.name for node in model.graph.all_nodes() for value in node.outputs if value.type}
    yield
    for node in model.graph.all_nodes():
        for value in node.outputs if not node.domain else ():
            if not (value.name in annotated or value.is_graph_output() or value.metadata_props):
                value.type = value.shape = None


def infer_shapes(model: ir.Model) -> None:
    """Files often carry shapes from before someone made the batch dynamic, so those are dropped first.

    Value names must be unique. What cannot be inferred stays unknown.
    """
    results = {v.name: v for node in model.graph.all_nodes() for v in node.outputs if v.name}
    for value in results.values():
        value.shape = None
    for graph in model.graphs():
        for value in graph.inputs if graph is not model.graph else ():
            if value.shape is not None:  # nothing checks a body's sizes, and a carried value may change them
                value.shape = ir.Shape([None] * len(value.shape))
        for value in values_of(graph):
            if recipe := constant(value):
                value.type, value.shape = ir.TensorType(recipe.dtype), ir.Shape(recipe.shape)
    symbols = {str(dim) for graph in model.graphs() for value in graph.inputs for dim in value.shape or ()}

    try:
        inferred = _infer(_without_weights(model))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        for node in model.graph.all_nodes():  # one bad node should not cost the others their shapes
            refine_shapes(node, model.opset_imports)
        return
    for proto in graphs_of(inferred.graph):
        for info in (*proto.value_info, *proto.output):
            if info.name in results:
                _annotate(results[info.name], info.type, symbols)


def _infer(model: onnx.ModelProto) -> onnx.ModelProto:
    """To follow computed shapes, ONNX makes an object for each element of each vector. So first see how many."""
    plain = onnx.shape_inference.infer_shapes(model)
    infos = (info for graph in graphs_of(plain.graph) for info in (*graph.input, *graph.value_info, *graph.output))
    lengths = (dims[0].dim_value for info in infos if len(dims := info.type.tensor_type.shape.dim) == 1)
    return (
        plain if sum(map(abs, lengths)) > _MOST_FOLLOWED else onnx.shape_inference.infer_shapes(model, data_prop=True)
    )


class ShapeRefiner:
    """Keeps shapes up to date while a graph is edited, without inferring again from inputs that are as they were."""

    def __init__(self, model: ir.Model) -> None:
        self._opsets = model.opset_imports
        self._seen: dict[ir.Node, object] = {}

    def trust(self, nodes: Iterable[ir.Node]) -> None:
        """These have just been inferred, but for results that were left without a shape, such as omitted ones."""
        self._seen = {node: _known_inputs(node) for node in nodes if all(v.shape is not None for v in node.outputs)}

    def refine(self, node: ir.Node) -> None:
        if self._seen.get(node) != (inputs := _known_inputs(node)):
            self._seen[node] = inputs
            refine_shapes(node, self._opsets)
        # Older opsets infer nothing from a computed target, though its length is the rank.
        if is_op(node, "Reshape") and node.outputs[0].shape is None:
            match static_shape(operand(node, 1)):
                case (rank,) if 8 * rank <= SMALL_BYTES:
                    node.outputs[0].shape = ir.Shape([None] * rank)


def _known_inputs(node: ir.Node) -> list[tuple[object, ...]]:
    # By name and not by reference, so that a constant that has been replaced can be freed.
    return [(v.name, v.is_initializer(), v.dtype, v.shape) for v in node.inputs if v is not None]


def refine_shapes(node: ir.Node, opsets: dict[str, int]) -> None:
    """Infer one node's unknown shapes again, now that more of its inputs may be known."""
    inputs = [value for value in node.inputs if value is not None]
    settled = all(value.shape is not None and not value.shape.has_unknown_dim() for value in node.outputs)
    if settled or node.domain or "" not in opsets or any(v.type is None for v in inputs) or any(subgraphs(node)):
        return
    types = {name_of(value): ir.serde.serialize_value(value).type for value in inputs}
    data = {name_of(value): proto for value in inputs if (proto := small_constant(value)) is not None}
    try:
        schema = onnx.defs.get_schema(node.op_type, opsets[""])
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, opset_imports=[onnx.helper.make_opsetid("", opsets[""])]
        )
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return
    for value in node.outputs:
        if value.name in inferred:
            _annotate(value, inferred[value.name], None)


def _annotate(value: ir.Value, proto: onnx.TypeProto, symbols: set[str] | None) -> None:
    """Add what `proto` knows to what the value has. Invented symbols are left out: they differ from run to run."""
    if proto.HasField("tensor_type") and not proto.tensor_type.elem_type:
        return
    value.type = value.type or ir.serde.deserialize_type_proto_for_type(proto)
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    if shape is None or not isinstance(value.type, ir.TensorType):
        return
    old = value.shape if value.shape is not None and len(value.shape) == len(shape) else [None] * len(shape)
    value.shape = ir.Shape(
        [
            new if (new >= 0 if isinstance(new, int) else symbols is not None and str(new) in symbols) else before
            for new, before in zip(shape, old, strict=True)
        ]
    )


def small_constant(value: ir.Value) -> onnx.TensorProto | None:
    recipe = constant(value)
    if recipe is None or not recipe.is_at_hand:
        return None
    proto = ir.serde.serialize_tensor(ir.Tensor(recipe.evaluate(), recipe.dtype))
    proto.name = name_of(value)
    return proto


def _without_weights(model: ir.Model) -> onnx.ModelProto:
    """The model with its large or elided constants, and the defaults that a caller may override, turned into inputs."""
    skeleton = model.clone()
    main = skeleton.graph
    to_standard_operators(main)
    for value in main.inputs:
        if value.shape is not None:  # some exporters write -1 for a dynamic dimension
            value.shape = ir.Shape([None if isinstance(dim, int) and dim < 0 else dim for dim in value.shape])
    for graph in list(skeleton.graphs()):
        for value in values_of(graph):
            recipe = constant(value)
            if value.is_graph_input():
                graph.initializers.pop(name_of(value), None)
            elif recipe and not recipe.dtype.is_string() and not recipe.is_at_hand:
                if value.is_graph_output():
                    continue
                main.inputs.append(stand_in := ir.val(value.name, recipe.dtype, recipe.shape))
                value.replace_all_uses_with(stand_in)
                if node := value.producer():
                    graph.remove(node)
                else:
                    graph.initializers.pop(name_of(value))
    # Those that are left: outputs, attributes, and constants in functions.
    hollow_out(skeleton, lambda tensor: is_large(tensor) or not is_readable(tensor))
    return serialize(skeleton)
