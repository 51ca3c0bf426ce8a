"""Operators on tensors of any rank, in float32, against ONNX Runtime."""

import math

import numpy as np
import pytest
import scipy.special

import workbench as wb
from tests.backends.conftest import guarded_copy
from tests.helpers import assert_same, dims, noise, parse, reference
from tests.lower.test_views import factored
from tests.processors import AT_HAND, ISAS
from tests.tiers import portion

TYPES = {"float32": "float", "bool": "bool"}


def graph(body, feeds, opset=21, outputs="y", **weights):
    inputs = ", ".join(f"{TYPES.get(x.dtype.name, x.dtype.name)}[{dims(x.shape)}] {name}" for name, x in feeds.items())
    proto = parse(f"g ({inputs.replace('[]', '')}) => () {{ {body} }}", opset, **weights)
    for name in outputs.split():
        proto.graph.output.add().name = name
    return proto


def check(body, feeds, tolerance=1e-5, options=None, **more):
    """Compiled with nothing left to ONNX Runtime, and run on arrays that lie against a guard page."""
    proto = graph(body, feeds, **more)
    fn, expected = wb.compile(wb.load(proto), **options or {}), reference(proto, feeds)
    assert fn.report.fallbacks == {}
    for at_end in (False, True):
        assert_same(fn.run({name: guarded_copy(x, at_end) for name, x in feeds.items()}), expected, tolerance)
    return fn


def kinds(fn):
    return [kernel.kind for kernel in fn.report.fused]


# Functions

SPECIAL = [0, -0.0, 0.5, 1.5, 2.5, -0.5, -2.5, 1e-30, -1e-30, 1e-42, 2**23 + 1, 88.7, 89, -200, 3e38, -3e38]
FUNCTIONS = {
    "Ceil": np.ceil,
    "Erf": scipy.special.erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Round": np.rint,
    "Sigmoid": scipy.special.expit,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Tanh": np.tanh,
}


@pytest.mark.parametrize("isa", ISAS)
def test_functions_are_accurate_over_all_of_float32(isa):
    sizes = np.r_[np.linspace(0, 12, 20001), np.linspace(86, 112, 2001), np.geomspace(1e-20, 1e20, 5000)]
    x = np.r_[sizes, -sizes, SPECIAL, np.inf, -np.inf, np.nan].astype(np.float32)
    proto = graph(" ".join(f"{name}_ = {name}(x)" for name in FUNCTIONS), {"x": x}, outputs="_ ".join([*FUNCTIONS, ""]))
    outputs = wb.compile(wb.load(proto), isa=isa).run({"x": x})
    for name, function in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            expected = function(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(outputs[f"{name}_"], expected, rtol=5e-7, atol=2e-45, err_msg=name)
    assert (outputs["Erf_"][x > 4.3] == 1).all()  # or a GELU would not end at 0
    assert (outputs["Tanh_"][x < -11] == -1).all()


@pytest.mark.parametrize("first", ["Exp", "Softmax", "Softplus"])
def test_the_logarithm_of_a_denormal_result_is_finite(first):
    x = np.float32([0, -87.5, -88, -95, -1e4, -np.inf])
    proto = graph(f"e = {first}(x)  y = Log(e)", {"x": x})
    fn = wb.compile(wb.load(proto))
    assert fn.fallback_nodes == []
    np.testing.assert_allclose(fn.run({"x": x})["y"][1:], [-87.5, -88, -95, -np.inf, -np.inf], rtol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = {op}(x)" for op in "Abs Elu Gelu HardSigmoid HardSwish IsNaN LeakyRelu Neg Reciprocal Sqrt".split()),
        *(f"y = {op}(x, z)" for op in "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Mul PRelu Sub".split()),
        *(f"y = {op}(x, z, w)" for op in "Max Mean Min Sum".split()),
        *(f"n = Mul(x, w) y = Cast<to={to}>(n)" for to in (2, 3, 4, 5, 6, 9)),
        *(f"e = Constant<value_float={e}>() y = Pow(x, e)" for e in (-2.0, -0.5, 0.0, 0.5, 1.0, 3.0)),
        'y = Gelu<approximate="tanh">(x)',
        "y = Elu<alpha=0.3>(x)",
        "a = Less(x, z) b = Less(x, w) c = Not(b) d = And(a, c) e = Or(d, b) f = Xor(e, a) y = Where(f, x, z)",
        "h = Constant<value_float=0.5>() n = Neg(x) y = Clip(n, , h)",
        "y = BatchNormalization(x, v, v, v, v)",
    ],
)
def test_element_wise_operators(body):
    v = np.abs(noise(5))
    check(body, {"x": noise(3, 5, 19), "z": noise(5, 1), "v": v}, w=20 * noise(19))


@pytest.mark.parametrize("exponent", [0.5, -0.5, 0.0, -1.0, 3.0])
def test_powers_of_special_values(exponent):
    x = np.float32([-np.inf, -0.0, 0, -4, 4, np.inf, np.nan])
    proto = graph(f"e = Constant<value_float={exponent}>() y = Pow(x, e)", {"x": x})
    np.testing.assert_array_equal(wb.compile(wb.load(proto)).run({"x": x})["y"], reference(proto, {"x": x})["y"])


# Reductions


@pytest.mark.parametrize("shape", [(3, 5, 37), (2, 1, 16), (4, 3, 1), (2, 18, 3)])
@pytest.mark.parametrize(
    ("body", "opset"),
    [
        *((f"y = {op}<axis={axis}>(x)", 21) for op in ("Softmax", "LogSoftmax") for axis in (-1, 1)),
        ("y = Softmax(x)", 11),
        ("y = ReduceMax<axes=[0, 2], keepdims=0>(x)", 17),
        ("y = ReduceMin(x)", 17),
        ("y = ReduceMean<axes=[-1]>(x)", 17),
        ("a = Constant<value_ints=[1]>() y = ReduceSum<keepdims=0>(x, a)", 17),
        ("y = LayerNormalization(x, gain, gain)", 17),
        ("y = LayerNormalization<axis=1, epsilon=0.1>(x, gain)", 17),
        ("y = RMSNormalization(x, gain)", 23),
    ],
)
def test_reductions(body, opset, shape):
    check(body, {"x": 3 * noise(*shape) + 5}, opset=opset, options={"threads": 2}, gain=noise(shape[-1]))


def test_a_softmax_takes_masks_and_large_scores():
    x = 1000 * noise(4, 40)
    x[1, 3:], x[2, ::2] = -np.inf, np.finfo(np.float32).min
    check("y = Softmax(x)", {"x": x})


def test_the_largest_of_a_row_with_a_nan_is_nan():
    x = noise(3, 20)
    x[0], x[1, 7] = np.nan, np.nan
    y = wb.compile(wb.load(graph("y = ReduceMax<axes=[1], keepdims=0>(x)", {"x": x}, 17))).run({"x": x})["y"]
    np.testing.assert_array_equal(y, x.max(1))


@pytest.mark.parametrize("body", ["y = Sum(x, , x)", "y = Cast<to=99>(x)", 'y = Gelu<approximate="x">(x)'])
def test_invalid_nodes_get_a_clear_error(body):
    with pytest.raises(wb.WorkbenchError):
        wb.compile(wb.load(graph(body, {"x": noise(3)}))).run({"x": noise(3)})


def test_a_row_too_long_to_keep_is_computed_again():
    check("y = Softmax(x)", {"x": noise(2, 40001)})


def test_a_normalisation_that_is_spelled_out_is_one_kernel():
    body = """two = Constant<value_float=2.0>() mean = ReduceMean<axes=[-1]>(x) d = Sub(x, mean) square = Pow(d, two)
        variance = ReduceMean<axes=[-1]>(square) safe = Add(variance, two) root = Sqrt(safe) n = Div(d, root)
        y = Mul(n, w)"""
    assert kinds(check(body, {"x": noise(2, 7, 50)}, opset=13, w=noise(50))) == ["reduction"]


# Products


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 197, 33), (33, 70)),
        ((3, 100, 300), (300, 7)),
        ((2, 1, 5, 9), (3, 9, 100)),
        ((13, 6), (2, 6, 17)),
        ((1, 1, 1), (1, 1)),
        ((9,), (4, 9, 2)),
        ((3, 4, 9), (9,)),
    ],
)
def test_matmul(a, b, isa):
    check("y = MatMul(a, b)", {"a": noise(*a), "b": noise(*b)}, options={"isa": isa, "threads": 2})
    check("y = MatMul(a, b)", {"a": noise(*a)}, options={"isa": isa}, b=noise(*b))


@pytest.mark.parametrize("flags", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm_of_two_activations(flags):
    a, b = (noise(*shape[:: -1 if flag else 1]) for shape, flag in zip([(7, 20), (20, 35)], flags, strict=True))
    body = "y = Gemm<transA={}, transB={}, alpha=0.5, beta=2.0>(a, b, c)".format(*flags)
    check(body, {"a": a, "b": b, "c": noise(7, 1)})


@pytest.mark.parametrize(
    ("x", "w", "window"),
    [
        ((2, 3, 33, 32), (20, 3, 16, 16), "strides=[16, 16]"),
        ((2, 6, 9, 9), (5, 6, 1, 1), "group=1"),
        ((1, 6, 9, 9), (5, 6, 1, 1), "strides=[2, 3]"),
        ((1, 2, 4, 6, 6), (5, 2, 2, 3, 3), "strides=[2, 3, 3]"),
    ],
)
def test_convolutions_that_are_products(x, w, window):
    check(f"y = Conv<{window}>(x, w, b)", {"x": noise(*x), "w": noise(*w)}, b=noise(w[0]))


def test_bias_gelu_and_residual_go_in_the_epilogue():
    body = """p = MatMul(x, w) h = Add(b, p) root = Constant<value_float=1.4142135>() one = Constant<value_float=1.0>()
        d = Div(h, root) e = Erf(d) s = Add(e, one) m = Mul(h, s) y = Add(m, x)"""
    fn = check(body, {"x": noise(2, 9, 48)}, w=noise(48, 48), b=noise(48))
    assert [(k.kind, k.nodes) for k in fn.report.fused] == [("product, float32", tuple("phdesmy"))]


# Moving elements


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("indices", [np.int64(-1), np.array([[2, 0], [-3, 1]]), np.arange(20, dtype=np.int32) % 3])
def test_gather(axis, indices):
    check(f"t = Transpose(x) y = Gather<axis={axis}>(t, i)", {"x": noise(17, 4, 3), "i": np.asarray(indices)})
    check(f"y = Gather<axis={axis}>(x, i)", {"x": noise(3, 4, 17)}, i=indices)


@pytest.mark.parametrize("indices", [[[2, -1], [0, 3]], [[[1]], [[-2]]], [0, 1, 2]])
def test_gather_by_several_indices(indices):
    check("t = Transpose(x) y = GatherND(t, i)", {"x": noise(17, 4, 3), "i": np.array(indices)})


@pytest.mark.parametrize("to", [1, 3, 6, 9])
def test_int64_is_reshaped_and_cast(to):
    x = np.array([0, 1, -1, 2**31, -(2**31) - 1, 2**32, 2**63 - 1, -(2**63), 5, -(2**40)])
    body = f"r = Reshape(x, shape) y = Cast<to={to}>(r) j = Flatten<axis=0>(i) g = Gather(y, j)"
    fn = check(body, {"x": x, "i": np.array([4, -5])}, 0, outputs="y r g", shape=[5, 2])
    with pytest.raises(wb.WorkbenchError, match="'g' was given the index 5"):
        fn.run({"x": x, "i": np.array([4, 5])})


def test_an_index_out_of_range_is_named():
    x, wrong = noise(3, 4), np.array([0, 3])
    fn = wb.compile(wb.load(graph("y = Gather(x, i)", {"i": wrong}, x=x)))
    with pytest.raises(wb.WorkbenchError, match="'y' was given the index 3, for an axis of 3"):
        fn.run({"i": wrong})
    with pytest.raises(wb.WorkbenchError, match="'y' was given the index -4"):
        wb.compile(wb.load(graph("y = Gather(x, i)", {"x": x}, i=np.array([-4]))))


def test_a_declared_dim_order_is_only_a_view():
    proto, x = parse("g (float[2,3,4,5] x) => (float[2,3,4,5] y) { y = Tanh(x) }"), noise(2, 3, 4, 5)
    fn = wb.compile(wb.load(proto).with_dim_order({"x": "channels_last", "y": (3, 1, 0, 2)}))
    assert_same(outputs := fn.run({"x": x}), reference(proto, {"x": x}))
    assert outputs["y"].transpose(3, 1, 0, 2).flags.c_contiguous


def random_step(rng, values, weights):
    """The right side of a line, on the latest values for the most part."""
    name = list(values)[-1 - min(rng.geometric(0.7) - 1, len(values) - 1)]
    shape, rank = values[name].shape, values[name].ndim
    axis, peer = rng.integers(rank), rng.choice([other for other, x in values.items() if x.shape == shape])

    def held(array):
        weights[key := f"w{len(weights)}"] = np.asarray(array)
        return key

    def fitting():
        fits = [
            other
            for other, x in values.items()
            if x.ndim == rank and all((x.shape == np.array(shape)) | (x.shape == np.ones(rank)))
        ]
        return rng.choice([*fits, held(noise(*(size if rng.random() < 0.5 else 1 for size in shape)))])

    kept = [[int(rng.integers(shape[axis]))], [int(rng.choice([-9999, 9999]))], [axis]]
    return [
        lambda: f"Tanh({name})",
        lambda: f"{rng.choice(['Add', 'Mul', 'Max'])}({name}, {fitting()})",
        lambda: f"Sub({fitting()}, {name})",
        lambda: f"Transpose<perm={rng.permutation(rank).tolist()}>({name})",
        lambda: f"Reshape({name}, {held(factored(rng, math.prod(shape)))})",
        lambda: f"{rng.choice(['ReduceMean', 'ReduceMax'])}<axes=[{rng.choice([axis, -1])}]>({name})",
        lambda: f"Softmax<axis={rng.choice([axis, -1])}>({name})",
        lambda: (
            f"MatMul({name}, {held(noise(shape[-1], rng.choice([3, 16, 24])) / 4)})" if rank > 1 else f"Neg({name})"
        ),
        lambda: f"Concat<axis={axis}>({name}, {peer})",
        lambda: f"Slice({name}, {', '.join(map(held, kept))}, {held([np.sign(kept[1][0]) * rng.integers(1, 3)])})",
        lambda: f"Pad({name}, {held(rng.integers(0, 2, 2 * rank))}, {held(np.float32(0.5))})",
        lambda: f"Expand({name}, {held([2 if size == 1 else size for size in shape])})",
        lambda: f"Gather<axis={axis}>({name}, {held(rng.integers(shape[axis], size=3))})",
    ][rng.choice(13, p=np.array([2, 4, 2, 4, 4, 3, 2, 3, 1, 1, 1, 1, 1]) / 29)]()


def random_graph(seed):
    rng = np.random.default_rng(seed)
    feeds = {"x": noise(*factored(rng, rng.choice([96, 180, 576])))}
    values, weights, body = dict(feeds), {}, ""
    for step in range(12):
        body += f" v{step} = {random_step(rng, values, weights)}"
        values |= reference(graph(body, feeds, 17, f"v{step}", **weights), feeds)
    return body, feeds, {"opset": 17, "outputs": f"v11 v{rng.integers(7, 11)} v{rng.integers(7)}", **weights}


@pytest.mark.parametrize("seed", range(portion(80)))
def test_random_graphs(seed):
    body, feeds, more = random_graph(seed)
    check(body, feeds, 1e-4, {"isa": AT_HAND[seed % len(AT_HAND)], "threads": 1 + seed % 2}, **more)
