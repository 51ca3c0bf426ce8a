"""Each kernel against ONNX Runtime, on awkward shapes, for each instruction set and several thread counts."""

import dataclasses
import re

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import workbench as wb
from tests import emulation
from tests.backends.conftest import guarded_copy
from tests.helpers import assert_same, dims, noise, parse, reference, small_network
from tests.processors import AT_HAND, needing
from tests.tiers import portion

EPILOGUES = [
    *("y = Identity(a)", "y = Relu(a)", "y = Add(r, a)", "s = Add(a, r)  y = Clip(s, low, high)"),
    *("s = Sigmoid(a)  y = Mul(a, s)", "s = Tanh(a)  m = Mul(s, r)  y = Sub(m, high)"),
]
LAYOUTS = [None, "channels_first", "channels_last"]
TARGETS = [*map(wb.kernels.target, 2 * AT_HAND), *emulation.AT_HAND]  # emulated ones take longer
options = st.fixed_dictionaries(
    {
        "isa": st.sampled_from(TARGETS),
        "threads": st.integers(1, 3),
        "layout": st.sampled_from(LAYOUTS),
        "last": st.sets(st.sampled_from("xry")),  # the arrays that lie channels-last
    }
)
sides = st.one_of(st.integers(1, 9), st.sampled_from([14, 16, 17, 28, 33, 57, 112]))


def check(layer, x, options, epilogue=EPILOGUES[0], before="", interpret=True, **constants):
    """The layer and its epilogue run natively, and on the interpreter, as they do in ONNX Runtime."""
    feeds = {"x": noise(*x)}
    alone = parse(f"g (float[{dims(x)}] x) => (a) {{ {before}  a = {layer} }}", **constants)
    feeds["r"] = noise(*reference(alone, feeds)["a"].shape, seed=1)
    result, options = f"float[{dims(feeds['r'].shape)}]", dict(options)
    text = f"g (float[{dims(x)}] x, {result} r) => ({result} y) {{ {before}  a = {layer}  {epilogue} }}"
    proto = parse(text, low=np.float32(-1), high=np.float32(2), **constants)
    expected = reference(proto, feeds)

    last = {name for name in options.pop("last") if (feeds | expected)[name].ndim > 2}
    fn = wb.compile(wb.load(proto).with_dim_order(dict.fromkeys(last, "channels_last")), **options)
    assert fn.report.fallbacks == {}
    for at_end in (False, True):
        guarded = {name: guarded_copy(array, at_end, last=name in last) for name, array in feeds.items()}
        assert_same(fn.run(guarded), expected, 1e-4)
    if interpret:
        interpreted = wb.compile(wb.load(proto), backend="interpreter", sparse=options.get("sparse"))
        assert interpreted.fallback_nodes == []
        assert_same(interpreted.run(feeds), expected, 1e-4)
    return fn


@given(
    st.tuples(st.integers(1, 4), st.integers(1, 70), sides, sides),
    st.integers(1, 70),
    st.sampled_from([0, 0.5, 0.9, 1]),
    st.booleans(),
    st.sampled_from(EPILOGUES),
    options,
)
@settings(max_examples=portion(200))
def test_pointwise(x, channels, zeros, sparse, epilogue, options):
    weights = {"w": noise(channels, x[1], 1, 1, zeros=zeros), "b": noise(channels)}
    check("Conv(x, w, b)", x, options | {"sparse": sparse}, epilogue, **weights)


@given(
    st.sampled_from([(1, 1201, 7, 7), (2, 900, 3, 5), (1, 777, 28, 29), (1, 3700, 2, 2)]),
    st.integers(1, 5),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([0.5, 0.999]),
    st.sampled_from(EPILOGUES),
    options,
)
@settings(max_examples=portion(40))
def test_deep_sparse_layers_go_in_slabs(x, rows, block, zeros, epilogue, options):
    mask = np.repeat(noise(rows, x[1], 1, 1, zeros=zeros) != 0, block, 0)
    w, b = np.where(mask, noise(*mask.shape, seed=2) / 30, 0), noise(len(mask))
    options |= {"sparse": True, "isa": dataclasses.replace(options["isa"], l1=2**13)}
    fn = check("Conv(x, w, b)", x, options, epilogue, interpret=False, w=w, b=b)
    ((packing, raw),) = (pair for pair in fn._instance.constants.items() if pair[0].is_sparse)
    assert packing.table.slabs > 1
    np.testing.assert_array_equal(packing.unpack(raw), w)
    assert len(raw) <= packing.nbytes


@given(
    st.tuples(st.integers(1, 4), st.integers(2, 9), sides, sides),
    st.sampled_from([(3, 1), (5, 1), (3, 2), (2, 1), (7, 1)]),
    st.integers(1, 2),
    st.sampled_from(["SAME_UPPER", "SAME_LOWER", "even"]),
    st.sampled_from(EPILOGUES),
    options,
)
@settings(max_examples=portion(200))
def test_depthwise(x, window, stride, padding, epilogue, options):
    size, dilation = window
    pad = size // 2 * dilation
    pads = f'auto_pad="{padding}"' if padding != "even" and dilation == 1 else f"pads=[{dims([pad] * 4)}]"
    layer = f"Conv<group={x[1]}, strides=[{stride},{stride}], dilations=[{dilation},{dilation}], {pads}>(x, w, b)"
    check(layer, x, options, epilogue, w=noise(x[1], 1, size, size), b=noise(x[1]))


@given(st.data(), st.integers(1, 2), st.integers(1, 3), st.sampled_from(EPILOGUES), options)
@settings(max_examples=portion(200))
def test_any_convolution(data, rank, groups, epilogue, options):
    def each(strategy):
        return [data.draw(strategy) for _ in range(rank)]

    extents, taps, strides, dilations = (
        each(sides),
        each(st.integers(1, 4)),
        each(st.integers(1, 4)),
        each(st.integers(1, 2)),
    )
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(taps, dilations, strict=True)]
    pads = [data.draw(st.integers(0, span)) for span in spans * 2]
    assume(all(extents[i] + pads[i] + pads[rank + i] >= spans[i] for i in range(rank)))
    batch, depth, outputs = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 19)))
    layer = f"Conv<group={groups}, strides=[{dims(strides)}], dilations=[{dims(dilations)}], pads=[{dims(pads)}]>(x, w)"
    x, options = (batch, groups * depth, *extents), options | {"sparse": data.draw(st.booleans())}
    check(layer, x, options, epilogue, w=noise(groups * outputs, depth, *taps))


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 40), st.integers(1, 150)),
    st.sampled_from(["MatMul(x, w)", "Gemm(x, w, one)", "Gemm<alpha=0.5, beta=-2.0, transB=1>(x, t, b)"]),
    st.booleans(),
    st.sampled_from(EPILOGUES),
    options,
)
@settings(max_examples=portion(80))
def test_matrix_product(sizes, layer, sparse, epilogue, options):
    batch, depth, channels = sizes
    weight = noise(depth, channels, zeros=0.5)
    constants = {"w": weight, "t": weight.T, "b": noise(1, channels), "one": np.float32(1)}
    check(layer, (batch, depth), options | {"sparse": sparse}, epilogue, **constants)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 9), sides, sides),
    st.sampled_from(
        [
            "GlobalAveragePool(x)",
            "ReduceMean<axes=[-1,2], keepdims=0>(x)",
            "AveragePool<kernel_shape=[{2},{3}]>(x)",
            "Add(x, x)",
            "Relu(x)",
            "Reshape(x, rows)",
        ]
    ),
    st.sampled_from(EPILOGUES),
    options,
)
@settings(max_examples=portion(80))
def test_kernels_without_weights(x, layer, epilogue, options):
    check(layer.format(*x), x, options, epilogue, rows=[0, 0, -1])


@given(st.data(), st.integers(1, 2), st.sampled_from([1, 2, 4]), st.sampled_from([0.5, 0.9, 1]), options)
@settings(max_examples=portion(200))
def test_any_sparse_convolution(data, rank, block, zeros, options):
    def each(*choices):
        return [data.draw(st.sampled_from(choices)) for _ in range(rank)]

    extents, taps = each(1, 2, 5, 7, 14, 17, 33, 250 if rank == 1 else 57), each(1, 1, 2, 3, 3, 5, 13)
    strides, dilations, pads = each(1, 1, 2, 3, 4, 7), each(1, 1, 2, 5), each(0, 1, 2, 9) + each(0, 1, 2, 9)
    assume(all(extents[i] + pads[i] + pads[rank + i] > (taps[i] - 1) * dilations[i] for i in range(rank)))
    batch, groups, depth, rows = (data.draw(st.integers(1, most)) for most in (3, 3, 5, 5))
    mask = np.repeat(noise(groups * rows, depth, *taps, zeros=zeros) != 0, block, 0)
    layer = (
        f"Conv<group={groups}, strides=[{dims(strides)}], dilations=[{dims(dilations)}], pads=[{dims(pads)}]>(x, w, b)"
    )
    x, weights = (batch, groups * depth, *extents), {"w": np.where(mask, noise(*mask.shape), 0), "b": noise(len(mask))}
    fn = check(layer, x, options | {"sparse": True}, data.draw(st.sampled_from(EPILOGUES)), interpret=False, **weights)
    (packing,) = (each for each in fn._instance.constants if each.is_sparse)
    np.testing.assert_array_equal(packing.unpack(fn._instance.constants[packing]), weights["w"])


@given(st.data(), st.integers(1, 2), st.sampled_from(EPILOGUES), options)
@settings(max_examples=portion(120))
def test_pooling(data, rank, epilogue, options):
    def each(strategy):
        return [data.draw(strategy) for _ in range(rank)]

    extents, taps, strides = each(sides), each(st.integers(1, 4)), each(st.integers(1, 3))
    pads = [data.draw(st.integers(0, size - 1)) for size in taps * 2]
    assume(all(extents[i] + pads[i] + pads[rank + i] >= taps[i] for i in range(rank)))
    kinds = ["MaxPool<ceil_mode=0", "AveragePool<ceil_mode=0", "AveragePool<count_include_pad=1"]
    kinds += ["MaxPool<ceil_mode=1", "AveragePool<ceil_mode=1"] * all(np.less_equal(strides, taps) & (not any(pads)))
    window = f"kernel_shape=[{dims(taps)}], strides=[{dims(strides)}], pads=[{dims(pads)}]"
    x = (data.draw(st.integers(1, 3)), data.draw(st.integers(1, 70)), *extents)
    check(f"{data.draw(st.sampled_from(kinds))}, {window}>(x)", x, options, epilogue, interpret=False)


@given(st.data(), st.integers(1, 2), st.sampled_from(EPILOGUES), options)
@settings(max_examples=portion(80))
def test_transposed_convolution(data, rank, epilogue, options):
    def each(strategy):
        return [data.draw(strategy) for _ in range(rank)]

    extents, taps, strides = each(st.integers(1, 17)), each(st.integers(1, 4)), each(st.integers(1, 3))
    pads = [data.draw(st.integers(0, (size - 1) // 2)) for size in taps * 2]
    extra = [data.draw(st.integers(0, stride - 1)) for stride in strides]
    batch, depth, outputs = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 40)))
    layer = f"ConvTranspose<strides=[{dims(strides)}], pads=[{dims(pads)}], output_padding=[{dims(extra)}]>(x, w, b)"
    weights = {"w": noise(depth, outputs, *taps), "b": noise(outputs)}
    check(layer, (batch, depth, *extents), options, epilogue, interpret=False, **weights)


@given(
    st.tuples(st.integers(1, 2), st.integers(1, 40), st.integers(1, 17), st.integers(1, 17)),
    st.tuples(st.integers(1, 4), st.integers(2, 4)),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.sampled_from(['mode="linear"', 'nearest_mode="floor"', 'nearest_mode="ceil"', 'mode="nearest"']),
    st.sampled_from(EPILOGUES),
    options,
)
@settings(max_examples=portion(80))
def test_resize(x, factors, coordinates, mode, epilogue, options):
    layer = f'Resize<{mode}, coordinate_transformation_mode="{coordinates}">(x, , scales)'
    check(layer, x, options, epilogue, interpret=False, scales=np.float32([1, 1, *factors]))


@given(
    st.tuples(st.integers(1, 2), st.sampled_from([1, 3, 4, 9]), st.integers(30, 70), st.integers(30, 70)),
    st.tuples(st.integers(24, 80), st.integers(24, 80)),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"]),
    st.sampled_from(EPILOGUES),
    options,
)
@settings(max_examples=portion(30))
def test_resize_to_any_size(x, size, coordinates, epilogue, options):
    layer = f'Resize<mode="linear", coordinate_transformation_mode="{coordinates}">(x, , , size)'
    check(layer, x, options, epilogue, interpret=False, size=[*x[:2], *size])


@given(st.tuples(st.integers(1, 3), st.integers(1, 37), sides, sides), st.integers(1, 37), options)
@settings(max_examples=portion(60))
def test_concat(x, channels, options):
    check(
        "Concat<axis=1>(x, c, x)", x, options, before="c = Conv(x, w)", interpret=False, w=noise(channels, x[1], 1, 1)
    )


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_nan_stays_in_its_own_image(isa, layout, sparse):
    x = noise(3, 3, 12, 12)
    expected = reference(small_network(), {"x": x})["y"]
    x[1] = expected[1] = np.nan
    fn = wb.compile(wb.load(small_network()), {"x": x.shape}, sparse=sparse, layout=layout)
    assert_same(fn.run({"x": x}), {"y": expected})


@given(
    st.sampled_from([(1, 6, 9, 37), (3, 4, 5, 5), (2, 8, 1, 1), (1, 1200, 7, 7), (1, 4, 30, 31)]),
    st.sampled_from([(1, 1, 1), (1, 1, 1), (3, 1, 1), (3, 2, 2), (5, 1, 2)]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([np.nan, np.inf, -np.inf]),
    st.sampled_from(["Identity(a)", "Clip(a, low, high)"]),
    options,
    st.integers(0, 99),
)
@settings(max_examples=portion(30))
def test_a_zero_weight_passes_on_what_is_not_finite(shape, window, block, special, epilogue, options, seed):
    (taps, stride, groups), x, rng = window, noise(*shape), np.random.default_rng(seed)
    x.flat[[0, *rng.integers(x.size, size=2)]] = special
    w = noise(8, shape[1] // groups, taps, taps)
    w *= np.repeat(rng.random((8 // block, *w.shape[1:])) < 0.4, block, 0)
    conv = f"Conv<group={groups}, strides=[{stride},{stride}], pads=[{dims([taps // 2] * 4)}]>(x, w)"
    text = f"g (float[{dims(shape)}] x) => (y) {{ a = {conv}  y = {epilogue} }}"
    proto = parse(text, w=w, low=np.float32(-1), high=np.float32(2))
    for way in ({"isa": options["isa"], "threads": options["threads"]}, {"backend": "interpreter"}):
        fn = wb.compile(wb.load(proto), sparse=True, **way)
        assert fn.report.layers["a"].sparse == (groups == 1 or "backend" not in way)
        assert_same(fn.run({"x": x}), reference(proto, {"x": x}), 1e-3)


def test_a_max_pool_passes_on_a_nan_from_any_tap(isa):
    x = noise(1, 5, 6, 6)
    x[0, :, 2, 3] = np.nan
    fn = wb.compile(wb.load(parse("g (float[1,5,6,6] x) => (y) { y = MaxPool<kernel_shape=[3,3]>(x) }")))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (2, 3))
    assert_same(fn.run({"x": x}), {"y": windows.max((4, 5))})


@given(
    st.tuples(st.integers(1, 3), st.sampled_from([16, 17, 40, 130]), st.integers(4, 23), st.integers(4, 23)),
    st.sampled_from([16, 19, 48, 100]),
    st.lists(st.integers(0, 2), min_size=4, max_size=4),
    st.sampled_from([0, np.nan, np.inf, -np.inf]),
    st.sampled_from(TARGETS),
    st.integers(1, 3),
)
@settings(max_examples=portion(40))
def test_winograd(shape, channels, pads, special, isa, threads):
    x, body = noise(*shape), f"c = Conv<pads=[{dims(pads)}]>(x, w, b)  y = Clip(c, low)"
    x.flat[x.size // 3] = special
    weights = {"w": noise(channels, shape[1], 3, 3) / 9, "b": noise(channels), "low": np.float32(-9)}
    proto = parse(f"g (float[{dims(shape)}] x) => (y) {{ {body} }}", **weights)
    fn = wb.compile(wb.load(proto), isa=isa, threads=threads).with_schedules({"c": wb.kernels.Schedule("winograd")})
    assert fn.kernels["c"].schedule.kernel == "winograd"
    y, expected = fn.run({"x": guarded_copy(x)})["y"], reference(proto, {"x": x})["y"]
    np.testing.assert_allclose(y, expected, atol=4e-5)


@pytest.mark.parametrize(("isa", "widest"), [needing("avx2", "avx2", "ymm"), ("baseline", "xmm")])
def test_the_cap_holds(isa, widest):
    code = "".join(kernel.assembly for kernel in wb.compile(wb.load(small_network()), isa=isa).kernels)
    assert max(re.findall(r"[xyz]mm", code), default=None) == (widest if wb.kernels.target().is_x86 else None)
