"""Each kernel against ONNX Runtime, on awkward shapes, for each instruction set and several thread counts."""

import dataclasses
import re

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.backends.conftest import guarded_copy
from tests.helpers import assert_same, dims, noise, parse, reference, small_network
from workbench.backends.cpu import _jit, _target, _team

ISAS = ["avx512", "avx2", "baseline"]
EPILOGUES = ["y = Identity(a)", "y = Relu(a)", "y = Add(r, a)", "s = Add(a, r)  y = Clip(s, low, high)"]
options = st.fixed_dictionaries({"isa": st.sampled_from(ISAS), "threads": st.integers(1, 3)})
sides = st.one_of(st.integers(1, 9), st.sampled_from([14, 16, 17, 28, 33, 57, 112]))


def check(layer, x, options, epilogue=EPILOGUES[0], **constants):
    """The layer and its epilogue run natively, and on the interpreter, as they do in ONNX Runtime."""
    feeds = {"x": noise(*x)}
    alone = parse(f"g (float[{dims(x)}] x) => (a) {{ a = {layer} }}", **constants)
    feeds["r"] = noise(*reference(alone, feeds)["a"].shape, seed=1)
    text = f"g (float[{dims(x)}] x, float[{dims(feeds['r'].shape)}] r) => (y) {{ a = {layer}  {epilogue} }}"
    proto = parse(text, low=np.float32(-1), high=np.float32(2), **constants)
    expected = reference(proto, feeds)

    fn = wb.compile(wb.load(proto), **options)
    assert fn.report.fallbacks == {}
    for at_end in (False, True):
        assert_same(fn.run({name: guarded_copy(array, at_end) for name, array in feeds.items()}), expected, 1e-4)
    interpreted = wb.compile(wb.load(proto), backend="interpreter", sparse=options.get("sparse"))
    assert interpreted.fallback_nodes == []
    assert_same(interpreted.run(feeds), expected, 1e-4)


@given(
    st.tuples(st.integers(1, 4), st.integers(1, 70), sides, sides),
    st.integers(1, 70),
    st.sampled_from([0, 0.5, 0.9, 1]),
    st.booleans(),
    st.sampled_from(EPILOGUES),
    options,
)
@settings(max_examples=200)
def test_pointwise(x, channels, zeros, sparse, epilogue, options):
    weights = {"w": noise(channels, x[1], 1, 1, zeros=zeros), "b": noise(channels)}
    check("Conv(x, w, b)", x, options | {"sparse": sparse}, epilogue, **weights)


@given(
    st.tuples(st.integers(1, 4), st.integers(2, 9), sides, sides),
    st.sampled_from([(3, 1), (5, 1), (3, 2), (2, 1), (7, 1)]),
    st.integers(1, 2),
    st.sampled_from(["SAME_UPPER", "SAME_LOWER", "even"]),
    st.sampled_from(EPILOGUES),
    options,
)
@settings(max_examples=200)
def test_depthwise(x, window, stride, padding, epilogue, options):
    size, dilation = window
    pad = size // 2 * dilation
    pads = f'auto_pad="{padding}"' if padding != "even" and dilation == 1 else f"pads=[{dims([pad] * 4)}]"
    layer = f"Conv<group={x[1]}, strides=[{stride},{stride}], dilations=[{dilation},{dilation}], {pads}>(x, w, b)"
    check(layer, x, options, epilogue, w=noise(x[1], 1, size, size), b=noise(x[1]))


@given(st.data(), st.integers(1, 2), st.integers(1, 3), st.sampled_from(EPILOGUES), options)
@settings(max_examples=200)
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
@settings(max_examples=80)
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
@settings(max_examples=80)
def test_kernels_without_weights(x, layer, epilogue, options):
    check(layer.format(*x), x, options, epilogue, rows=[0, 0, -1])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_nan_stays_in_its_own_image(isa, sparse):
    x = noise(3, 3, 12, 12)
    expected = reference(small_network(), {"x": x})["y"]
    x[1] = expected[1] = np.nan
    fn = wb.compile(wb.load(small_network()), {"x": x.shape}, isa=isa, sparse=sparse)
    assert_same(fn.run({"x": x}), {"y": expected})


def kernels_of(fn):
    return [op.kernel for stage in fn._code.stages for op in stage.operations]


@pytest.mark.parametrize(("isa", "widest"), [("avx2", "ymm"), ("baseline", "xmm")])
def test_the_cap_holds(isa, widest):
    kernels = kernels_of(wb.compile(wb.load(small_network()), isa=isa))
    if kernels[0].target.is_x86 and kernels[0].target.isa == isa:
        code = "".join(_jit.assembly(kernel.module(), kernel.target) for kernel in kernels)
        assert max(re.findall(r"[xyz]mm", code)) == widest
    assert all(kernel.target.lanes <= {"ymm": 8, "xmm": 4}[widest] for kernel in kernels)


def test_the_same_kernels_compile_for_aarch64():
    """Compiled only: nothing here can run it."""
    model, arm = wb.load(small_network()), _target.AARCH64
    for sparse in (False, True):
        for kernel in kernels_of(wb.compile(model, sparse=sparse, threads=2)):
            code = _jit.assembly(dataclasses.replace(kernel, target=arm).module(), arm)
            assert ("fmla" in code or "fmadd" in code) == (kernel.label not in ("copy", "pool"))
    assert "ldar" in _jit.assembly(_team.DriverCode(arm).module(), arm)
