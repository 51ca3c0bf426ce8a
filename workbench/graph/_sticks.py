"""The operators of a stickified graph.

A stickified value keeps its logical type and shape in the graph; the node that makes it names its layout. Each
operator, such as StickConv, is the standard one on stickified operands, except that a kernel is in HWCK order.
"""

from __future__ import annotations

import onnx_ir as ir

from workbench._errors import WorkbenchError, check_choice
from workbench.constants._sticks import LAYOUTS, Geometry
from workbench.graph._nodes import constant, operand, required
from workbench.graph._portable import DEFINITIONS, DOMAIN, VERSION, is_portable, is_sparse_op
from workbench.graph._tensors import bodies

STICK, UNSTICK, STICKIFIED_CONSTANT = "Stick", "Unstick", "StickifiedConstant"

ELEMENTWISE_OPS = tuple("Abs Add Clip Div Erf Exp LeakyRelu Log Max Min Mul Neg Relu Sigmoid Sqrt Sub Tanh".split())
STANDARD_OPS = {f"Stick{op_type}": op_type for op_type in ("Conv", "Gemm", "MatMul", *ELEMENTWISE_OPS)}
TO_HWCK, FROM_HWCK = (2, 3, 1, 0), (3, 2, 0, 1)  # ONNX's kernels are K, C, H, W


def is_stick_op(node: ir.Node | None, *op_types: str) -> bool:
    ours = node is not None and node.domain == DOMAIN and not is_portable(node) and not is_sparse_op(node)
    return node is not None and ours and (not op_types or node.op_type in op_types)


def layout_of(value: ir.Value | None) -> str | None:
    """None for a value that is not stickified."""
    node = None if value is None else value.producer()
    return node.attributes.get_string("layout") if node and is_stick_op(node) and node.op_type != UNSTICK else None


def geometry_of(node: ir.Node) -> Geometry:
    """Of a StickifiedConstant."""
    return Geometry(node.attributes["layout"].as_string(), tuple(node.attributes["shape"].as_ints()))


def stickified_inputs(op_type: str, count: int) -> int:
    """How many of a standard operator's first inputs are data. A Clip's bounds are plain numbers."""
    return 1 if op_type == "Clip" else count


def check_sticks(model: ir.Model) -> None:
    """What passes and the interpreter rely on. No schema checks these nodes."""
    if (version := model.opset_imports.get(DOMAIN)) not in (None, VERSION):
        raise WorkbenchError(
            f"its '{DOMAIN}' operators have version {version}, and this release reads {VERSION}. "
            "Upgrade onnx-workbench."
        )
    for node in (node for body in bodies(model) for node in body.all_nodes()):
        try:
            if is_stick_op(node):
                if version is None or node.graph is not model.graph:
                    raise WorkbenchError(f"It belongs in the main graph of a model that imports '{DOMAIN}'.")
                _check_node(node)
            elif version and any(map(layout_of, node.inputs)):
                raise WorkbenchError("It reads a stickified value with no Unstick.")
        except (WorkbenchError, TypeError) as error:  # onnx-ir's, for an attribute of another type
            raise WorkbenchError(f"the {node.op_type} node '{node.name}' is invalid. {error}") from None
    if version and (output := next(filter(layout_of, model.graph.outputs), None)):
        raise WorkbenchError(f"the output '{output.name}' is stickified. It needs an Unstick.")


def _check_node(node: ir.Node) -> None:
    check_choice("operator", node.op_type, [STICK, UNSTICK, STICKIFIED_CONSTANT, *STANDARD_OPS, *DEFINITIONS])
    if len(node.outputs) != 1 or operand(node, 0) is None or (node.op_type not in STANDARD_OPS and node.inputs[1:]):
        raise WorkbenchError("It has too few or too many inputs or outputs.")
    if node.op_type != UNSTICK:
        check_choice("layout", node.attributes.get_string("layout"), LAYOUTS)
    count = stickified_inputs(STANDARD_OPS.get(node.op_type, ""), len(node.inputs))
    for position, value in enumerate(node.inputs):
        expected = position < count and node.op_type not in (STICK, STICKIFIED_CONSTANT)
        if value is not None and bool(layout_of(value)) != expected:
            raise WorkbenchError(f"Its input '{value.name}' must {'' if expected else 'not '}be stickified.")
    if node.op_type == STICKIFIED_CONSTANT:
        if min(node.attributes.get_ints("shape") or [-1]) < 0:
            raise WorkbenchError("Its shape is missing or negative.")
        pages, size = constant(required(node, 0)), geometry_of(node).nbytes
        if pages is None or pages.dtype != ir.DataType.UINT8 or pages.nbytes != size:
            raise WorkbenchError(f"Its layout and shape need a constant of {size} bytes, of type uint8.")


def to_standard_operators(graph: ir.Graph) -> None:
    """The float32 graph with the same shapes, for inferring them. Stickified constants become inputs."""
    for node in [node for node in graph if is_stick_op(node)]:
        result = node.outputs[0]
        if node.op_type == STICKIFIED_CONSTANT:
            graph.inputs.append(
                pages := ir.val(f"{result.name} (unstickified)", ir.DataType.FLOAT, geometry_of(node).shape)
            )
            node.replace_input_with(0, pages)
        elif node.op_type == "StickConv" and (kernel := operand(node, 1)) is not None:
            back = ir.node("Transpose", [kernel], {"perm": FROM_HWCK}, outputs=[ir.val(f"{result.name} (kernel)")])
            graph.insert_before(node, back)
            node.replace_input_with(1, back.outputs[0])
        node.domain, node.op_type = "", STANDARD_OPS.get(node.op_type, "Identity")
        node.attributes.pop("layout", None)
        node.attributes.pop("shape", None)
