"""Symbolic sizes, and branches that are always taken."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import assert_same, noise, op_types, optimized, parse, reference
from tests.tiers import portion

SIZES = "s = Shape(x) n = Slice(s, i0, i1) t = Slice(s, i1, i2)"
NUMBERS = {"i0": [0], "i1": [1], "i2": [2], "i3": [3], "i6": [6], "m1": [-1], "m9": [-99], "end": [2**62]}


def simplified(body, rank=3):
    used = {name: value for name, value in NUMBERS.items() if name in f"{SIZES} {body}"}
    proto = parse(f"g (float[N,T,6] x) => (float[{','.join('?' * rank)}] y) {{ {SIZES} {body} }}", **used)
    model = optimized(proto, {"x": noise(2, 5, 6)}).model
    for shape in ((1, 1, 6), (3, 3, 6), (4, 2, 6)):
        assert_same(reference(model, {"x": noise(*shape)}), reference(proto, {"x": noise(*shape)}))
    return op_types(model)


@pytest.mark.parametrize(
    ("body", "rank", "left"),
    [
        ("c = Concat<axis=0>(n, t, i2, i3) y = Reshape(x, c)", 4, ["Reshape"]),
        ("p = Mul(n, t) c = Concat<axis=0>(p, i6) y = Reshape(x, c)", 2, ["Reshape"]),
        ("c = Concat<axis=0>(m1, i6) r = Reshape(x, c) b = Reshape(r, s) y = Abs(b)", 3, ["Abs"]),
        ("e = Expand(x, s) y = Abs(e)", 3, ["Abs"]),
        ("e = Slice(x, i0, t, i1) f = Slice(e, i0, end) y = Abs(f)", 3, ["Abs"]),
        ("e = Slice(x, m1, m9, i2, m1) y = Abs(e)", 3, ["Slice", "Abs"]),  # it keeps the shape, and reverses
        ("u = Unsqueeze(x, i1) y = Unsqueeze(u, m1)", 5, ["Unsqueeze"]),
        ("c = Concat<axis=0>(t, n, i6) y = Reshape(x, c)", 3, ["Shape", "Slice", "Slice", "Concat", "Reshape"]),
        ("c = Concat<axis=0>(m1, i6) r = Reshape(x, c) a = Abs(r) m = Mul(a, r) y = Reshape(m, s)", 3, ["Abs", "Mul"]),
        (
            "c = Concat<axis=0>(m1, i6) r = Reshape(x, c) a = Abs(r) b = Reshape(a, s) z = ReduceSum(a) y = Add(b, z)",
            3,
            ["Shape", "Reshape", "Abs", "Reshape", "ReduceSum", "Add"],
        ),
        (
            "c = Concat<axis=0>(m1, i6) r = Reshape(x, c) a = Softmax<axis=0>(r) y = Reshape(a, s)",
            3,
            ["Shape", "Reshape", "Softmax", "Reshape"],
        ),
        ("c = Concat<axis=1>(x, x) d = Concat<axis=1>(x, c) y = Concat<axis=2>(d, d)", 3, ["Concat", "Concat"]),
        ("e = Expand(x, s) c = Cast<to=7>(e) a = Add(i0, c) m = Div(a, i1) y = Cast<to=1>(m)", 3, ["Cast", "Cast"]),
        ("e = Expand(x, s) c = Cast<to=7>(e) a = Mul(c, i0) y = Cast<to=1>(a)", 3, ["Cast", "Mul", "Cast"]),
        ("q = Equal(s, m1) w = Where(q, i1, s) e = Expand(x, w) y = Abs(e)", 3, ["Abs"]),
    ],
)
def test_what_is_left(body, rank, left):
    assert simplified(body, rank) == left


def test_a_size_is_computed_once():
    body = "a = Abs(x) z = Shape(a) k = Gather(z, i1) p = Mul(k, t) f = Cast<to=1>(p) y = Mul(a, f)"
    assert simplified(body).count("Shape") == 1


@settings(max_examples=portion(150))
@given(st.integers(0, 10**6))
def test_random_shape_computations(seed):
    rng, scalars, lines = np.random.default_rng(seed), ["n", "t", "i1", "i2", "i3"], []
    for at in range(6):
        a, b = rng.choice(scalars, 2)
        step = [
            f"v{at} = {rng.choice(['Add', 'Sub', 'Mul'])}({a}, {b})",
            f"v{at} = Div({a}, {rng.choice(['n', 't', 'i2'])})",
            f"q{at} = Equal({a}, {b}) v{at} = Where(q{at}, {b}, i3)",
            f"e{at} = Slice(x, {a}, {b}, i{rng.integers(3)}) "
            f"z{at} = Shape(e{at}) v{at} = Gather(z{at}, i{rng.integers(3)})",
        ][rng.integers(4)]
        lines.append(step)
        scalars.append(f"v{at}")
    simplified(" ".join(lines) + f" c = Concat<axis=0>({', '.join(scalars[5:])}) y = Cast<to=1>(c)", 1)


@pytest.mark.parametrize("passes", [["fold-constants", "dead-nodes"], ["simplify-shapes", "dead-nodes"]], ids=str)
def test_static_sizes_are_followed_through_int32(passes):
    """As TensorFlow's exports compute them."""
    text = """g (float[N,5,2] x) => (float[N,5,2] y) { s = Shape(x)  narrow = Cast<to=6>(s)  twice = Add(narrow, narrow)
        tail = Slice(twice, i1, i3)  f = Cast<to=1>(tail)  y = Mul(x, f) }"""
    assert "Shape" not in op_types(optimized(parse(text, i1=[1], i3=[3]), passes=passes).model)


@pytest.mark.parametrize(
    "wraps", ["p = Mul(s, large)  w = Cast<to=6>(p)", "k = Cast<to=6>(s)  l = Cast<to=6>(large)  w = Mul(k, l)"]
)
def test_a_size_in_int32_may_wrap(wraps):
    text = f"""g (float[N] x) => (float[1] y) {{ s = Shape(x)  {wraps}  back = Cast<to=7>(w)  exact = Mul(s, large)
        lost = Sub(exact, back)  y = Cast<to=1>(lost) }}"""
    model = wb.optimize(wb.load(parse(text, large=[2**30]))).model
    assert reference(model, {"x": noise(4)})["y"] == 2**32


@pytest.mark.parametrize("rank", [2, 3])
def test_a_branch_that_is_always_taken(rank):
    text = """g (float[N,4] x) => (float[N,4] y, float[4] z) { s = Shape(x) r = Size(s) c = Equal(r, rank)
        y, z = If(c) <then_branch = t () => (float[N,4] a, float[4] k) <float[4] w = {1, 2, 3, 4}> {
                a = Mul(x, w) k = Neg(w) },
            else_branch = e () => (float[N,4] b, float[4] l) {
                b = Abs(x) l = Constant<value_floats=[4.0, 3.0, 2.0, 1.0]>() }> }"""
    result = optimized(proto := parse(text, rank=rank))
    assert op_types(result.model)[0] == ("Mul" if rank == 2 else "Abs")
    assert "If" not in op_types(result.model)
    assert_same(wb.compile(wb.load(proto)).run({"x": noise(1, 4)}), reference(proto, {"x": noise(1, 4)}))
