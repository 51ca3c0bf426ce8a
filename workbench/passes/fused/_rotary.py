"""Rotary position embeddings: pairs of channels, turned by angles that grow with the position."""

from __future__ import annotations

from onnx_ir import Value

from workbench.graph._nodes import dims_of, static_shape
from workbench.passes.fused._heads import merge_heads, split_heads
from workbench.passes.fused._table import expands
from workbench.passes.fused._writer import Writer, known, ranked, require


def angles_at(w: Writer, cos: Value, sin: Value, positions: Value | None) -> tuple[Value, Value]:
    """From tables and positions of [batch, position], the cosines and sines as [batch, 1, position, pair]."""
    cos, sin = (w("Unsqueeze", w("Gather", x, positions) if positions else x, axes=[1]) for x in (cos, sin))
    return cos, sin


def rotated(w: Writer, x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """A pair is two neighbours if `interleaved`, and else one of each half. Channels beyond the pairs stay."""
    pairs, size = known(cos, 3), known(x, 3)
    require(2 * pairs <= size)
    if interleaved:
        a, b = (w.cut(x, first, 2 * pairs, step=2) for first in (0, 1))
    else:
        a, b = w.cut(x, 0, pairs), w.cut(x, pairs, 2 * pairs)
    parts = [w("Sub", w("Mul", a, cos), w("Mul", b, sin)), w("Add", w("Mul", b, cos), w("Mul", a, sin))]
    if interleaved:
        side_by_side = w("Concat", *(w("Unsqueeze", part, axes=[4]) for part in parts), axis=4)
        parts = [w("Reshape", side_by_side, [0, 0, 0, 2 * pairs])]
    if 2 * pairs < size:
        parts.append(w.cut(x, 2 * pairs, size))
    return w("Concat", *parts, axis=3) if len(parts) > 1 else parts[0]


@expands("RotaryEmbedding", domain="", opset=23)
def _standard(
    w: Writer,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    is_flat = ranked(x, 3, 4) == 3
    heads = split_heads(w, x, num_heads) if is_flat else x
    require(2 * known(cos, -1) == (rotary_embedding_dim or known(heads, 3)), "its tables are not as wide as its pairs")
    y = rotated(w, heads, *w.once(angles_at, cos, sin, positions), interleaved)
    return merge_heads(w, y) if is_flat else y


@expands("RotaryEmbedding", scale=1.0, is_packed_batching=0)
def _microsoft(
    w: Writer,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    if ranked(positions, 0, 1, 2) < 2:
        require(static_shape(positions) in ((), (1,)))
        positions = w.once(_counting_from, positions, w.size(x, ranked(x, 3, 4) - 2))
    if ranked(x, 3, 4) == 4 and not rotary_embedding_dim and (dims_of(x) or ())[3] is None:
        x = w("Reshape", x, [0, 0, 0, 2 * known(cos, 1)])  # which is all that the operator takes then
    heads = num_heads or known(x, -1) // (2 * known(cos, 1))
    return _standard(
        w, x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )


def _counting_from(w: Writer, first: Value, count: Value) -> Value:
    return w("Add", w("Unsqueeze", w("Range", 0, count, 1), axes=[0]), first)
