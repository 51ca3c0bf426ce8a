"""Layer normalisation, with the sums that are fused in before it."""

from __future__ import annotations

from onnx_ir import DataType, Value

from workbench.constants._recipe import literal
from workbench.passes.fused._table import Results, expands
from workbench.passes.fused._writer import MISFIT, NotCoveredError, Writer, ranked, require

LAYER_NORM_OPSET, _RMS_NORM_OPSET = 17, 23


def _normalised(
    w: Writer, x: Value, gain: Value, shift: Value | None, epsilon: float, *, centred: bool, axis: int = -1
) -> Value:
    require(x.dtype in (None, gain.dtype), "its input and its gain differ in type")
    if centred and w.opset >= LAYER_NORM_OPSET:
        return w("LayerNormalization", x, gain, *filter(None, [shift]), axis=axis, epsilon=epsilon)
    if not centred and w.opset >= _RMS_NORM_OPSET:
        return w("RMSNormalization", x, gain, axis=axis, epsilon=epsilon)
    axes = list(range(axis if axis < 0 else axis - ranked(x), 0))
    require(axes, "its input lacks its axis")
    wide = DataType.DOUBLE if w.dtype == DataType.DOUBLE else DataType.FLOAT  # squares overflow float16
    x = w.cast(x, wide)
    x = w("Sub", x, w("ReduceMean", x, axes=axes)) if centred else x
    variance = w("ReduceMean", w("Mul", x, x), axes=axes)
    normal = w("Div", x, w("Sqrt", w("Add", variance, literal(epsilon, wide.numpy()))))
    return w.plus(w("Mul", w.cast(normal, w.dtype), gain), shift)


@expands("LayerNormalization", domain="", stash_type=1)
def _layer_norm(
    w: Writer, x: Value, gain: Value, shift: Value | None, *, axis: int = -1, epsilon: float = 1e-5
) -> Value:
    return _normalised(w, x, gain, shift, epsilon, centred=True, axis=axis)


@expands("SimplifiedLayerNormalization", domain="", stash_type=1)
def _rms_norm(w: Writer, x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5) -> Value:
    return _normalised(w, x, gain, None, epsilon, centred=False, axis=axis)


@expands("SkipLayerNormalization")
def _skip_layer_norm(
    w: Writer, x: Value, skip: Value, gain: Value, shift: Value | None, bias: Value | None, *, epsilon: float = 1e-12
) -> Results:
    total = w("Add", w.plus(x, bias), skip)  # the bias first, where it can join the product before it
    return _normalised(w, total, gain, shift, epsilon, centred=True), None, None, total


@expands("SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    w: Writer, x: Value, skip: Value, gain: Value, bias: Value | None, *, epsilon: float = 1e-12
) -> Results:
    total = w("Add", w.plus(x, bias), skip)
    return _normalised(w, total, gain, None, epsilon, centred=False), None, None, total


@expands("EmbedLayerNormalization", mask_index_type=...)
def _embed(
    w: Writer,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None,
    position_ids: Value | None,
    *,
    epsilon: float = 1e-12,
) -> Results:
    require((segments is None) == (segment_ids is None))
    position_ids = position_ids or w("Range", 0, w.size(ids, 1), 1)
    total = w("Add", w("Gather", words, ids), w("Gather", positions, position_ids))
    total = w("Add", total, w("Gather", segments, segment_ids)) if segments else total
    lengths = _lengths(w, ids, mask) if w.wants(1) else None
    return _normalised(w, total, gain, shift, epsilon, centred=True), lengths, total


@expands("QEmbedLayerNormalization")
def _quantised_embed(w: Writer, *inputs: Value | None, epsilon: float = 1e-12) -> Results:
    """The three tables, the gain and the shift are bytes. After the mask come their scales, and their zero points."""
    require(len(inputs) == 18)
    ids, segment_ids, mask = inputs[0], inputs[1], inputs[7]
    quantised = zip(inputs[2:7], inputs[8:13], inputs[13:], strict=True)
    words, positions, segments, gain, shift = (each[0] and w("DequantizeLinear", *each) for each in quantised)
    if not (ids and words and positions and gain and shift):
        raise NotCoveredError(MISFIT)
    return _embed(w, ids, segment_ids, words, positions, segments, gain, shift, mask, None, epsilon=epsilon)


def _lengths(w: Writer, ids: Value, mask: Value | None) -> Value:
    """The ones in each row are counted, wherever they are. Without a mask there are none."""
    one = literal(1, "int32")
    ones = w("Equal", mask, one) if mask else w("Less", ids, ids)
    return w.cast(w("ReduceSum", w.cast(ones, DataType.FLOAT), axes=[1], keepdims=0), DataType.INT32)
