"""The loop IR: what it prints, and that simplifying an index keeps its value."""

import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.loops._builder import Builder
from workbench.loops._ir import Pointer, Value
from workbench.loops._text import as_text

OPS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
expressions = st.recursive(
    st.sampled_from(["i", "j"]) | st.integers(-3, 9), lambda inner: st.tuples(st.sampled_from(list(OPS)), inner, inner)
)


def evaluated(tree, **names):
    return (
        OPS[tree[0]](*(evaluated(x, **names) for x in tree[1:])) if isinstance(tree, tuple) else names.get(tree, tree)
    )


@given(expressions, st.integers(0, 99), st.integers(0, 99))
def test_the_printed_index_is_the_one_that_was_written(tree, i, j):
    b = Builder("f")
    out, names = b.parameter(Pointer, "out"), {name: b.parameter(Value, name) for name in "ij"}
    out.store(b.index(evaluated(tree, **names)))
    exec(as_text(b.finish()), scope := {})  # for scalars, the pseudo-code is Python
    scope["f"](result := [None], i, j)
    assert result == [evaluated(tree, i=i, j=j)]


def test_a_value_is_not_printed_past_a_change_to_what_it_read():
    b = Builder("f")
    x = b.parameter(Pointer, "x")
    first, total = x.load() + 1, b.variable(b.index(5))
    before = total.get() * 2
    x.store(b.index(70))
    total.add(1)
    (x + 1).store(first + before + total.get())
    exec(as_text(b.finish()), scope := {})
    scope["f"](result := [100, 0])
    assert result == [70, 101 + 10 + 6]


def test_loops_print_as_pseudo_code():
    b = Builder("scale")
    x, y, n = b.parameter(Pointer, "x", "float32"), b.parameter(Pointer, "y", "float32"), b.parameter(Value, "n")
    total = b.variable(b.zeros(4))
    for i in b.range(0, n, 4):
        (x + i).load(4).exp()  # which nothing uses
        with b.when(i > 8):
            total.add_product((x + i + 4).load(4), y.splat(4))
    y.store(total.get().fold())
    assert as_text(b.finish()).splitlines() == [
        "def scale(x, y, n):",
        "    sum = 0",
        "    for i in range(0, n, 4):",
        "        p0 = x + i",
        "        if i > 8:",
        "            sum += p0[4 :+ 4] * broadcast(y[0])",
        "    y[0] = sum_of_lanes(sum)",
    ]


def test_mistakes_are_named():
    b = Builder("f")
    x = b.parameter(Pointer, "x", "float32")
    with pytest.raises(TypeError, match="4 lanes of float32 and 8 lanes of float32"):
        x.load(4) + x.load(8)
    with pytest.raises(TypeError, match="Python cannot branch"):
        bool(x.load() > 0)
    with pytest.raises(TypeError, match="a condition is one bool"):
        b.when(x.load(4) > 0)
