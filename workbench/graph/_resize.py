"""What a Resize does to each axis."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from workbench.graph._nodes import argument, dims_of


def scales_of(node: ir.Node) -> list[float | None] | None:
    """For each axis, the result's size over the input's, where that is known. None if nothing is."""
    if (dims := dims_of(node.inputs[0])) is None:
        return None
    axes, nothing = node.attributes.get_ints("axes") or range(len(dims)), np.empty(0)
    # Upsample and the first Resize have no region of interest before their scales.
    scales = argument(node, "scales", 2 if len(node.inputs) > 2 else 1, nothing)
    given = scales if scales is None or scales.size else argument(node, "sizes", 3, nothing)
    if given is None or given.shape != (len(axes),) or not all(-len(dims) <= axis < len(dims) for axis in axes):
        return None
    stretches = node.attributes.get_string("keep_aspect_ratio_policy", "stretch") == "stretch"
    result: list[float | None] = [1.0] * len(dims)
    for axis, number in zip(axes, given.tolist(), strict=True):
        size = dims[axis]
        result[axis] = number if given is scales else number / size if size and stretches else None
    return result


def resized_axes(node: ir.Node) -> list[int] | None:
    """Those that it may change."""
    scales = scales_of(node)
    return None if scales is None else [axis for axis, scale in enumerate(scales) if scale != 1]
