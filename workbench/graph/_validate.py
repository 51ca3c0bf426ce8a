"""What must hold before a pass looks at a model.

ONNX's own checker is stricter than the runtimes are (it refuses unsorted nodes, and outputs without a shape),
so only its checks of single nodes and tensors are used.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from workbench._display import in_bytes
from workbench._errors import WorkbenchError
from workbench.graph._model import PROTOBUF_LIMIT
from workbench.graph._tensors import bodies

_VARIADIC_OPS = ("Concat", "Einsum", "Max", "Mean", "Min", "Sum")  # ONNX's checker lets these leave an input out


def check_proto(model: onnx.ModelProto) -> None:
    if not model.HasField("graph") or not model.graph.output or not model.opset_import or not model.ir_version:
        raise WorkbenchError("it is truncated, or it is not an ONNX model: the graph, outputs or opset are missing.")
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    context = _context(model.ir_version, opsets)

    for graph in graphs_of(model.graph):
        for tensor in graph.initializer:
            _check_tensor(tensor)
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    _check_tensor(attribute.t)
            if not node.domain and onnx.defs.has(node.op_type, opsets.get("", 0)):
                try:
                    _check_node(node, context)
                except (onnx.checker.ValidationError, UnicodeError) as error:
                    raise WorkbenchError(f"the {node.op_type} node '{node.name}' is invalid: {error}") from error


def _context(ir_version: int, opsets: dict[str, int]) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = ir_version, opsets
    return context


def _check_node(node: onnx.NodeProto, context: Any) -> None:
    if node.op_type == "GroupNormalization" and context.opset_imports[""] < 21:
        context = _context(context.ir_version, {"": 21})  # the one deprecated operator that ONNX Runtime still runs
    # The checker would look for side files, and for the outer values of subgraphs, and find neither.
    if not any(each.HasField("g") or each.graphs or each.t.data_location for each in node.attribute):
        return onnx.checker.check_node(node, context)
    known = onnx.defs.get_schema(node.op_type, context.opset_imports[""]).attributes
    for each in node.attribute:
        if each.name in known and each.type != int(known[each.name].type):  # type: ignore[call-overload]
            raise onnx.checker.ValidationError(f"its attribute '{each.name}' has the wrong type.")
    return None


def check_text(model: onnx.ModelProto) -> None:
    """protobuf lets a damaged name through, as bytes where every reader expects a str."""
    messages: list[Message] = [model]
    while messages:
        message = messages.pop()
        if isinstance(message, onnx.TensorProto):  # listing its fields would copy its data
            fields = [(name, getattr(message, name)) for name in ("name", "doc_string", "external_data")]
        else:
            fields = [(f.name, v) for f, v in message.ListFields() if f.type in (f.TYPE_STRING, f.TYPE_MESSAGE)]
        for name, content in fields:
            for item in [content] if isinstance(content, str | bytes | Message) else content:
                if isinstance(item, bytes):
                    raise WorkbenchError(f"it is damaged: the {name} {item[:60]!r} is not UTF-8.")
                if isinstance(item, Message):
                    messages.append(item)


def check_graph(model: ir.Model, sort: bool) -> None:
    """Every value is defined before it is read. With `sort`, nodes are put in an order where that holds."""
    for value in model.graph.inputs:
        if not value.name or not value.dtype:
            raise WorkbenchError(f"the input '{value.name}' lacks a name or a type.")
    for body in bodies(model):
        if sort:
            try:
                body.sort()
            except ValueError as error:
                raise WorkbenchError("the graph has a cycle.") from error
        _check_body(body)


def _check_body(body: ir.Graph) -> None:
    graphs = [body, *body.subgraphs()]
    defined = {value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())}
    for node in body.all_nodes():
        for value in node.inputs:
            if value is not None and value not in defined:
                raise WorkbenchError(f"the {node.op_type} node '{node.name}' reads '{value.name}', which is undefined.")
        if not node.domain and node.op_type in _VARIADIC_OPS and None in node.inputs:
            raise WorkbenchError(f"the {node.op_type} node '{node.name}' has an input without a name.")
        for name, attribute in node.attributes.items():
            if attribute.type == ir.AttributeType.UNDEFINED:
                raise WorkbenchError(f"the attribute '{name}' of the {node.op_type} node '{node.name}' has no type.")
        defined.update(node.outputs)
    for graph in graphs:
        for value in graph.outputs:
            if value not in defined:
                raise WorkbenchError(f"nothing computes the output '{value.name}'.")


def densify(model: onnx.ModelProto) -> None:
    """Turn sparse tensors into plain ones. onnx-ir drops sparse initializers without an error."""
    room = PROTOBUF_LIMIT
    for graph in graphs_of(model.graph):
        constants = [a for node in graph.node for a in node.attribute if a.name == "sparse_value"]
        for sparse in (*graph.sparse_initializer, *(attribute.sparse_tensor for attribute in constants)):
            _check_tensor(sparse.values)
            room -= abs(math.prod(sparse.dims)) * ir.DataType(sparse.values.data_type).numpy().itemsize
            if room < 0:
                raise WorkbenchError(f"its sparse tensors expand to more than {in_bytes(PROTOBUF_LIMIT)}.")
        graph.initializer.extend(_dense(sparse) for sparse in graph.sparse_initializer)
        del graph.sparse_initializer[:]
        for attribute in constants:
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    if sparse.values.data_location or sparse.indices.data_location:
        raise WorkbenchError(f"the sparse tensor '{sparse.values.name}' is in a side file, which is not supported.")
    try:
        onnx.checker.check_sparse_tensor(sparse)
        values, indices = onnx.numpy_helper.to_array(sparse.values), onnx.numpy_helper.to_array(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = values
    except (onnx.checker.ValidationError, ValueError, TypeError, IndexError) as error:
        raise WorkbenchError(f"the sparse tensor '{sparse.values.name}' is invalid: {error}") from error
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _check_tensor(tensor: onnx.TensorProto) -> None:
    if tensor.data_type not in set(ir.DataType) - {ir.DataType.UNDEFINED} or any(dim < 0 for dim in tensor.dims):
        raise WorkbenchError(f"the tensor '{tensor.name}' has an unknown type or a negative dimension.")
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        return
    wrapped = ir.serde.TensorProtoTensor(tensor)
    try:
        if tensor.data_type == onnx.TensorProto.STRING:
            complete = len(tensor.string_data) == wrapped.size
        elif tensor.HasField("raw_data"):
            complete = len(tensor.raw_data) == wrapped.nbytes
        else:
            complete = len(wrapped.tobytes()) == wrapped.nbytes
    except (ValueError, AssertionError):  # onnx-ir asserts that the data is in the field for its type
        complete = False
    if not complete:
        raise WorkbenchError(f"the data of '{tensor.name}' does not match its shape {list(tensor.dims)}.")


def graphs_of(main: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    graphs = [main]
    for graph in graphs:
        yield graph
        for node in graph.node:
            for attribute in node.attribute:
                graphs.extend([attribute.g] if attribute.HasField("g") else attribute.graphs)
