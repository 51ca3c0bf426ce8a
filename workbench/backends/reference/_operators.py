"""The interpreter's operators: one NumPy function each.

Inputs are positional arguments and attributes are keywords. Where a later opset turned an attribute into an input,
one parameter serves both.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from workbench.constants._elementwise import ELEMENTWISE, Array, Operator
from workbench.graph._window import window_axes


def conv(x: Array, w: Any, b: Array | None = None, *, group: int = 1, **window: Any) -> Array:
    """Each output channel is a row of weights times a column of the input's pixels under the window."""
    batch, channels, *extents = x.shape
    taps = window.get("kernel_shape") or w.shape[2:]
    axes = window_axes(extents, taps, window)
    sizes = [axis.outputs for axis in axes]
    if any(axis.before or axis.after for axis in axes):
        x = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.after) for axis in axes)])

    # The input as each tap of the window sees it, channels first and the batch among the pixels.
    spans = [[slice(t * a.dilation, None, a.stride) for t in range(a.taps)] for a in axes]
    views = [x.swapaxes(0, 1)[:, :, *tap][:, :, *map(slice, sizes)] for tap in itertools.product(*spans)]
    columns = views[0] if len(views) == 1 else np.stack(views, axis=1)

    if group == 1:
        y = w.reshape(w.shape[0], -1) @ columns.reshape(channels * len(views), -1)
    else:
        y = w.reshape(group, w.shape[0] // group, -1) @ columns.reshape(group, channels // group * len(views), -1)
    y = y.reshape(w.shape[0], -1)
    if b is not None:
        y += b[:, None]
    return y.reshape(w.shape[0], batch, *sizes).swapaxes(0, 1)


def gemm(
    a: Array, b: Any, c: Array | None = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Array:
    y = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return y if c is None or beta == 0 else y + beta * c


def matmul(a: Array, b: Any) -> Array:
    if b.ndim != 2 or a.ndim <= 2:
        return a @ b
    return (flatten(a, axis=-1) @ b).reshape(*a.shape[:-1], b.shape[1])  # scipy.sparse multiplies matrices


def batch_norm(
    x: Array, gain: Array, shift: Array, mean: Array, var: Array, *, epsilon: float = 1e-5, momentum: float = 0.9
) -> Array:
    return ((x.swapaxes(1, -1) - mean) * (gain / np.sqrt(var + epsilon)) + shift).swapaxes(1, -1)


def reduce_mean(x: Array, axes: Any = None, *, keepdims: Any = 1, noop_with_empty_axes: int = 0) -> Array:
    # keepdims is Any because NumPy's stubs take only a literal for it.
    everything = () if noop_with_empty_axes else None
    reduce = x.mean if x.size else x.sum  # in ONNX Runtime the mean of nothing is 0
    return reduce(everything if axes is None or len(axes) == 0 else tuple(axes), keepdims=keepdims != 0)


def average_pool(x: Array, *, kernel_shape: tuple[int, ...], **window: Any) -> Array:
    """Without padding only, where it is a depthwise convolution with equal weights."""
    w = np.full((x.shape[1], 1, *kernel_shape), 1 / np.prod(kernel_shape), x.dtype)
    return conv(x, w, group=x.shape[1], **window)


def reshape(x: Array, shape: Any, *, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)])


def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def squeeze(x: Array, axes: Any = None) -> Array:
    return np.squeeze(x, None if axes is None or np.size(axes) == 0 else tuple(np.ravel(axes)))


_EXACT_OPERATORS: dict[str, Operator] = {
    **{name: ELEMENTWISE[name] for name in "Abs Cast Clip Div Mod Neg Relu Sqrt Sub".split()},
    "Add": lambda a, b: a + b,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": flatten,
    "Identity": lambda x: x,
    "Mul": lambda a, b: a * b,
    "Reshape": reshape,
    "Squeeze": squeeze,
    "Transpose": lambda x, *, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(np.ravel(axes))),
}

# These add up many terms or round on the way, so they are left to ONNX Runtime in all but the wide float types.
FLOAT_OPERATORS: dict[str, Operator] = {
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Conv": conv,
    "Exp": lambda x: np.exp(x),
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "MatMul": matmul,
    "ReduceMean": reduce_mean,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": lambda x: np.tanh(x),
}
OPERATORS = _EXACT_OPERATORS | FLOAT_OPERATORS
