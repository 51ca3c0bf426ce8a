"""Shape inference that reads no weights, and trusts no stale annotation, repeated name or disputed size."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from workbench._progress import tell
from workbench.constants._recipe import SMALL_BYTES
from workbench.constants._tensors import is_readable
from workbench.graph._disputes import forget_disputed, may_be_disputed, steer_inference
from workbench.graph._model import Model
from workbench.graph._nodes import constant, dims_of, is_op, name_of, operand, static_shape, subgraphs, values_of
from workbench.graph._serialize import serialize
from workbench.graph._sticks import to_standard_operators
from workbench.graph._tensors import hollow_out, is_large
from workbench.graph._validate import graphs_of

Types = dict[str, onnx.TypeProto]  # by the names of values
Memo = list[tuple[Types, set[str]]]  # what inference found, once it has run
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
def inferred_shapes(model: ir.Model, memo: Memo | None = None) -> Iterator[set[ir.Node]]:
    """Infer every shape afresh. On leaving, the outputs get back the shapes that the model declared."""
    declared = [value.shape for value in model.graph.outputs]
    with loops_as_declared(model):
        yield infer_shapes(model, memo)
    _restore(model.graph.outputs, declared)


@contextlib.contextmanager
def loops_as_declared(model: ir.Model) -> Iterator[None]:
    """A Loop that never turns takes the shapes of its empty results from those that its body declares.

    So on leaving the body has them again, unless what the Loop starts with shows them to be stale.
    """
    loops = [(node, body) for node in model.graph.all_nodes() if is_op(node, "Loop") for body in subgraphs(node)]
    declared = [([v.shape for v in body.inputs], [v.shape for v in body.outputs]) for _, body in loops]
    yield
    for (node, body), (inputs, outputs) in zip(loops, declared, strict=True):
        carried = zip(inputs[2:], map(dims_of, node.inputs[2:]), strict=False)
        sizes = (pair for shape, dims in carried for pair in itertools.zip_longest(shape or (), dims or ()))
        if len(outputs) >= len(inputs) and all(dim == size for dim, size in sizes if isinstance(dim, int)):
            _restore([*body.inputs, *body.outputs], [*inputs, *outputs])


def _restore(values: Iterable[ir.Value], shapes: Iterable[ir.Shape | None]) -> None:
    for value, shape in zip(values, shapes, strict=True):  # by position: a pass may replace them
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


def infer_shapes(model: ir.Model, memo: Memo | None = None) -> set[ir.Node]:
    """Files often carry shapes from before someone made the batch dynamic, so those are dropped first.

    Value names must be unique. What cannot be inferred stays unknown. Gives the nodes whose disputed sizes a runtime
    sees as it loads the model, without folding anything. Copies of one model that share a `memo` are inferred once.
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
    symbols = trusted_names(model.graph)

    memo = [] if memo is None else memo
    try:
        if not memo:
            memo.append(_undisputed_types(_without_weights(model, symbols)))
        types, evident = memo[0]
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        for node in model.graph.all_nodes():  # one bad node should not cost the others their shapes
            refine_shapes(node, model.opset_imports)
        return set()
    for name in results.keys() & types.keys():
        _annotate(results[name], types[name], symbols)
    return {node for node in model.graph.all_nodes() if any(value.name in evident for value in node.outputs)}


def trusted_names(graph: ir.Graph) -> set[str]:
    """The names that stand for one size, since just one axis of the inputs has them.

    No runtime holds axes of one name to one size. Exporters write "?" or "None" for every size that they do not know,
    and people write "length" for the tokens and for their longer mask. The tensors of a sequence may all differ too.
    """
    counts = Counter[str]()
    for value in graph.inputs:
        names = [dim.value for dim in value.shape or () if isinstance(dim, ir.SymbolicDim) and dim.value]
        counts.update(names if isinstance(value.type, ir.TensorType) else 2 * names)
    return {name for name, count in counts.items() if count == 1}


def _undisputed_types(skeleton: ir.Model) -> tuple[Types, set[str]]:
    """A node with a disputed size gives way to inputs without it, and all that follows is inferred again."""

    def disputed_in(types: Types) -> list[ir.Node]:
        return [node for node in skeleton.graph.all_nodes() if forget_disputed(node, types)]

    plain, types = _infer(serialize(skeleton))
    disputed = disputed_in(types)
    evident = {name_of(node.outputs[0]) for node in (disputed if plain is types else disputed_in(plain))}
    while disputed:
        for node in disputed:
            assert node.graph is not None
            for value in (value for value in node.outputs if value.name in types):
                skeleton.graph.inputs.append(stand_in := ir.val(f"{value.name} (undisputed)"))
                _annotate(stand_in, types[name_of(value)], trusted_names(skeleton.graph))
                node.graph.insert_before(node, copy := ir.node("Identity", [stand_in], outputs=[ir.val(value.name)]))
                value.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
            node.graph.remove(node)
        disputed = disputed_in(types := _infer(serialize(skeleton))[1])
    return types, evident


def _infer(model: onnx.ModelProto) -> tuple[Types, Types]:
    """Without following computed shapes, and with that where it is cheap: ONNX makes an object for each element of
    each vector."""

    def types(data_prop: bool) -> Types:
        tell("Inferring shapes")
        graphs = graphs_of(onnx.shape_inference.infer_shapes(model, data_prop=data_prop).graph)
        return {info.name: info.type for each in graphs for info in (*each.input, *each.value_info, *each.output)}

    plain = types(data_prop=False)
    lengths = (dims[0].dim_value for each in plain.values() if len(dims := each.tensor_type.shape.dim) == 1)
    return plain, plain if sum(map(abs, lengths)) > _MOST_FOLLOWED else types(data_prop=True)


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
    if node.domain or "" not in opsets or all(map(is_settled, node.outputs)):
        return
    if any(value.type is None for value in inputs) or any(subgraphs(node)):
        return
    unnamed = (
        ir.Value(name=v.name, type=v.type, shape=None if (dims := dims_of(v)) is None else ir.Shape(dims))
        for v in inputs
    )
    types = {name_of(value): ir.serde.serialize_value(own).type for value, own in zip(inputs, unnamed, strict=True)}
    for value, proto in infer_node(node, types, opsets[""]).items():
        _annotate(value, proto)


def infer_node(node: ir.Node, types: Types, opset: int) -> dict[ir.Value, onnx.TypeProto]:
    """Its results' types, from those of its inputs. An invalid node has none."""
    data = {name_of(value): proto for value in node.inputs if value and (proto := _small_constant(value)) is not None}
    try:
        schema, opsets = onnx.defs.get_schema(node.op_type, opset), [onnx.helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data, None, opsets
        )
    except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    forget_disputed(node, types | found)
    return {value: found[name_of(value)] for value in node.outputs if value.name in found}


def _annotate(value: ir.Value, proto: onnx.TypeProto, symbols: Container[str] = ()) -> None:
    """Add what `proto` knows to what the value has. Invented symbols are left out: they differ from run to run."""
    if proto.HasField("tensor_type") and not proto.tensor_type.elem_type:
        return
    value.type = value.type or ir.serde.deserialize_type_proto_for_type(proto)
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    if shape is None or not isinstance(value.type, ir.TensorType):
        return
    old = value.shape if value.shape is not None and len(value.shape) == len(shape) else [None] * len(shape)
    value.shape = ir.Shape([new if _is_sound(new, symbols) else before for new, before in zip(shape, old, strict=True)])


def _is_sound(dim: int | ir.SymbolicDim, symbols: Container[str]) -> bool:
    return dim >= 0 if isinstance(dim, int) else dim.value in symbols


def is_settled(value: ir.Value, symbols: Container[str] = ()) -> bool:
    """Whether each of its sizes is a number, or has one of these names."""
    return value.shape is not None and all(_is_sound(dim, symbols) for dim in value.shape)


def _small_constant(value: ir.Value) -> onnx.TensorProto | None:
    recipe = constant(value)
    if recipe is None or not recipe.is_at_hand:
        return None
    proto = ir.serde.serialize_tensor(ir.Tensor(recipe.evaluate(), recipe.dtype))
    proto.name = name_of(value)
    return proto


def _without_weights(model: ir.Model, symbols: set[str]) -> ir.Model:
    """The model with its large or elided constants, and the defaults that a caller may override, turned into inputs."""
    tell("Inferring shapes")
    skeleton = _with_disputes_in_view(model)
    tell("Inferring shapes")
    main = skeleton.graph
    to_standard_operators(main)
    steer_inference(skeleton)
    for value in main.inputs:
        if value.shape is not None:  # some exporters write -1 for a dynamic dimension
            value.shape = ir.Shape([dim if _is_sound(dim, symbols) else None for dim in value.shape])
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
    return skeleton


def _with_disputes_in_view(model: ir.Model) -> ir.Model:
    """A copy. ONNX does not say what it inferred inside a function, so calls are inlined if that may be wrong."""
    copy = model.clone()
    if not any(may_be_disputed(node) for function in model.functions.values() for node in function.all_nodes()):
        return copy
    for function in copy.functions.values():
        for value in (*function.inputs, *(value for node in function.all_nodes() for value in node.outputs)):
            value.shape = None
    try:
        return InlinePass()(copy).model
    except (ValueError, ir.passes.PassError):
        copy = model.clone()
        copy.functions.clear()  # nothing is known of their results then
        return copy
