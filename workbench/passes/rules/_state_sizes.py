from __future__ import annotations

import onnx_ir as ir

from workbench.graph._disputes import dims_when_run
from workbench.graph._nodes import argument, is_op, static_shape
from workbench.passes._driver import Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._permuting import set_argument


def state_size(node: ir.Node, editor: Editor) -> Outcome:
    """Where ONNX and ONNX Runtime disagree on a result's size, add a Reshape that states ONNX Runtime's.

    The Reshape changes no data. The nodes after it then have static shapes, and ONNX's inference uses the stated size.
    """
    if editor.opset < 5 or not node.outputs or node in editor.stated:
        return None
    result = node.outputs[0]
    if static_shape(result) is not None or not (dims := dims_when_run(node)) or not all(dims):
        return None
    leaves_a_subgraph = result.is_graph_output() and node.graph is not editor.model.graph
    if not leaves_a_subgraph and all(map(_states_its_shape, result.consumers())):
        return None
    editor.stated.add(node)  # once only, since another pass may merge the Reshape with the next
    stated = editor.add_after(result, "unsized", "Reshape", {})
    stated.shape, reshape = ir.Shape(dims), stated.producer()
    assert reshape is not None
    set_argument(reshape, "shape", 1, dims, editor)
    return Rewritten(f"ONNX Runtime gives it the shape {list(dims)}")


def _states_its_shape(node: ir.Node) -> bool:
    target = argument(node, "shape", 1) if is_op(node, "Reshape") else None
    return target is not None and bool((target > 0).all())


STATE_SIZES = Pass("state-sizes", state_size)
