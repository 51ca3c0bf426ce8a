"""Our operators that any runtime can run: each is a standard one with Transposes round it.

One table defines them. From it come the model-local functions that a model carries, and their inlined form.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

import onnx
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.graph._nodes import is_op, operand, rank
from workbench.graph._permutations import Perm, check_permutation, last_two_swapped, to_first, to_last
from workbench.graph._sparse_ops import SPARSE_OPS, sparse_function
from workbench.graph._tensors import bodies

DOMAIN, VERSION = "onnx-workbench", 1
COPY, CAST, VIEW = "DimOrderCopy", "DimOrderCast", "DimOrderView"
PREFIXES = {3: "Nwc", 4: "Nhwc", 5: "Ndhwc"}
FLAGGED_MATMULS = {(True, False): "MatMulTN", (False, True): "MatMulNT", (True, True): "MatMulTT"}

# The operators that want the channels second in their first input and their result.
SPATIAL_OPS = (
    *"Conv ConvTranspose Resize Upsample GridSample DepthToSpace SpaceToDepth".split(),
    *"AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool GlobalLpPool".split(),
    *"BatchNormalization GroupNormalization InstanceNormalization LRN".split(),
)
_FUNCTIONS_SINCE = 8  # an IR version


@dataclass(frozen=True)
class Definition:
    standard: str
    before: Mapping[int, Perm | str] = field(default_factory=dict)  # by input: a perm, or the attribute that has it
    after: Perm | None = None
    orders: tuple[str, ...] = ()  # the attributes that it has besides the standard operator's


DEFINITIONS = {
    COPY: Definition("Identity", orders=("dim_order",)),
    CAST: Definition("Cast", orders=("dim_order",)),
    VIEW: Definition("Transpose"),
    "MatMulTN": Definition("MatMul", {0: "permA"}, orders=("permA",)),
    "MatMulNT": Definition("MatMul", {1: "permB"}, orders=("permB",)),
    "MatMulTT": Definition("MatMul", {0: "permA", 1: "permB"}, orders=("permA", "permB")),
    **{
        f"{prefix}{op_type}": Definition(op_type, {0: to_first(count)}, to_last(count))
        for count, prefix in PREFIXES.items()
        for op_type in SPATIAL_OPS
    },
}


def definition_of(node: ir.Node | None) -> Definition | None:
    return DEFINITIONS.get(node.op_type) if node is not None and node.domain == DOMAIN else None


def is_portable(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == DOMAIN and node.op_type in (op_types or DEFINITIONS)


def is_sparse_op(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type in SPARSE_OPS


def is_channels_last(node: ir.Node | None) -> bool:
    return (definition := definition_of(node)) is not None and definition.after is not None


def is_form_of(node: ir.Node | None, *op_types: str) -> bool:
    """Whether it is one of these standard operators, or our variant of one."""
    return is_op(node, *op_types) or (
        (definition := definition_of(node)) is not None and definition.standard in op_types
    )


def check_axes(node: ir.Node, with_ranks: bool) -> None:
    """Every perm and dim order of the node is one and, `with_ranks`, fits an input whose rank is known."""
    definition = definition_of(node)
    names = ("perm",) if is_form_of(node, "Transpose") else definition.orders if definition else ()
    for name in names:
        given = node.attributes.get(name)
        if (given is None and not definition) or (given is not None and given.is_ref()):
            continue
        count = rank(operand(node, int(name == "permB"))) if with_ranks else None
        axes = list(given.value) if given is not None and given.type == ir.AttributeType.INTS else None
        which = f"'{node.name}'" if node.name or not node.outputs else f"that gives '{node.outputs[0].name}'"
        perm = check_permutation(what := f"The {name} of the {node.op_type} node {which}", axes, count)
        if name in ("permA", "permB") and perm != last_two_swapped(len(perm)):
            raise WorkbenchError(f"{what} must swap the last two axes and no others, and is {axes}.")


def check_portable(node: ir.Node, opset: int) -> None:
    """No schema checks these nodes, so each is held to that of its standard operator."""
    definition = DEFINITIONS[node.op_type]
    given = [attribute for name, attribute in node.attributes.items() if name not in definition.orders]
    proto = onnx.helper.make_node(definition.standard, ["x" if value else "" for value in node.inputs], ["y"])
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    try:
        if len(node.outputs) != 1 or any(a.type in (a.type.GRAPH, a.type.GRAPHS, a.type.TENSOR) for a in given):
            raise onnx.checker.ValidationError("it has one result, and attributes of numbers and strings.")
        proto.attribute.extend(ir.serde.serialize_node(ir.Node("", "", [], given)).attribute)
        onnx.checker.check_node(proto, context)
    except (onnx.checker.ValidationError, UnicodeError) as error:
        raise WorkbenchError(f"the {node.op_type} node '{node.name}' is invalid: {error}") from error


def define_operators(model: ir.Model) -> None:
    """Give the model the definitions of those that it uses, and no others. A file's own are never trusted."""
    if DOMAIN not in model.opset_imports:
        return
    for key in [key for key in model.functions if key[0] == DOMAIN]:
        del model.functions[key]
    nodes = [node for body in bodies(model) for node in body.all_nodes()]
    used = {node.op_type for node in nodes if node.domain == DOMAIN}
    if not used:
        del model.opset_imports[DOMAIN]
    for name in sorted(used & {*DEFINITIONS, *SPARSE_OPS}):
        opset = model.opset_imports[""]
        function = _function(name, opset) if name in DEFINITIONS else sparse_function(DOMAIN, name, opset)
        model.functions[function.identifier()] = function
        model.ir_version = max(model.ir_version, _FUNCTIONS_SINCE)


def _function(name: str, opset: int) -> ir.Function:
    definition = DEFINITIONS[name]
    schema = onnx.defs.get_schema(definition.standard, opset)
    passed = [ir.RefAttr(key, key, ir.AttributeType(cast(int, a.type))) for key, a in sorted(schema.attributes.items())]
    inputs, nodes = [ir.val(parameter.name) for parameter in schema.inputs], list[ir.Node]()

    def add(op_type: str, operands: list[ir.Value], given: list[ir.Attr], result: str) -> ir.Value:
        nodes.append(ir.Node("", op_type, operands, given, outputs=[ir.val(result)], name=result))
        return nodes[-1].outputs[0]

    def transposed(value: ir.Value, perm: Perm | str) -> ir.Value:
        given = (
            ir.RefAttr("perm", perm, ir.AttributeType.INTS) if isinstance(perm, str) else ir.AttrInt64s("perm", perm)
        )
        return add("Transpose", [value], [given], f"{value.name}_transposed")

    before = definition.before
    result = add(
        definition.standard,
        [transposed(v, before[i]) if i in before else v for i, v in enumerate(inputs)],
        passed,
        "result",
    )
    result = transposed(result, definition.after) if definition.after else result
    declared = [
        ir.Attr(key, ir.AttributeType.UNDEFINED, None) for key in (*sorted(schema.attributes), *definition.orders)
    ]
    body = ir.Graph(inputs, [result], nodes=nodes, opset_imports={"": opset})
    return ir.Function(DOMAIN, name, graph=body, attributes=declared)
