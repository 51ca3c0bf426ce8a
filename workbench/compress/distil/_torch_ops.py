"""ONNX operators in PyTorch, for gradients. Each takes its attributes, and then its inputs."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from workbench._arithmetic import ceil_div
from workbench.graph._resize import Sampling
from workbench.graph._window import Axis, pool_axes, window_axes

Given = Mapping[str, Any]  # with "opset" and the "node"
_TYPES = {1: torch.float32, 2: torch.uint8, 3: torch.int8, 6: torch.int32, 7: torch.int64, 9: torch.bool}
_TYPES |= {10: torch.float16, 11: torch.float64}


def _padded(x: Tensor, axes: Sequence[Axis], fill: float = 0) -> Tensor:
    pads = [amount for axis in reversed(axes) for amount in (axis.before, axis.after)]
    return functional.pad(x, pads, value=fill) if any(pads) else x


def _conv(given: Given, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    axes = window_axes(x.shape[2:], w.shape[2:], given)
    even = all(axis.before == axis.after for axis in axes)
    strides, pads, dilations = zip(*((a.stride, a.before * even, a.dilation) for a in axes), strict=True)
    convolve, x = getattr(functional, f"conv{len(axes)}d"), x if even else _padded(x, axes)
    if x.is_cpu and x.dtype == torch.bfloat16 and x.requires_grad and w.shape[1] == 1 and strides == (2, 2):
        # PyTorch has only a slow kernel for this gradient. Four times the work takes a fifth of the time.
        whole = convolve(x, w, b, 1, pads, dilations, given.get("group", 1))
        return whole[..., ::2, ::2].contiguous(memory_format=torch.channels_last)
    return convolve(x, w, b, strides, pads, dilations, given.get("group", 1))


def _conv_transpose(given: Given, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    count = x.ndim - 2
    if "output_shape" in given or given.get("auto_pad", "NOTSET").startswith("SAME"):
        raise ValueError("its padding is automatic")
    pads, more = given.get("pads", [0] * 2 * count), given.get("output_padding", [0] * count)
    options = given.get("strides", 1), 0, 0, given.get("group", 1), given.get("dilations", 1)
    whole = getattr(functional, f"conv_transpose{count}d")(x, w, None, *options)
    y = functional.pad(whole, [n for at in reversed(range(count)) for n in (-pads[at], more[at] - pads[count + at])])
    return y if b is None else y + b.reshape(-1, *[1] * count)


def _resize(
    given: Given, x: Tensor, _: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    sampling, by_scale = Sampling.of(given["node"]), sizes is None or not sizes.numel()
    numbers = _listed(given, "", scales if by_scale else sizes)
    for axis, number in zip(given.get("axes", range(x.ndim)), numbers, strict=True):
        if not sampling or not (
            count := sampling.outputs(x.shape[axis], number if by_scale else number / x.shape[axis])
        ):
            raise ValueError("it has a gradient only in the forms that have a kernel")
        if count != x.shape[axis]:
            inputs, weights = (torch.tensor(each.T, device=x.device) for each in sampling.sources(x.shape[axis], count))
            weights = weights.reshape(len(inputs), -1, *[1] * (x.ndim - 1 - axis % x.ndim))
            x = functools.reduce(torch.add, (x.index_select(axis, i) * w for i, w in zip(inputs, weights, strict=True)))
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


def _along(given: Given, x: Tensor, numbers: Tensor) -> Tensor:
    """A scale or a zero point, to broadcast against `x`."""
    axis = given.get("axis", 1)
    if block := given.get("block_size"):
        return numbers.repeat_interleave(block, axis).narrow(axis, 0, x.shape[axis])
    return numbers.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if numbers.numel() > 1 else numbers.reshape(())


def _rounded(x: Tensor, rounding: Callable[[Tensor], Tensor] = torch.round) -> Tensor:
    """The gradient goes straight through (Bengio et al., 2013)."""
    return rounding(x.detach()) + (x - x.detach()) if x.requires_grad else rounding(x)


def _quantise(given: Given, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    """The integers stay floats, which can have gradients."""
    held = given["node"].inputs[2] if zero is not None else None
    limits = ml_dtypes.iinfo((held.dtype if held else ir.DataType(given.get("output_dtype") or 2)).numpy())
    steps = _rounded(x.float() / _along(given, x, scale)) + (0 if zero is None else _along(given, x, zero))
    return steps.clamp(limits.min, limits.max)


def _dequantise(given: Given, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    return (x.float() - (0 if zero is None else _along(given, x, zero))) * _along(given, x, scale)


def _constant_of_shape(given: Given, shape: Tensor) -> Tensor:
    value = torch.tensor(given["value"].numpy() if "value" in given else 0.0, device=shape.device)
    return value.reshape(()).expand(shape.tolist())


def _cumulative_sum(given: Given, x: Tensor, axis: Tensor) -> Tensor:
    turned = [int(axis)] * given.get("reverse", 0)
    sums = x.flip(turned).cumsum(int(axis), dtype=x.dtype).flip(turned)
    return sums - x if given.get("exclusive") else sums


def _max_pool(given: Given, x: Tensor) -> Tensor:
    axes = pool_axes(x.shape[2:], given)
    taps, strides, dilations = zip(*((a.taps, a.stride, a.dilation) for a in axes), strict=True)
    return getattr(functional, f"max_pool{len(axes)}d")(_padded(x, axes, -math.inf), taps, strides, 0, dilations)


def _average_pool(given: Given, x: Tensor) -> Tensor:
    axes = pool_axes(x.shape[2:], given)
    if any(axis.dilation > 1 for axis in axes):
        raise ValueError("it has no dilated average")

    def average(y: Tensor) -> Tensor:
        return getattr(functional, f"avg_pool{len(axes)}d")(y, [a.taps for a in axes], [a.stride for a in axes])

    # What a last window hangs over with ceil_mode never counts.
    stated = window_axes(x.shape[2:], given["kernel_shape"], given)
    counted = _padded(torch.ones_like(x[:1, :1]), stated, given.get("count_include_pad", 0))
    overhangs = [replace(a, before=0, after=a.after - s.after) for a, s in zip(axes, stated, strict=True)]
    return average(_padded(x, axes)) / average(_padded(counted, overhangs))


def _gemm(given: Given, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    product = given.get("alpha", 1) * ((a.T if given.get("transA") else a) @ (b.T if given.get("transB") else b))
    return product if c is None else product + given.get("beta", 1) * c


def _listed(given: Given, name: str, tensor: Tensor | None) -> list[int]:
    """An attribute in old opsets, and an input in new ones."""
    return list(given.get(name, ())) if tensor is None else tensor.reshape(-1).tolist()


def _clip(given: Given, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    least = given.get("min", -math.inf) if low is None else low.item()
    return functional.hardtanh(x, least, given.get("max", math.inf) if high is None else high.item())


def _reshape(given: Given, x: Tensor, target: Tensor) -> Tensor:
    sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(target.tolist())]
    if -1 not in sizes[:1] and sizes[:1] == [given["batch"]]:  # a graph for a fixed batch is trained on another
        sizes[0] = x.shape[0]
    return x.reshape(sizes)


def _unsqueeze(given: Given, x: Tensor, axes: Tensor | None = None) -> Tensor:
    places = _listed(given, "axes", axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(places)) for axis in places), x)


def _squeeze(given: Given, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze(_listed(given, "axes", axes) or list(range(x.ndim)))


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(given: Given, x: Tensor, axes: Tensor | None = None) -> Tensor:
        return reduce(x, _listed(given, "axes", axes) or list(range(x.ndim)), bool(given.get("keepdims", 1)))

    return operator


def _pad(given: Given, x: Tensor, pads: Tensor | None = None, fill: Tensor | None = None) -> Tensor:
    amounts = _listed(given, "pads", pads)
    pairs = [amounts[axis + side] for axis in reversed(range(x.ndim)) for side in (0, x.ndim)]
    if (mode := given.get("mode", "constant")) == "constant":
        return functional.pad(x, pairs, value=given.get("value", 0) if fill is None else fill.item())
    if any(pairs[-4:]):
        raise ValueError("it pads the batch or the channels with other than a constant")
    return functional.pad(x, pairs[:-4], {"edge": "replicate", "wrap": "circular", "reflect": "reflect"}[mode])


def _slice(given: Given, x: Tensor, *bounds: Tensor | None) -> Tensor:
    named = itertools.zip_longest(("starts", "ends", "axes", "steps"), bounds)
    starts, ends, axes, steps = (_listed(given, name, tensor) for name, tensor in named)
    index = [slice(None)] * x.ndim
    for place, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[place], ends[place], steps[place] if steps else 1)
    return x[tuple(index)]


def _split(given: Given, x: Tensor, sizes: Tensor | None = None) -> Sequence[Tensor]:
    axis = given.get("axis", 0)
    return x.split(_listed(given, "split", sizes) or ceil_div(x.shape[axis], given["outputs"]), axis)


def _softmax(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(given: Given, x: Tensor) -> Tensor:
        if given["opset"] >= 13:
            return function(x, given.get("axis", -1))
        return function(x.flatten(given.get("axis", 1)), -1).reshape(x.shape)

    return operator


def _layer_norm(given: Given, x: Tensor, gain: Tensor, shift: Tensor | None = None) -> Tensor:
    y = gain * functional.layer_norm(x, x.shape[given.get("axis", -1) :], eps=given.get("epsilon", 1e-5))
    return y if shift is None else y + shift


def _rms_norm(given: Given, x: Tensor, gain: Tensor) -> Tensor:
    return gain * functional.rms_norm(x, x.shape[given.get("axis", -1) :], eps=given.get("epsilon", 1e-5))


def _gather_nd(given: Given, x: Tensor, at: Tensor) -> Tensor:
    if given.get("batch_dims"):
        raise ValueError("it has batch_dims")
    return x[at.unbind(-1)]


def _batch_norm(given: Given, x: Tensor, gain: Tensor, shift: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    if given.get("training_mode"):
        raise ValueError("it is in training mode")
    return functional.batch_norm(x, mean, variance, gain, shift, eps=given.get("epsilon", 1e-5))


def _hard_sigmoid(given: Given, x: Tensor) -> Tensor:
    return functional.hardtanh(given.get("alpha", 0.2) * x + given.get("beta", 0.5), 0, 1)


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: function(*inputs)


def _folding(pair: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: functools.reduce(pair, inputs)


OPERATORS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    **{name: _plain(getattr(torch, name.lower())) for name in "Abs Add Erf Exp Log MatMul Mul Neg Pow".split()},
    **{name: _plain(getattr(torch, name.lower())) for name in "Reciprocal Relu Sigmoid Sqrt Sub Tanh".split()},
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda given, x: x.to(_TYPES[given["to"]]),
    "Ceil": lambda _, x: _rounded(x, torch.ceil),
    "Clip": _clip,
    "Concat": lambda given, *parts: torch.cat(parts, given["axis"]),
    "ConstantOfShape": _constant_of_shape,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Cos": _plain(torch.cos),
    "CumSum": _cumulative_sum,
    "DequantizeLinear": _dequantise,
    "Div": lambda _, a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Elu": lambda given, x: functional.elu(x, given.get("alpha", 1.0)),
    "Equal": _plain(torch.eq),
    "Expand": lambda _, x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda given, x: x.reshape(math.prod(x.shape[: given.get("axis", 1)]), -1),
    "Floor": lambda _, x: _rounded(x, torch.floor),
    "Gather": lambda given, x, at: x[(slice(None),) * (given.get("axis", 0) % x.ndim) + (at,)],
    "GatherND": _gather_nd,
    "Gelu": lambda given, x: functional.gelu(x, approximate=given.get("approximate", "none")),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda _, x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _plain(functional.hardswish),
    "Identity": lambda _, x: x,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda given, x: functional.leaky_relu(x, given.get("alpha", 0.01)),
    "LogSoftmax": _softmax(torch.log_softmax),
    "Max": _folding(torch.maximum),
    "MaxPool": _max_pool,
    "Mean": lambda _, *parts: functools.reduce(torch.add, parts) / len(parts),
    "Min": _folding(torch.minimum),
    "Pad": _pad,
    "PRelu": lambda _, x, slope: torch.where(x < 0, slope * x, x),
    "QuantizeLinear": _quantise,
    "Range": lambda _, *bounds: torch.arange(
        *(x.item() for x in bounds), dtype=bounds[0].dtype, device=bounds[0].device
    ),
    "ReduceL2": _reduction(lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep)),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": _reshape,
    "Resize": _resize,
    "RMSNormalization": _rms_norm,
    "Round": lambda _, x: _rounded(x),
    "Shape": lambda given, x: torch.tensor(x.shape[given.get("start") : given.get("end")], device=x.device),
    "Sin": _plain(torch.sin),
    "Slice": _slice,
    "Softmax": _softmax(torch.softmax),
    "Softplus": _plain(functional.softplus),
    "Split": _split,
    "Squeeze": _squeeze,
    "Sum": _folding(torch.add),
    "Swish": lambda given, x: x * torch.sigmoid(given.get("alpha", 1.0) * x),
    "Tile": lambda _, x, repeats: x.repeat(repeats.tolist()),
    "Transpose": lambda given, x: x.permute(given.get("perm") or list(reversed(range(x.ndim)))),
    "Trilu": lambda given, x, k=0: (torch.triu if given.get("upper", 1) else torch.tril)(x, int(k)),
    "Unsqueeze": _unsqueeze,
    "Where": _plain(torch.where),
}
