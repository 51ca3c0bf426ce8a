"""From dim orders, which only say how values lie, to Transposes, which the other passes can move and cancel."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from workbench.graph._dim_order import declare_order, declared_order, declared_orders
from workbench.graph._nodes import name_of, required
from workbench.graph._permutations import IMAGE_RANKS, identity, inverse, is_identity
from workbench.graph._portable import CAST, COPY, DOMAIN, VERSION, VIEW, is_portable
from workbench.passes._driver import Declined, Finding, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._permuting import permuted_shape, transposed
from workbench.passes.layout._channels_last import to_standard_operator


def remove_inner_copy(node: ir.Node, editor: Editor) -> Outcome:
    """Make every value inside the graph contiguous.

    Copies between dim orders remain only after inputs and before outputs. A copy that also changes the type becomes a
    Cast.
    """
    if not is_portable(node, COPY, CAST) or _from_input(node) or _to_output(node):
        return None
    to_standard_operator(node, editor)
    return Rewritten("only its cast is left" if node.op_type == "Cast" else "the values on both sides are contiguous")


def add_outer_copies(editor: Editor) -> Iterator[Finding]:
    graph = editor.model.graph
    for value, order in declared_orders(graph).items():
        if value.is_graph_input():
            readers = [use for use in value.uses() if not (is_portable(use.node, VIEW) or _from_input(use.node))]
            if not readers:
                continue
            given = {"dim_order": identity(len(order))}
            copy = editor.add_node(graph[0], f"{value.name}.contiguous", COPY, [value], given, DOMAIN)
            copy.type, copy.shape = value.type, value.shape
            for reader, position in readers:
                reader.replace_input_with(position, copy)
        elif (node := value.producer()) and not is_portable(node, VIEW) and not _to_output(node):
            editor.add_after(value, "contiguous", COPY, {"dim_order": order}, DOMAIN)
        else:
            continue
        editor.model.opset_imports[DOMAIN] = VERSION
        yield name_of(value), "value", Rewritten("a copy stands between it and the contiguous values")


def copy_to_permutes(node: ir.Node, editor: Editor) -> Outcome:
    """Turn copies between dim orders into Transposes.

    The copy after an input or before an output becomes a view, which moves no data, and a Transpose. If the copy also
    changes the type, a Cast remains.

    Declines ranks other than 3 to 5.
    """
    if not _from_input(node) and not _to_output(node):
        return None
    source, result = required(node, 0), node.outputs[0]
    order = declared_order(source if _from_input(node) else result)
    assert order is not None
    if len(order) not in IMAGE_RANKS:
        return Declined(f"it has rank {len(order)}, and channels-last is for ranks 3 to 5")
    if _from_input(node):
        view = editor.add_node(node, f"{source.name}.view", VIEW, [source], {"perm": order}, DOMAIN)
        view.type, view.shape = source.type, permuted_shape(source, order)
        editor.set_input(node, 0, transposed(node, view, inverse(order), editor))
    else:
        view = editor.add_after(result, "contiguous", VIEW, {"perm": inverse(order)}, DOMAIN)
        lying = required(view.producer() or node, 0)
        editor.add_after(lying, "logical", "Transpose", {"perm": order}).shape = permuted_shape(lying, order)
    to_standard_operator(node, editor)
    return Rewritten("is now a view and a Transpose" + ", with a Cast" * (node.op_type == "Cast"))


def skip_dim_order(node: ir.Node, editor: Editor) -> Outcome:
    """Ignore the declared dim orders.

    Every value is treated as contiguous, and the copies and views between dim orders are removed.
    """
    return to_standard_operator(node, editor) if is_portable(node, COPY, CAST, VIEW) else None


def drop_declarations(editor: Editor) -> Iterator[Finding]:
    for value in declared_orders(editor.model.graph):
        declare_order(value, None)
        yield name_of(value), "value", Rewritten("is now contiguous")


def _from_input(node: ir.Node) -> bool:
    """Whether it makes an input contiguous."""
    if not is_portable(node, COPY, CAST) or not (source := required(node, 0)).is_graph_input():
        return False
    return declared_order(source) is not None and is_identity(tuple(node.attributes["dim_order"].as_ints()))


def _to_output(node: ir.Node) -> bool:
    """Whether it gives an output its dim order."""
    return is_portable(node, COPY, CAST) and declared_order(node.outputs[0]) == tuple(
        node.attributes["dim_order"].as_ints()
    )


CONTIGUOUS_INSIDE = Pass("contiguous-inside", remove_inner_copy, finish=add_outer_copies, stage=1)
COPIES_TO_PERMUTES = Pass("copies-to-permutes", copy_to_permutes, stage=1)
SKIP_DIM_ORDER = Pass("skip-dim-order", skip_dim_order, finish=drop_declarations)
