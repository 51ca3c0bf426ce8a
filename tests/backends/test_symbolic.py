"""Kernels whose sizes are arguments."""

import random

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.backends.conftest import guarded_copy
from tests.decoders import encoder, tokens
from tests.helpers import assert_same, noise, parse, reference
from tests.tiers import portion

SIZES = [(1, 1), (1, 5), (3, 2), (2, 15), (1, 16), (2, 17), (1, 67), (2, 131), (1, 397)]


def run_as_compiled(fn, feeds):
    """With no way to compile again."""
    return fn._instance.run({name: guarded_copy(array) for name, array in feeds.items()})


def check(proto, feeds_of, sizes=SIZES, tolerance=1e-5, **options):
    fn = wb.compile(wb.load(proto), **options)
    assert (fn.fallback_nodes, fn._code.sizing is not None) == ([], True), fn.report.fallbacks
    for each in sizes:
        assert_same(run_as_compiled(fn, feeds := feeds_of(*each)), reference(proto, feeds), tolerance)
    return fn


@pytest.mark.parametrize("threads", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_an_encoder_takes_every_batch_and_length(isa, threads):
    fn = check(encoder(), tokens, threads=threads)
    assert [kernel.nodes[-3:] for kernel in fn.kernels if "attention" in kernel.kind] == [("o", "ot", "joined")]


@pytest.mark.parametrize(
    "scheme", [{}, {"weights": "int4"}, {"weights": "int4", "activations": "int8"}, {"activations": "float"}], ids=str
)
@pytest.mark.slow
def test_quantised_kernels_give_what_those_for_fixed_sizes_do(scheme):
    """And those are held to ONNX Runtime elsewhere. Between two runtimes, roundings would flip."""
    model = wb.quantize(wb.load(encoder()), **scheme).model
    fn = wb.compile(model)
    assert fn.fallback_nodes == []
    for sizes in SIZES[1::3]:
        fixed = wb.compile(model, dict.fromkeys(feeds := tokens(*sizes), sizes))
        found, wanted = run_as_compiled(fn, feeds)["y"], fixed.run(feeds)["y"]
        assert np.median(abs(found - wanted)) < 1e-5
        assert abs(found - reference(model, feeds)["y"]).mean() < 0.01


@pytest.mark.parametrize(
    ("group", "dtype", "has_zero"),
    [(0, "int4", False), (8, "uint4", False), (16, "int4", True), (32, "int4", False), (96, "uint4", True)],
)
def test_one_row_by_nibbles(isa, group, dtype, has_zero):
    """Each input is within a bit or two of float32's step at the largest of its 32."""
    rng, depth, columns = np.random.default_rng(0), 192, 70
    low, shape = -8 * (dtype == "int4"), (depth // group, columns) if group else (columns,)
    w, zero, scale = rng.integers(low, low + 16, (depth, columns)), rng.integers(low, low + 16, shape), noise(*shape)
    how = f"axis=0, block_size={group}" if group else "axis=1"
    body = f"d = DequantizeLinear<{how}>(w, scale{', zero' * has_zero})  m = MatMul(x, d)  y = Add(m, bias)"
    held = {"w": w.astype(getattr(ml_dtypes, dtype)), "scale": scale, "bias": noise(columns) / 1e6}
    held |= {"zero": zero.astype(getattr(ml_dtypes, dtype))} if has_zero else {}
    fn = wb.compile(wb.load(parse(f"g (float[L,192] x) => (y) {{ {body} }}", 21, **held)), threads=2)
    each = [np.repeat(x, group, 0) if group else x for x in (zero * has_zero, scale)]
    exact = (w - each[0]) * each[1].astype(float)

    x = noise(7, depth) * np.float32([[1], [1e-5], [1e20], [0], [1], [1], [1]])
    x[0, ::37] *= 300
    x[4, 5], x[5, 190] = np.inf, np.nan
    for rows in (x, x[:5], *x[:, None]):
        with np.errstate(invalid="ignore"):
            largest = abs(rows).reshape(len(rows), -1, 32).max(-1).repeat(32, -1)
            wanted, error = rows @ exact + held["bias"], (2**-22 * largest + 1e-6 * abs(rows)) @ abs(exact) + 1e-12
        found, finite = run_as_compiled(fn, {"x": rows})["y"], np.isfinite(wanted)
        assert (abs(found[finite] - wanted[finite]) <= error[finite]).all()
        assert not np.isfinite(found[~finite]).any()


def test_a_table_of_nibbles_is_looked_up_as_it_is():
    table = np.random.default_rng(0).integers(-8, 8, (9, 6)).astype(ml_dtypes.int4)
    proto = parse("g (int64[L] i) => (y) { wide = Cast<to=3>(table)  y = Gather(wide, i) }", 21, table=table)
    fn = check(proto, lambda: {"i": np.array([8, -9, 3])}, [()], passes=[])
    assert len(fn.kernels) == 1


def test_the_scores_are_never_whole():
    fn, length = wb.compile(wb.load(encoder())), 400
    scores = 4 * 8 * 4 * length**2
    assert fn.bundle_for({"ids": (8, length)}).arena_bytes < scores / 2
    assert wb.compile(wb.load(encoder()), {"ids": (8, length)}).bundle.arena_bytes < scores / 2


@pytest.mark.parametrize("pattern", ["unstructured", "4x1"])
@pytest.mark.slow
def test_sparse_floats(isa, pattern):
    model = wb.prune(wb.load(encoder()), 0.9, layers="all", pattern=pattern).model
    fn = check(model.to_onnx(), tokens, SIZES[1::2], sparse=True, threads=2)
    assert {kernel.kind for kernel in fn.kernels if "down" in kernel.nodes} == {"sparse, float32, staged"}


def test_a_sparse_product_multiplies_what_is_not_finite_by_its_zeros():
    proto = parse("g (float[L,400] x) => (y) { y = MatMul(x, w) }", w=noise(400, 48, zeros=0.9))
    x = noise(21, 400)
    x[3, 7], x[20, 399] = np.inf, np.nan
    check(proto, lambda: {"x": x}, [()], shapes={"x": (None, 400)}, sparse=True)


@pytest.mark.parametrize("zero", [0, 3])
@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.slow
def test_sparse_bytes_are_exact(isa, zero, signed):
    rng, dtype = np.random.default_rng(0), np.int8 if signed else np.uint8
    w = rng.integers(-128, 128, (1200, 44)).astype(np.int8) * (rng.random((300, 1, 44)) < 0.1).repeat(4, 1).reshape(
        -1, 44
    )
    text = f"""g ({dtype.__name__}[N,L,1200] x) => (y) {{
        a = DequantizeLinear(x, one, own)  b = DequantizeLinear(w, one, zero)  y = MatMul(a, b) }}"""
    proto = parse(text, w=w, one=np.float32(1), own=dtype(5), zero=np.int8(zero))
    fn = wb.compile(wb.load(proto), sparse=True, threads=2)
    assert fn.kernels[0].kind.endswith("staged")
    for batch, length in SIZES[1::2]:
        x = rng.integers(256, size=(batch, length, 1200)).astype(dtype)
        np.testing.assert_array_equal(run_as_compiled(fn, {"x": x})["y"], (x.astype(int) - 5) @ (w.astype(int) - zero))
    np.testing.assert_array_equal(fn._instance.reader()(next(p.slot for p in fn._instance.constants if p.is_sparse)), w)


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm=[0,2,1]>(x)  y = MatMul(t, x)",
        "t = Transpose<perm=[2,0,1]>(x)  y = Relu(t)",
        "y = Softmax<axis=1>(x)",
        "y = ReduceMean<axes=[0,1]>(x)",
        "y = ReduceMax<axes=[1]>(x)",
        "n = Neg(x)  y = Concat<axis=1>(x, n, x)",
        "y = Slice(x, last, end, one)",
        "n = Shape<start=1,end=2>(x)  m = Neg(x)  c = Concat<axis=1>(x, m)  f = Mul(n, last)  y = Slice(c,f,end,one)",
        "y = Slice(x, zero, end, one, two)",
        "y = Pad(x, pads)",
        "y = Tile(x, times)",
        "t = Transpose<perm=[0,2,1]>(x)  i = Cast<to=7>(t)  y = CumSum(i, final)",
        "i = Cast<to=6>(x)  y = CumSum<exclusive=1, reverse=1>(i, final)",
        "n = Abs(x)  s = CumSum<exclusive=1>(n, first)  y = Sqrt(s)",
        "n = Size(x)  y = Range(final, n, three)",
        "n = Size(x)  m = Neg(three)  y = Range(n, final, m)",
        "y = Flatten<axis=2>(x)",
        "y = Shape(x)",
        "n = Size(x)  f = Cast<to=1>(n)  y = Div(x, f)",
        "n = Shape(x)  c = ConstantOfShape<value=float[1]{2.5}>(n)  y = Add(c, x)",
        "t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  y = Trilu<upper=0>(s, first)",
        "y = Gather<axis=1>(x, last)",
        "i = Cast<to=7>(x)  m = Mul(i, big)  y = ReduceSum(m, one)",
        "s = Mul(x, wide)  a = Sin(s)  b = Cos(s)  y = Sub(a, b)",
        "q, s, z = DynamicQuantizeLinear(x)  t = Transpose<perm=[0,2,1]>(q)  y = MatMulInteger(t, q, z, z)",
    ],
)
def test_operators(body):
    given = {"zero": [0], "one": [1], "two": [2], "last": [-1], "end": [2**63 - 1], "pads": [0, 2, 1, 0, 2, 0]}
    given |= {"three": 3, "times": [2, 3, 1], "final": -1, "first": 1, "big": 2**40, "wide": np.float32(1e6)}
    used = {name: value for name, value in given.items() if name in body}
    proto = parse(f"g (float[N,L,20] x) => (y) {{ {body} }}", **used)
    check(proto, lambda *sizes: {"x": 3 * noise(*sizes, 20)}, SIZES[:-1])


@pytest.mark.parametrize(
    "body",
    [
        "s = Slice(x, far, end, one)  y = Softmax<axis=1>(s)",
        "m = Shape<start=1>(z)  s = Slice(x, m, end, one)  t = Transpose(s)  y = MatMul(t, s)",
        "n = Shape<start=1>(x)  m = Shape<start=1>(z)  y = Range(m, n, first)",
        "n = Shape<start=1>(x)  m = Sub(n, far)  y = ConstantOfShape(m)",
    ],
)
def test_a_size_that_is_a_difference(body):
    """With its symbols at any one value, it may be 0 or less."""
    body = body.replace("y = Range(m, n,", "a = Squeeze(m)  b = Squeeze(n)  y = Range(a, b,")
    given = {"far": [96], "end": [2**63 - 1], "one": [1], "first": 1}
    used = {name: value for name, value in given.items() if name in body}
    proto = parse(f"g (float[N,L] x, float[N,M] z) => (y) {{ {body} }}", **used)
    check(proto, lambda a, b: {"x": noise(2, a), "z": noise(2, b)}, [(97, 1), (130, 101)])


def random_graph(seed):
    """Its shapes are lists of sizes, each a number or a product of symbols."""
    pick, weights, body = random.Random(seed), {}, []
    shapes = {"x": ["N", "L", 12], "z": ["N", "M", 12]}

    def add(text, shape):
        body.append(f"{(name := f'v{len(body)}')} = {text}")
        shapes[name] = shape

    def held(array):
        weights[name := f"w{len(weights)}"] = array
        return name

    for _ in range(pick.randint(3, 12)):
        shape = shapes[x := pick.choice(list(shapes)[-3:])]
        axis, others = pick.randrange(len(shape)), list(shapes.items())
        match pick.randrange(9):
            case 0 | 1:
                perm = pick.sample(range(len(shape)), len(shape))
                add(f"Transpose<perm={perm}>({x})", [shape[at] for at in perm])
            case 2:
                fitting = [name for name, own in others if all(own[at] in (1, shape[at]) for at in range(3))]
                add(f"{pick.choice(['Add', 'Mul', 'Max'])}({x}, {pick.choice(fitting)})", shape)
            case 3:
                add(f"Softmax<axis={axis}>({x})", shape)
            case 4:
                add(f"ReduceMean<axes=[{axis}]>({x})", [*shape[:axis], 1, *shape[axis + 1 :]])
            case 5 if isinstance(shape[2], int):
                add(f"MatMul({x}, {held(noise(shape[2], width := pick.choice([3, 20, 70])))})", [*shape[:2], width])
            case 5 | 6:
                add(f"Transpose<perm=[0,2,1]>({x})", [shape[0], shape[2], shape[1]])
                add(f"MatMul({x}, v{len(body) - 1})", [shape[0], shape[1], shape[1]])
                if pick.random() < 0.6:
                    add(f"Softmax(v{len(body) - 1})", [shape[0], shape[1], shape[1]])
                    add(f"MatMul(v{len(body) - 1}, {x})", shape)
            case 7:
                alike = [
                    (name, own)
                    for name, own in others
                    if own[:axis] + own[axis + 1 :] == shape[:axis] + shape[axis + 1 :]
                ]
                name, own = pick.choice(alike)
                size = (
                    shape[axis] + own[axis]
                    if {type(shape[axis]), type(own[axis])} == {int}
                    else (shape[axis], "+", own[axis])
                )
                add(f"Concat<axis={axis}>({x}, {name})", [*shape[:axis], size, *shape[axis + 1 :]])
            case 8 if isinstance(shape[1], int) and shape[1] > 1:
                add(f"Slice({x}, {held([1])}, {held([shape[1]])}, {held([1])})", [shape[0], shape[1] - 1, shape[2]])
            case 8:
                add(f"Tanh({x})", shape)
    text = f"g (float[N,L,12] x, float[N,M,12] z) => (y) {{ {' '.join(body)}  y = Neg({list(shapes)[-1]}) }}"
    return parse(text, **weights)


@pytest.mark.parametrize("seed", range(portion(60)))
def test_random_graphs(seed):
    sizes = [(1, 1, 1), (2, 5, 3), (17, 4, 19), (3, 37, 1)]
    check(random_graph(seed), lambda n, a, b: {"x": noise(n, a, 12), "z": noise(n, b, 12)}, sizes, 2e-3, threads=2)
