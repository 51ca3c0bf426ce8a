"""GroupQueryAttention, which has each row's length in place of a mask.

The operator writes a row's new keys behind that row's own past, and gives zeros beyond them. That is a Concat only
while no row of the past is padded, which the lengths tell when the model runs. So there are two forms:

- *Appending* is a Concat, with a check that fails where that would be wrong. A cache that grows takes this form.
- *Placing* holds for all lengths, and rewrites the whole cache at every step. A cache of fixed size takes this one.
"""

from __future__ import annotations

import math

from onnx_ir import DataType, Value

from workbench.constants._recipe import literal
from workbench.graph._nodes import dims_of
from workbench.passes.fused._heads import (
    appended,
    attend,
    head_size,
    merge_heads,
    split_heads,
    split_packed,
    without_blind_rows,
)
from workbench.passes.fused._rotary import angles_at, rotated
from workbench.passes.fused._table import Results, expands
from workbench.passes.fused._writer import Writer, known, require

_CHECK = "a padded past needs the option padded_cache of expand-fused-operators"  # errors quote a node's name


@expands(
    "GroupQueryAttention",
    causal=1,
    k_quant_type="NONE",
    v_quant_type="NONE",
    qk_norm_epsilon=...,
    qk_output=0,
    sliding_window_cache=0,
)
def _group_query(
    w: Writer,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last: Value,
    total: Value,
    cos: Value | None,
    sin: Value | None,
    position_ids: Value | None,
    score_bias: Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> Results:
    require(position_ids is None, "position_ids are not covered")
    require(smooth_softmax != 1, "a smooth Softmax is not covered")
    require(local_window_size, "its window is empty")
    require((k is None) == (v is None) and (past_k is None) == (past_v is None) and (not do_rotary or (cos and sin)))
    if k and v:
        q, k, v = split_heads(w, q, num_heads), split_heads(w, k, kv_num_heads), split_heads(w, v, kv_num_heads)
        counts = {dims[2] for x in (q, k) if (dims := dims_of(x))} - {None}
        require(len(counts) < 2, "it has not as many new keys as queries")
    else:
        size = head_size(known(q, 2), num_heads + 2 * kv_num_heads)
        q, k, v = split_packed(w, q, *((heads, heads * size) for heads in (num_heads, kv_num_heads, kv_num_heads)))

    new, held = w.size(q, 2), w.size(past_k, 2) if past_k else w.value(0)
    lengths, total = w.once(_lengths, last), w.once(_scalar, total)
    places = past_k is not None and (w.padded_cache or any((dims_of(past_k) or ())[2:3]))
    require(not (places and score_bias), "a bias on the scores of a padded cache is not covered")
    if places:
        positions, slots = w.once(_placing, lengths, total, held, new)
    else:
        positions, slots = w.once(_appending, held, new)

    if do_rotary:
        angles = w.once(angles_at, cos, sin, positions)
        q, k = (rotated(w, x, *angles, rotary_interleaved) for x in (q, k))
    bias = w.once(_visible, positions, slots, lengths, local_window_size)
    if places:
        k, v = _placed(w, past_k, k, positions, slots), _placed(w, past_v, v, positions, slots)
    else:
        k, v = appended(w, past_k, k), appended(w, past_v, v)
        bias = w.once(_checked, bias, lengths, total, held, new)
    y = attend(w, q, k, v, score_bias, bias, scale=scale, softcap=softcap)
    y = without_blind_rows(w, y, bias) if local_window_size > 0 else y  # a window may hold only padding
    return merge_heads(w, y), k, v


def _lengths(w: Writer, last: Value) -> Value:
    """Of each row with its new tokens, as [batch, 1]."""
    return w("Add", w("Reshape", w.cast(last, DataType.INT64), [-1, 1]), 1)


def _scalar(w: Writer, x: Value) -> Value:
    x = w.cast(x, DataType.INT64)
    return x if dims_of(x) == () else w("Reshape", x, literal([], "int64"))


def _appending(w: Writer, held: Value, new: Value) -> tuple[Value, Value]:
    """The new tokens' positions as [1, position], and the number of slots that the cache then has."""
    slots = w("Add", held, new)
    return w("Unsqueeze", w("Add", w("Range", 0, new, 1), held), axes=[0]), slots


def _placing(w: Writer, lengths: Value, total: Value, held: Value, new: Value) -> tuple[Value, Value]:
    """Likewise, with positions for each row. A prompt starts at 0, and has its padding behind it."""
    starts = w("Where", w("Equal", total, new), 0, w("Sub", lengths, new))
    return w("Add", starts, w("Range", 0, new, 1)), w("Where", w("Less", held, total), total, held)


def _visible(w: Writer, positions: Value, slots: Value, lengths: Value, window: int) -> Value:
    """The bias that hides later tokens, padding, and what has left the window."""
    at, own = w("Range", 0, slots, 1), w("Unsqueeze", positions, axes=[1, 3])
    seen = w("And", w("Not", w("Greater", at, own)), w("Less", at, w("Unsqueeze", lengths, axes=[2, 3])))
    seen = w("And", seen, w("Greater", at, w("Sub", own, window))) if window > 0 else seen
    return w("Where", seen, 0.0, w.lowest)


def _checked(w: Writer, bias: Value, lengths: Value, total: Value, held: Value, new: Value) -> Value:
    """ONNX cannot assert, but an index out of range is an error. A runtime that clamps it gets NaN."""
    slots = w("Add", held, new)
    fits = w("And", w("Equal", total, slots), w("Or", w("Equal", held, 0), w("Equal", lengths, slots)))
    verdict = w("Gather", literal([0, math.nan], w.dtype.numpy()), w("Where", fits, 0, 2), name=_CHECK)
    return w("Add", bias, w("Unsqueeze", verdict, axes=[2, 3]))


def _placed(w: Writer, past: Value | None, new: Value, positions: Value, slots: Value) -> Value:
    assert past is not None
    is_past, placing = w.once(_slots, positions, slots)
    growth = w("Mul", w("Sub", slots, w.size(past, 2)), [0, 0, 0, 0, 0, 0, 1, 0])
    return w("Where", is_past, w("Pad", past, growth), w("MatMul", placing, new))


def _slots(w: Writer, positions: Value, slots: Value) -> tuple[Value, Value]:
    """Which keep their past, and a matrix of ones and zeros that takes each new token to its own."""
    at, own = w("Unsqueeze", w("Range", 0, slots, 1), axes=[1]), w("Unsqueeze", positions, axes=[1, 2])
    return w("Less", at, w.cut(own, 0, 1)), w.cast(w("Equal", at, own), w.dtype)
