"""What all kinds of attention share. Heads have the axes [batch, head, position, channel]."""

from __future__ import annotations

from onnx_ir import DataType, Value

from workbench.passes.fused._writer import Writer, known, require


def head_size(width: int, heads: int) -> int:
    require(heads > 0 and width % heads == 0, f"{width} channels do not make {heads} heads")
    return width // heads


def split_heads(w: Writer, x: Value, heads: int, width: int | None = None) -> Value:
    """From [batch, position, width]."""
    size = head_size(width or known(x, 2), heads)
    return w("Transpose", w("Reshape", x, [0, 0, heads, size]), perm=[0, 2, 1, 3])


def split_packed(w: Writer, x: Value, *parts: tuple[int, int]) -> list[Value]:
    """Queries, keys and values that lie side by side, each with its number of heads and its width."""
    start, split = 0, []
    for heads, width in parts:
        split.append(split_heads(w, w.cut(x, start, start + width), heads, width))
        start += width
    return split


def merge_heads(w: Writer, x: Value) -> Value:
    return w("Reshape", w("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, known(x, 1) * known(x, 3)])


def appended(w: Writer, past: Value | None, new: Value) -> Value:
    return w("Concat", past, new, axis=2) if past else new


def attend(
    w: Writer, q: Value, k: Value, v: Value, *biases: Value | None, scale: float = 0.0, softcap: float = 0.0
) -> Value:
    """A scale of 0 stands for the usual one. The biases are added to the scores."""
    heads, scale = known(q, 1), scale or known(q, 3) ** -0.5
    keys = w("Transpose", _for_each_head(w, k, heads), perm=[0, 1, 3, 2])
    if w.dtype == DataType.FLOAT16:  # where a product may overflow before it is scaled
        scores = w("MatMul", w("Mul", q, scale), keys)
    else:
        scores = w("Mul", w("MatMul", q, keys), scale)
    if softcap > 0:
        scores = w("Mul", w("Tanh", w("Div", scores, softcap)), softcap)
    for bias in biases:
        scores = w.plus(scores, bias)
    return w("MatMul", w("Softmax", scores, axis=-1), _for_each_head(w, v, heads))


def without_blind_rows(w: Writer, y: Value, bias: Value) -> Value:
    """Zeros for a query from which the bias hides every key."""
    return w("Where", w("Greater", w("ReduceMax", bias, axes=[-1]), w.lowest), y, 0.0)


def _for_each_head(w: Writer, x: Value, heads: int) -> Value:
    """Neighbouring heads share their keys and values."""
    require(heads % known(x, 1) == 0)
    if (group := heads // known(x, 1)) == 1:
        return x
    repeated = w("Expand", w("Unsqueeze", x, axes=[2]), [1, 1, group, 1, 1])
    return w("Reshape", repeated, [0, heads, -1, known(x, 3)])
