"""Attention with a mask: ONNX Runtime's for encoders and GPT-2, and ONNX's own."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_ir import DataType, Value

from workbench.constants._recipe import literal
from workbench.graph._nodes import rank
from workbench.passes.fused._heads import (
    appended,
    attend,
    head_size,
    merge_heads,
    split_heads,
    split_packed,
    without_blind_rows,
)
from workbench.passes.fused._products import integer_product
from workbench.passes.fused._table import Results, expands
from workbench.passes.fused._writer import NotCoveredError, Writer, known, ranked, require

_FILTER = -10000.0


@expands("Attention", do_rotary=0, rotary_embedding_dim=..., past_present_share_buffer=0)
def _attention(
    w: Writer,
    x: Value,
    weight: Value,
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
) -> Results:
    widths = qkv_hidden_sizes or [known(weight, 1) // 3] * 3
    require(len(widths) == 3 and sum(widths) == known(weight, 1) and min(widths) > 0)
    q, k, v = split_packed(w, w.plus(w("MatMul", x, weight), bias), *((num_heads, width) for width in widths))
    k, v, present = _with_stacked_past(w, k, v, past)
    hidden = _hiding(w, q, k, mask, mask_filter_value, unidirectional)
    return merge_heads(w, attend(w, q, k, v, score_bias, hidden, scale=scale)), present


@expands("QAttention", do_rotary=0, past_present_share_buffer=0)
def _quantised_attention(
    w: Writer,
    x: Value,
    weight: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None,
    x_zero: Value | None,
    weight_zero: Value | None,
    past: Value | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
) -> Results:
    packed = integer_product(w, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    q, k, v = split_packed(w, packed, *[(num_heads, head_size(known(weight, 1), 3))] * 3)
    k, v, present = _with_stacked_past(w, k, v, past)
    hidden = _hiding(w, q, k, mask, mask_filter_value, unidirectional)
    return merge_heads(w, attend(w, q, k, v, hidden, scale=scale)), present


@expands("MultiHeadAttention")
def _multi_head(
    w: Writer,
    q: Value,
    k: Value | None,
    v: Value | None,
    bias: Value | None,
    mask: Value | None,
    score_bias: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
) -> Results:
    if k is None or v is None:
        raise NotCoveredError("its keys and values are packed")
    require((past_k is None) == (past_v is None))
    width = known(q, 2)

    def heads(x: Value, start: int) -> Value:
        if rank(x) == 4:  # kept from an earlier step, with its bias in it
            require(past_k is None)
            return x
        return split_heads(w, w("Add", x, w.cut(bias, start, start + known(x, 2))) if bias else x, num_heads)

    q, k, v = heads(q, 0), heads(k, width), heads(v, 2 * width)
    all_k, all_v = appended(w, past_k, k), appended(w, past_v, v)
    hidden = _hiding(
        w, q, all_k, mask, mask_filter_value, unidirectional, w.size(past_k, 2) if past_k and unidirectional else 0
    )
    return merge_heads(w, attend(w, q, all_k, all_v, score_bias, hidden, scale=scale)), all_k, all_v


@expands("Attention", domain="", opset=23, qk_matmul_output_mode=...)
def _standard(
    w: Writer,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    is_causal: int = 0,
    scale: float = 0.0,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> Results:
    require(w.opset < 25, "from opset 25 on, its masks mean something else")
    require(softmax_precision in (0, w.dtype), "its Softmax has another precision")
    require(scale or "scale" not in w.node.attributes, "its scale is 0")
    require((past_k is None) == (past_v is None))
    if is_flat := ranked(q, 3, 4) == 3:
        q, k, v = split_heads(w, q, q_num_heads), split_heads(w, k, kv_num_heads), split_heads(w, v, kv_num_heads)
    k, v = appended(w, past_k, k), appended(w, past_v, v)
    bias = w.once(_as_bias, mask) if mask else None
    if is_causal:
        bias = w.once(_standard_causal, bias, w.size(past_k, 2) if past_k else 0, w.size(q, 2), w.size(k, 2))
    y = attend(w, q, k, v, bias, scale=scale, softcap=softcap)
    y = without_blind_rows(w, y, bias) if mask and bias else y
    return merge_heads(w, y) if is_flat else y, k, v


def _with_stacked_past(w: Writer, k: Value, v: Value, past: Value | None) -> tuple[Value, Value, Value | None]:
    """All keys, all values, and the one tensor that holds both."""
    if not past and not w.wants(1):
        return k, v, None
    present = w("Concat", *(w("Unsqueeze", x, axes=[0]) for x in (k, v)), axis=0)
    if past:
        present = w("Concat", past, present, axis=3)
        k, v = (w("Squeeze", w.cut(present, at, at + 1, axis=0), axes=[0]) for at in (0, 1))
    return k, v, present


def _hiding(
    w: Writer, q: Value, k: Value, mask: Value | None, fill: float, causal: int, past: Value | int | None = None
) -> Value | None:
    """The bias for ONNX Runtime's masks. By default, the keys that outnumber the queries are the past."""
    bias, fill = None, max(fill, w.lowest)
    if mask and ranked(mask, 1, 2, 3) == 1:
        bias = w.once(_outside_bounds, mask, w.size(q, 0), w.size(k, 2), fill)
    elif mask:
        bias = w.once(_where_zero, mask, fill)
    return w.once(_causal, bias, past, w.size(q, 2), w.size(k, 2)) if causal else bias


def _where_zero(w: Writer, mask: Value, fill: float) -> Value:
    """For a mask of [batch, key] or [batch, query, key]."""
    bias = w("Where", w("Greater", w.cast(mask, DataType.FLOAT), literal(0, "float32")), 0.0, fill)
    return w("Unsqueeze", bias, axes=[1, 2] if rank(mask) == 2 else [1])


def _outside_bounds(w: Writer, bounds: Value, batch: Value, keys: Value, fill: float) -> Value:
    """`bounds` has each row's end. If it is twice as long as the batch, each row's start follows."""
    at, count, bounds = w("Range", 0, keys, 1), w.size(bounds, 0), w.cast(bounds, DataType.INT64)
    if count is batch:  # equal static sizes are one constant
        return w("Where", w("Less", at, w("Reshape", bounds, [-1, 1, 1, 1])), 0.0, fill)
    rows = w("Reshape", w("Range", 0, batch, 1), [-1, 1, 1, 1])
    ends, last = w("Gather", bounds, rows), w("Gather", bounds, w("Add", rows, w("Sub", count, batch)))
    starts = w("Where", w("Equal", count, w("Mul", batch, 2)), last, 0)
    return w("Where", w("And", w("Less", at, ends), w("Not", w("Less", at, starts))), 0.0, fill)


def _causal(w: Writer, bias: Value | None, past: Value | int | None, queries: Value, keys: Value) -> Value:
    if past is None:
        return _up_to(w, bias, w("Range", w("Sub", keys, queries), keys, 1), keys)
    # ONNX Runtime hides nothing from the last query, even if there are more new keys than queries.
    at = w("Range", 0, queries, 1)
    return _up_to(w, bias, w("Where", w("Less", at, w("Sub", queries, 1)), w("Add", at, past), keys), keys)


def _standard_causal(w: Writer, bias: Value | None, past: Value | int, queries: Value, keys: Value) -> Value:
    reach = w("Range", 0, queries, 1)
    if isinstance(past, Value):  # ONNX Runtime hides nothing from a lone query that has a past
        is_step = w("And", w("Equal", queries, 1), w("Greater", past, 0))
        reach = w("Add", reach, w("Where", is_step, keys, past))
    return _up_to(w, bias, reach, keys)


def _up_to(w: Writer, bias: Value | None, reach: Value, keys: Value) -> Value:
    """The bias, with the keys beyond each query's reach hidden."""
    ahead = w("Greater", w("Range", 0, keys, 1), w("Unsqueeze", reach, axes=[1]))
    return w("Where", ahead, w.lowest, bias or 0.0)


def _as_bias(w: Writer, mask: Value) -> Value:
    return w("Where", mask, 0.0, w.lowest) if mask.dtype == DataType.BOOL else mask
