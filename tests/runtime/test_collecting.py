import gc
import threading
import weakref
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import allocating_less_than, assert_same, feeds_for, noise, parse, reference, small_network
from tests.runtime.networks import BACKENDS, NETWORKS, block, check, edited, failing_at, mixed
from tests.tiers import portion
from workbench.backends.cpu import _jit
from workbench.constants import _general
from workbench.constants._storage import Noise


def watched(proto):
    """The model, and the names of the initializers that have been read."""
    model, reads = ir.from_proto(proto), set()
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        value.const_value = ir.LazyTensor(lambda n=name, t=tensor: reads.add(n) or t, tensor.dtype, tensor.shape)
    return wb.load(model), reads


def sparse_layers(fn):
    return [name for name, choice in fn.report.layers.items() if choice.sparse]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_one_compile_serves_any_weights(network, backend):
    fn = wb.compile_without_constants(wb.load(network(0)), backend=backend)
    with mock.patch.object(_jit.Library, "__init__", side_effect=AssertionError("it made code")):
        for seed in (1, 2, 0):
            fn.collect_constants(wb.load(network(seed)))
            check(fn.run, network(seed))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_only_constants_that_decide_shapes_are_read(network, backend):
    model, reads = watched(network(0))
    fn = wb.compile_without_constants(model, backend=backend)
    deciding = {"block": {"pads", "rows"}, "reshuffled": {"back", "far", "zero", "pads", "box"}}
    assert reads == deciding.get(network.__name__, set())
    fn.collect_constants(model)
    assert reads == {tensor.name for tensor in network(0).graph.initializer}


@pytest.mark.parametrize("name", ["block", "weight_norm", "reshuffled", "in_a_function"])
def test_folding_needs_no_values(name):
    (network,) = (each for each in NETWORKS if each.__name__ == name)
    assert wb.compile_without_constants(wb.load(network(0))).fallback_nodes == []


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_no_weight_of_gpt2_large_is_read(backend):
    model = wb.zoo.gpt2()
    with mock.patch.object(Noise, "reader", side_effect=OSError("a weight was read")):
        with allocating_less_than(100e6):
            fn = wb.compile_without_constants(model, {"tokens": (1, 32)}, backend=backend)
        assert fn.bundle.constant_bytes > 3e9
        with pytest.raises(OSError, match="a weight was read"):
            fn.collect_constants(model)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_transformer_takes_other_weights(backend):
    first, second = (wb.zoo.gpt2(2, 64, vocabulary=99, seed=seed) for seed in (0, 1))
    fn, feeds = wb.compile(first, {"tokens": (2, 5)}, backend=backend), {"tokens": np.arange(10).reshape(2, 5)}
    fn.collect_constants(second)
    assert_same(fn.run(feeds), reference(second, feeds))


def test_a_text_with_its_weights_elided_compiles(fashion, tmp_path):
    (tmp_path / "m.onnxtxt").write_text(fashion.to_text())
    elided, feeds = wb.load(tmp_path / "m.onnxtxt"), {"image": noise(1, 3, 64, 64)}
    fn = wb.compile_without_constants(elided)
    with pytest.raises(wb.WorkbenchError, match="elided"):
        fn.collect_constants(elided)
    fn.collect_constants(fashion)
    assert_same(fn.run(feeds), reference(fashion, feeds), 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_the_function_keeps_nothing_of_the_model(network, backend):
    model = ir.from_proto(network(0))
    arrays = []
    for value in model.graph.initializers.values():
        arrays.append(weakref.ref(array := np.array(value.const_value.numpy())))
        value.const_value = ir.Tensor(array)
        del array, value
    model = wb.load(model)
    held = [weakref.ref(model), *arrays]
    fn = wb.compile(model, backend=backend)
    del model
    gc.collect()
    assert not any(each() is not None for each in held)
    check(fn.run, network(0))


def test_the_models_file_may_go(tmp_path):
    wb.save(wb.load(mixed(0)), tmp_path / "m.onnx", side_file=True)
    fn = wb.compile(wb.load(tmp_path / "m.onnx"))
    for path in tmp_path.iterdir():
        path.unlink()
    check(fn.run, mixed(0))


def test_lazy_constants_are_collected_by_their_own_names():
    first, second = (wb.optimize(wb.load(block(seed))).model for seed in (0, 1))
    fn = wb.compile(first)
    fn.collect_constants(second)
    check(fn.run, block(1))
    with pytest.raises(wb.WorkbenchError, match=r"no weight .*'w0.folded'.*same calls"):
        fn.collect_constants(wb.load(block(1)))


def test_a_stickified_model_takes_other_weights():
    first, second = (wb.optimize(wb.load(mixed(seed)), stickify=True).model for seed in (0, 1))
    fn, feeds = wb.compile(first, backend="interpreter"), feeds_for(mixed(1))
    fn.collect_constants(second)
    assert_same(fn.run(feeds), reference(mixed(1), feeds), 1e-2)


def test_the_plan_is_given_or_recorded_or_dense(tmp_path):
    dense = wb.load(small_network())
    wb.save(wb.optimize(wb.prune(dense, 0.9, layers=["expand"]).model).model, tmp_path / "pruned.onnx")
    pruned = wb.load(tmp_path / "pruned.onnx")
    assert sparse_layers(wb.compile_without_constants(dense)) == []
    assert sparse_layers(wb.compile_without_constants(pruned)) == ["expand"]
    assert sparse_layers(wb.compile_without_constants(pruned, plan={"expand": 0, "project": 0.9})) == ["project"]
    assert sparse_layers(wb.compile_without_constants(dense, plan=wb.compile(pruned).report.layers)) == ["expand"]


@pytest.mark.parametrize(
    ("plan", "cause"),
    [({"expnd": 0.9}, "Unknown layer 'expnd'.*'expand'"), ({"expand": 90}, "'expand' must be a share"), (0.9, "float")],
)
def test_bad_plans(plan, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.compile_without_constants(wb.load(small_network()), plan=plan)


@given(st.sampled_from(BACKENDS), st.lists(st.sampled_from([0, 0.3, 0.8, 0.97, 1]), min_size=1, max_size=3))
@settings(max_examples=portion(20))
def test_forced_sparse_kernels_take_any_mask(backend, shares):
    fn = wb.compile_without_constants(wb.load(block(0)), backend=backend, sparse=True, threads=2)
    for seed, zeros in enumerate(shares):
        fn.collect_constants(wb.load(block(seed, zeros)))
        check(fn.run, block(seed, zeros))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mask_too_dense_for_the_kernels_is_refused(backend):
    fn = wb.compile(wb.load(block(0, zeros=0.95)), backend=backend)
    assert sparse_layers(fn) == ["expand", "project"]
    fn.collect_constants(wb.load(block(1, zeros=0.6)))
    assert fn.report.layers["project"].zeros == np.mean(noise(8, 22, 1, 1, seed=1, zeros=0.6) == 0)
    with pytest.raises(wb.WorkbenchError, match=r"mask of 'w1' cannot use the compiled kernels.*0.0% zeros.*'expand'"):
        fn.collect_constants(wb.load(block(2)))
    check(fn.run, block(1, zeros=0.6))


def test_running_before_collecting():
    fn = wb.compile_without_constants(wb.load(block(0)))
    assert not fn.has_constants
    with pytest.raises(wb.WorkbenchError, match=r"no constants yet, such as '.*collect_constants"):
        fn.run(feeds_for(block(0), size=1))


def renamed(proto, old, new):
    return onnx.parser.parse_model(onnx.printer.to_text(proto).replace(old, new))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (wb.load(renamed(block(1), "gain", "gamma")), "no weight 'gain'"),
        (edited(block(1), w4=noise(8, 6)), r"'w4' is float32\[8, 6\], and the code was compiled for float32\[8, 5\]"),
        (edited(block(1), half=noise(24, 8, 1, 1)), r"'half' is float32\[24, 8, 1, 1\].*float16"),
        (edited(block(1), pads=[0, 0, 1, 1, 0, 0, 0, 0]), r"'pads' is int64\[8\] \[0, 0, 1, 1.*built in"),
        (edited(block(1), rows=[-1, 8, 1]), r"'rows' is int64\[3\]"),
        (wb.load(renamed(block(1), "float = 0.5", "float = 0.25")), "'y' is Gemm<alpha=0.25.*alpha=0.5"),
        (wb.load(renamed(block(1), "= Add", "= Mul")), "'sum' is Mul.*Add"),
        (block(1), "Expected a wb.Model"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_failed_collection_leaves_the_old_weights(other, cause, backend):
    fn = wb.compile(wb.load(block(0)), backend=backend)
    with pytest.raises(wb.WorkbenchError, match=cause):
        fn.collect_constants(other)
    check(fn.run, block(0))


@pytest.mark.parametrize("error", [wb.WorkbenchError("the disk went"), KeyboardInterrupt()])
def test_a_collection_that_fails_at_its_last_weight_leaves_the_old_ones(error):
    fn, other = wb.compile(wb.load(mixed(0))), failing_at(mixed(1), "gain", error)
    with pytest.raises(type(error)):
        fn.collect_constants(other)
    check(fn.run, mixed(0))


def test_a_pruned_copy_of_a_shared_weight_is_not_passed_over():
    text = "g (float[2,8] x) => (float[2,8] y) { t = Transpose(w)  a = MatMul(x, w)  y = MatMul(a, t) }"
    model = wb.load(parse(text, w=noise(8, 8)))
    with pytest.raises(wb.WorkbenchError, match="built in"):
        wb.compile(model).collect_constants(wb.prune(model, 0.5, layers="y").model)


def test_a_deferred_operator_that_fails_names_its_constant():
    text = "g (float[2] x) => (float[2] y) { w = Gather(table, picks)  y = Add(x, w) }"
    proto = parse(text, table=noise(4), picks=[0, 3])
    with pytest.raises(wb.WorkbenchError, match=r"Cannot collect 'w'.*out of data bounds"):
        wb.compile(wb.load(proto)).collect_constants(edited(proto, picks=[0, 4]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_call_sees_one_set_of_weights_during_a_swap(backend):
    models, feeds = [wb.load(mixed(seed)) for seed in (0, 1)], feeds_for(mixed(0))
    fn, expected = wb.compile(models[0], backend=backend), [reference(model, feeds)["y"] for model in models]
    swapper = threading.Thread(target=lambda: [fn.collect_constants(models[turn % 2]) for turn in range(30)])
    swapper.start()
    while swapper.is_alive():
        y = fn.run(feeds)["y"]
        assert any(np.allclose(y, each, atol=1e-4) for each in expected)
    check(fn.run, mixed(1))


def graph(body, outputs="y", opset=17, **weights):
    return parse(f"g (float[2,4] x) => ({outputs}) {{ {body} }}", opset, **weights)


def test_names_order_and_dead_nodes_make_no_other_graph():
    fn = wb.compile(wb.load(graph("a = Mul(x, w)  b = Sin(x)  r = Reshape(a, s)  y = Add(r, b)", w=noise(4), s=[2, 4])))
    body = "q = Sin(x)  dead = Cos(x)  p = Mul(x, w)  t = Reshape(p, shape)  y = Add(t, q)"
    fn.collect_constants(wb.load(other := graph(body, w=noise(4, seed=1), shape=[2, 4])))
    check(fn.run, other)


def with_default(number):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 17, "mine": 1]>
        g (float[2,4] x) => (y) {{ y = mine.Scale(x) }}
        <domain: "mine", opset_import: ["": 16]>
        Scale <by: float = {number}.0> (p) => (q) {{ k = Constant<value_float: float = @by>()  q = Mul(p, k) }}""")


W = noise(4)
STRINGS = "s = Constant<value = string[2] {{{}}}>()  y = Identity(s)"


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (graph("y = Softmax(x)", opset=11), graph("y = Softmax(x)", opset=13), "opset 13.*opset 11"),
        (graph("a, b = Split(x)", "a, b"), graph("b, a = Split(x)", "a, b"), "'a' is result 1 of Split"),
        (graph("a, b = Split(x)  y = Sub(a, b)"), graph("b, a = Split(x)  y = Sub(a, b)"), "other operands"),
        (graph("y = Mul(x, w)", w=W), graph("z = Mul(x, w)", "z", w=W), "it has no 'y'"),
        (graph("y = Shape(w)", w=W), graph("y = Shape(w)", w=W[:3]), r"'w', float32\[3\]"),
        (graph(STRINGS.format('"a, b", "c"')), graph(STRINGS.format('"a", "b, c"')), "'s' is string"),
        (with_default(2), with_default(3), "'y' is mine.Scale"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_another_graph_is_refused(first, second, cause):
    with pytest.raises(wb.WorkbenchError, match=f"not the one that was compiled: .*{cause}"):
        wb.compile_without_constants(wb.load(first)).collect_constants(wb.load(second))


def test_a_subgraphs_weight_that_is_listed_as_its_input():
    """IR version 3 had no other way to write one."""

    def network(number):
        proto = graph(f"""n = Constant<value = int64 {{2}}>()  yes = Constant<value = bool {{1}}>()
            y = Loop(n, yes, x) <body = b (int64 i, bool c, float[2,4] p, float[1] k) => (bool d, float[2,4] q)
                <float[1] k = {{{number}}}> {{ d = Identity(c)  q = Mul(p, k) }}>""")
        proto.ir_version = 3
        return proto

    fn = wb.compile(wb.load(network(2)))
    fn.collect_constants(wb.load(network(3)))
    np.testing.assert_allclose(fn.run({"x": noise(2, 4)})["y"], 9 * noise(2, 4), rtol=1e-6)


def test_long_lists_of_indices():
    for sizes in ([1] * 200, [1] * 10_000):
        body = "s = SplitToSequence(x, sizes)  y = ConcatFromSequence<axis=0>(s)"
        text = f"g (float[{len(sizes)}] x) => (y) {{ {body} }}"
        check(wb.compile(wb.load(proto := parse(text, sizes=sizes))).run, proto)
    table = np.tile([2, 4], (100, 1))
    proto = graph("s = Gather(table, row)  r = Reshape(x, s)  y = MatMul(r, w)", table=table, row=7, w=noise(4, 3))
    fn = wb.compile(wb.load(proto))
    assert fn.fallback_nodes == []
    check(fn.run, proto)


def test_an_operator_whose_shape_is_inferred_wrongly_is_not_deferred():
    body = "c = MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>(w)  s = ReduceSum(c)  y = Add(x, s)"
    check(wb.compile(wb.load(proto := graph(body, w=noise(1, 1, 2, 2)))).run, proto)


def test_an_integer_division_by_zero_is_refused_at_collection():
    proto = graph("q = Div(a, b)  f = Cast<to=1>(q)  y = Add(x, f)", a=[6], b=[2])
    with pytest.raises(wb.WorkbenchError, match="divides an integer by zero"):
        wb.compile(wb.load(proto)).collect_constants(edited(proto, b=[0]))


def test_constants_that_build_on_each_other_are_evaluated_once():
    body = " ".join(f"p{i + 1} = MatMul(p{i}, p0)  x{i + 1} = MatMul(x{i}, p{i + 1})" for i in range(20))
    proto = parse(f"g (float[2,4] x0) => (x20) {{ {body} }}", p0=np.linalg.qr(noise(4, 4))[0])
    fn = wb.compile_without_constants(model := wb.load(proto))
    with mock.patch.object(_general, "Session", wraps=_general.Session) as opened:
        fn.collect_constants(model)
    assert opened.call_count == 20
    check(fn.run, proto)
