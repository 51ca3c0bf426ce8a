import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import assert_same, feeds_for, noise, parse, reference, small_network
from tests.processors import needing

BACKENDS = ["cpu", "interpreter"]


def resizable(model):
    proto = model.to_onnx()
    for axis, name in ((2, "H"), (3, "W")):
        proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = name
    return wb.load(proto)


@pytest.mark.parametrize(
    ("shape", "sparsity", "options"),
    [
        ((1, 3, 64, 64), 0, {}),
        ((1, 3, 64, 64), 0.9, {"threads": 2}),
        ((1, 3, 64, 64), 0.9, {"backend": "interpreter", "sparse": True}),
        ((2, 3, 64, 64), 0, {"backend": "interpreter"}),
        ((37, 3, 64, 64), 0.8, {"threads": 2}),
        needing("avx2", (3, 3, 97, 45), 0.7, {"threads": 3, "isa": "avx2"}),
        ((1, 3, 33, 35), 0, {"isa": "baseline"}),
    ],
    ids=str,
)
def test_mobilenet(fashion, shape, sparsity, options):
    model, feeds = resizable(wb.prune(fashion, sparsity).model), {"image": noise(*shape)}
    fn = wb.compile(model, shapes={"image": shape}, **options)
    assert fn.fallback_nodes == []
    assert_same(fn.run(feeds), reference(model, feeds), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sparsity", "threads", "isa"),
    [(0, 1, None), needing("avx2", 0, 2, "avx2"), (0.8, 2, None), needing("avx2", 0.9, 1, "avx2")],
)
def test_imagenet_mobilenet(imagenet, sparsity, threads, isa):
    model = wb.prune(wb.load(imagenet / "mobilenetv2.onnx"), sparsity, scope="layer").model
    feeds, fn = {"image": noise(1, 3, 224, 224)}, wb.compile(model, threads=threads, isa=isa)
    assert fn.fallback_nodes == []
    assert len(fn._code.stages) == 1
    assert sum(choice.sparse for choice in fn.report.layers.values()) == (34 if sparsity else 0)
    assert_same(fn.run(feeds), reference(model, feeds), 1e-4)


@pytest.mark.slow
def test_tiny_pictures(fashion):
    proto = wb.optimize(resizable(fashion)).model.to_onnx()
    for node in proto.graph.node:
        for attribute in node.attribute:
            if attribute.name == "pads" and any(attribute.ints):
                attribute.ints[:] = [1, 1, 1, 1]
    for shape in [(1, 3, 1, 1), (2, 3, 5, 2)]:
        feeds, fn = {"image": noise(*shape)}, wb.compile(wb.load(proto), {"image": shape}, threads=2)
        assert fn.fallback_nodes == []
        assert_same(fn.run(feeds), reference(proto, feeds), 1e-4)


def test_zeros_are_seen_without_being_told():
    proto = small_network()
    proto.graph.initializer[1].raw_data = noise(24, 8, 1, 1, zeros=0.9).tobytes()
    layers = wb.compile(wb.load(proto)).report.layers
    assert [name for name, choice in layers.items() if choice.sparse] == ["expand"]
    assert layers["expand"].zeros == np.mean(noise(24, 8, 1, 1, zeros=0.9) == 0)


def test_epilogues_are_fused():
    steps = wb.compile(wb.load(small_network()))._profile({"x": noise(1, 3, 12, 12)})
    assert [step.name for step in steps if step.kernel != "copy"] == "stem expand depthwise project pool y".split()


@pytest.mark.parametrize("backend", BACKENDS)
def test_other_nodes_fall_back(backend):
    text = """g (float[2,3,6,6] x) => (float[2,4,6,6] y, float[2,4,6,6] a) {
        a = Conv(x, w)  soft = Softsign(a)  b = Conv(soft, v)  sine = Sinh(a)  y = Add(b, sine) }"""
    proto = parse(text, w=noise(4, 3, 1, 1), v=noise(4, 4, 1, 1))
    fn = wb.compile(wb.load(proto), backend=backend)
    assert fn.fallback_nodes == ["soft", "sine"]
    assert re.search("no (kernel for )?Softsign", fn.report.fallbacks["soft"])
    assert len(fn._code.stages) == 3
    assert_same(fn.run(feeds_for(proto)), reference(proto, feeds_for(proto)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence(x)  t = SequenceAt(s, zero)  r = Relu(t)  u=SequenceInsert(s, r)  y=SequenceAt(u, two)",
        "h = Cast<to=16>(x)  t = Cast<to=1>(h)  r = Relu(t)  again = Cast<to=1>(h)  y = Add(r, again)",
        "n = NonZero(x)  f = Cast<to=1>(n)  y = Relu(f)",
        "g = com.microsoft.Gelu(x)  y = Relu(g)",
        "y = Conv<strides=[5,5]>(x, w)",
        "y = Conv<pads=[9,9,9,9]>(x, w)",
        "t = Transpose<perm=[1,0,2,3]>(x)  y = Conv(x, t)",
        "c = Conv(x, w)  y = Flatten(c)",
        "y = MatMul(x, m)",
        "p = GlobalAveragePool(x)  y = Add(x, p)",
        "top = ReduceMean<keepdims=0>(x)  y = Clip(x, , top)",
        "y = AveragePool<kernel_shape=[2,2], strides=[2,1]>(x)",
        "y = AveragePool<kernel_shape=[6,6], pads=[1,1,1,1]>(x)",
        "r = Relu(x)  y = BatchNormalization(r, p, p, p, p)",
        "e = Exp(x)  s = Sigmoid(x)  y = Div(e, s)",
    ],
)
def test_forms_at_the_edge_of_support(body, backend):
    constants = {"w": noise(4, 2, 3, 3), "m": noise(6, 3), "zero": 0, "two": 2}
    if "Norm" in body:
        constants["p"] = abs(noise(2))
    proto = parse(f"g (float[2,2,6,6] x) => (y) {{ {body} }}", **constants)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    feeds = feeds_for(proto)
    assert_same(wb.compile(wb.load(proto), backend=backend).run(feeds), reference(proto, feeds))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", [(1, 5, 8, 8), (1, 3, 1, 1)])
def test_shapes_that_the_weights_do_not_fit_never_reach_native_code(shape, backend):
    model = wb.load(parse("g (float[N,C,H,W] x) => (y) { y = Conv(x, w) }", w=noise(4, 3, 3, 3)))
    with pytest.raises(wb.WorkbenchError, match=r"\by\b"):
        wb.compile(model, {"x": shape}, backend=backend).run({"x": noise(*shape)})


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_batch(backend):
    fn = wb.compile(wb.load(small_network()), {"x": (0, 3, 12, 12)}, backend=backend)
    assert fn.run({"x": noise(0, 3, 12, 12)})["y"].shape == (0, 5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_weight_that_is_also_an_output(backend):
    text = """g (float[1,2] x) => (float[1,2] y, float[2,2] w, float[2,2] v) {
        w = Constant<value = float[2,2] {1, 2, 3, 4}>()  v = Neg(w)  a = MatMul(x, w)  y = MatMul(a, v) }"""
    proto = parse(text)
    fn = wb.compile(wb.load(proto), backend=backend)
    assert list(fn.report.layers) == ["a", "y"]
    assert_same(fn.run(feeds_for(proto)), reference(proto, feeds_for(proto)))


@pytest.mark.slow
def test_a_huge_batch_needs_only_a_small_arena(fashion):
    fn = wb.compile(fashion, {"image": (20_000, 3, 64, 64)})
    assert fn.fallback_nodes == []
    assert fn.bundle.arena_bytes < 2**24


def test_an_unknown_operator_is_named():
    proto = parse("g (float[2] x) => (float[2] y) { y = mine.Magic(x) }")
    proto.opset_import.append(onnx.helper.make_opsetid("mine", 1))
    with pytest.raises(wb.WorkbenchError, match="Magic"):
        wb.compile(wb.load(proto))


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_cuda_does_not_advise_an_extra_that_cannot_help(system, monkeypatch):
    model = wb.load(small_network())
    monkeypatch.setattr("workbench.runtime._code.sys", SimpleNamespace(platform=system))
    with pytest.raises(wb.WorkbenchError, match=r"Linux alone.*backend='cpu'"):
        wb.compile(model, backend="cuda")


def test_a_symbol_holds_for_all_inputs():
    model = wb.load(parse("g (float[N,L] a, float[N,L] b) => (float[N,L] y) { y = Add(a, b) }"))
    assert wb.compile(model, {"a": (3, 5)}).run({"a": noise(3, 5), "b": noise(3, 5)})["y"].shape == (3, 5)
    with pytest.raises(wb.WorkbenchError, match=r"'a' is float32\[N, L\], so its size must be given"):
        wb.compile(model, backend="interpreter")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"backend": "gpu"}, "Unknown backend"),
        ({"isa": "sse9"}, "Unknown instruction set"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 1.5}, "threads must be"),
        ({"threads": 10**6}, "limit"),
        ({"sparse": "yes"}, "sparse must be"),
        ({"shapes": (1, 3, 12, 12)}, "dict of shapes"),
        ({"shapes": {"z": (1, 3, 12, 12)}}, "Unknown input 'z'"),
        ({"shapes": {"x": (1, 3, 12)}}, "does not fit"),
        ({"shapes": {"x": (1, 4, 12, 12)}}, "does not fit"),
        ({"shapes": {"x": (-1, 3, 12, 12)}}, "none negative"),
        ({"shapes": {"x": (10**12, 3, 12, 12)}}, "limit"),
    ],
    ids=str,
)
def test_bad_options(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.compile(wb.load(small_network()), **options)
