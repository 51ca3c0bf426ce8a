"""What folds, what is too large to, and what the pool holds meanwhile."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import (
    allocating_less_than,
    assert_same,
    noise,
    op_types,
    optimized,
    parse,
    reference,
    refusals,
    saved,
    small_network,
    weights_of,
)

SIZE = 4 * 200 * 200


@pytest.fixture
def source(tmp_path):
    text = "g (float[1,200] x) => (float[1,200] y) { a = Transpose(w)  b = Mul(a, two)  c = Neg(b)  y = MatMul(x, c) }"
    onnx.save(parse(text, w=noise(200, 200), two=np.float32(2)), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def live_bytes(result, after):
    return next(run.pool.live_bytes for run in result.report.runs if run.name == after)


def test_eager_holds_each_step_until_garbage_is_collected(source):
    eager, lazy = (wb.optimize(wb.load(source), constants=each) for each in ("eager", "lazy"))
    assert [live_bytes(eager, "fold-constants"), live_bytes(eager, "collect-garbage")] == [3 * SIZE + 4, SIZE]
    assert [live_bytes(lazy, "fold-constants"), live_bytes(lazy, "collect-garbage")] == [4, 4]
    assert lazy.report.runs[-1].pool.total_bytes == SIZE
    kept = wb.optimize(wb.load(source), constants="eager", disable=["collect-garbage"])
    assert kept.report.runs[-1].pool.live_bytes == 3 * SIZE + 4


def test_a_buffer_lives_while_any_constant_reads_it():
    text = "g (float[100,200] x) => (float[100,200] y) { a, b = Split(w)  c = Add(x, a)  y = Mul(c, b) }"
    pool = optimized(parse(text, w=noise(200, 200))).report.runs[-1].pool
    assert (pool.constants, pool.live_bytes) == (2, SIZE)


def test_a_scrubbed_model_needs_no_file(source, tmp_path):
    lazy = wb.optimize(wb.load(source)).model
    scrubbed = wb.optimize(lazy, passes=["scrub"])
    assert live_bytes(scrubbed, "scrub") == SIZE
    expected = saved(lazy, tmp_path / "lazy")
    source.unlink()
    assert saved(scrubbed.model, tmp_path / "scrubbed") == expected
    with pytest.raises(wb.WorkbenchError, match="Cannot read the weights"):
        lazy.to_onnx()


@pytest.mark.parametrize("side_file", [False, True])
@pytest.mark.parametrize("name", ["batch norm", "gpt2", "mistral"])
def test_eager_and_lazy_write_the_same_bytes(name, side_file, tmp_path):
    if name == "batch norm":
        text = "g (float[1,9,3,3] x) => (float[1,40,1,1] y) { a = Conv(x, w)  y = BatchNormalization(a, g, s, m, v) }"
        statistics = {key: abs(noise(40, seed=seed)) for seed, key in enumerate("gsmv")}
        model = wb.load(parse(text, w=noise(40, 9, 3, 3), **statistics))
    else:
        model = getattr(wb.zoo, name)(2, 64, vocabulary=50)
    eager, lazy = (wb.optimize(model, constants=each) for each in ("eager", "lazy"))
    assert lazy.report.nodes_after < lazy.report.nodes_before
    assert saved(eager.model, tmp_path / "a", side_file=side_file) == saved(
        lazy.model, tmp_path / "b", side_file=side_file
    )


@pytest.mark.parametrize("constants", ["eager", "lazy"])
@pytest.mark.parametrize(
    "nodes",
    [
        "big = Expand(one, shape)",
        "big = ConstantOfShape(shape)",
        "big = Tile(one, shape)",
        "big = Pad(one, pads)",
        "big = Range(zero, far, unit)",
        "row = Reshape(line, flat)  column = Transpose(row)  wide = Expand(row, shape)  big = Add(wide, column)",
    ],
)
def test_terabytes_are_declined_from_shapes(nodes, constants):
    numbers = {"zero": np.float32(0), "far": np.float32(1e13), "unit": np.float32(1), "one": noise(1, 1)}
    shapes = {"shape": [10**7, 10**5], "pads": [0, 0, 10**7, 10**7], "flat": [1, -1]}
    text = f"g (float x) => (float y) {{ {nodes}  most = ReduceMax<keepdims=0>(big)  y = Add(x, most) }}"
    model = wb.load(parse(text, line=noise(1), **numbers, **shapes))
    with allocating_less_than(5e6):
        result = wb.optimize(model, constants=constants)
    assert "would grow the model" in refusals(result)
    assert "ReduceMax" in op_types(result.model)


@pytest.mark.parametrize("stickify", [False, True])
@pytest.mark.parametrize(
    ("step", "first"),
    [
        ("v{1} = Concat<axis=0>(v{0}, v{0})", noise(64)),
        ("s{0} = Add(v{0}, k)  v{1} = Reshape(s{0}, rows)", noise(64, 64)),
    ],
)
def test_growth_does_not_compound(step, first, stickify):
    nodes = " ".join(step.format(i, i + 1) for i in range(34 if "Concat" in step else 8))
    text = f"g (float[1] x) => (y) {{ {nodes}  y = Add(x, v{34 if 'Concat' in step else 8}) }}"
    result = wb.optimize(wb.load(parse(text, v0=first, k=noise(16, 1, 1), rows=[-1, 64])), stickify=stickify)
    assert result.report.bytes_after < 2e6


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("Not(real)", "not defined on float32"),
        ("Add(real, whole)", "differ in type"),
        ('BitShift<direction="UP">(byte, byte)', "these attributes"),
        ("Div(whole, zero)", "by zero"),
        ("Slice(real, zero, largest, zero, back)", "disagree"),
    ],
)
def test_what_a_runtime_would_refuse_or_dispute_is_not_folded(node, reason):
    numbers = {"real": noise(2), "whole": [3], "byte": np.uint8([1]), "zero": [0], "largest": [2**63 - 1], "back": [-1]}
    result = wb.optimize(wb.load(parse(f"g (float x) => (y) {{ t = {node}  y = Cast<to=1>(t) }}", **numbers)))
    assert reason in refusals(result)
    assert node.startswith(op_types(result.model)[0])


def test_evaluation_has_a_bound():
    model = wb.zoo.mistral(layers=1).to_ir()
    proto = parse("g (float x) => (float y) { most = ReduceMax<keepdims=0>(w)  y = Add(x, most) }", w=noise(1, 1))
    small = wb.load(proto).to_ir()
    small.graph.initializers["w"].const_value = model.graph.initializers["embedding"].const_value
    small.graph.initializers["w"].shape = None
    with allocating_less_than(5e6):
        assert "evaluating it takes 524.3 MB" in refusals(wb.optimize(wb.load(small)))


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Slice(w, zero, half)  b = Slice(w, half, end)  p = Mul(x, a)  q = Add(p, b)",
        "a = Cast<to=11>(w)  b = Neg(a)  c = Cast<to=1>(b)  d, e = Split(c)  p = Mul(x, d)  q = Add(p, e)",
    ],
)
def test_folds_that_grow_alone_but_not_together(nodes):
    text = f"g (float[200,400] x) => (float[200,400] q) {{ {nodes} }}"
    result = optimized(parse(text, w=noise(400, 400), zero=[0], half=[200], end=[400]))
    assert op_types(result.model) == ["Mul", "Add"]
    assert result.report.bytes_after == 4 * SIZE


def test_a_tied_weight_stays_behind_its_transpose():
    model = wb.zoo.gpt2(2, 64, vocabulary=1000)
    result, feeds = wb.optimize(model), {"tokens": np.arange(6).reshape(2, 3)}
    graph = result.model.to_onnx().graph
    constants = {tensor.name for tensor in graph.initializer}
    assert [(n.op_type, *n.input) for n in graph.node if set(n.input) <= constants] == [("Transpose", "embedding")]
    assert_same(reference(result.model, feeds), reference(model, feeds))


def test_the_static_part_of_a_shape_folds():
    text = """g (float[N,3,4] x) => (float[N,12] y) {
        s = Shape(x)  rest = Slice(s, one, three)  area = ReduceProd(rest)
        batch = Gather(s, zero)  target = Concat<axis=0>(batch, area)  y = Reshape(x, target) }"""
    result = optimized(parse(text, zero=[0], one=[1], three=[3]), disable=["simplify-shapes"])
    assert op_types(result.model) == ["Shape", "Gather", "Concat", "Reshape"]
    assert weights_of(result.model)["area"] == [12]


@pytest.mark.parametrize(
    "node",
    [
        "Slice(a, far_back, far_back, zero, back)",
        "Slice(a, one, zero)",
        "Pad(a, crop)",
        'Pad<mode="edge">(a, wide)',
        'Pad<mode="wrap">(a, wide)',
        "CastLike(whole, a)",
    ],
)
def test_edge_cases_match_execution(node):
    integers = {"far_back": [-99], "zero": [0], "one": [1], "back": [-1], "crop": [-1, 1, 0, -2], "wide": [0, 7, 1, 0]}
    text = f"g (float[1] x) => (float[A,B] y) {{ t = {node}  y = Add(x, t) }}"
    assert op_types(optimized(parse(text, 21, a=noise(2, 3), whole=[[1, 2]], **integers)).model) == ["Add"]


def test_a_result_that_runtimes_disagree_on_is_left_to_them():
    pool = 'AveragePool<auto_pad="SAME_UPPER", dilations=[2], kernel_shape=[2], strides=[2]>(w)'
    proto = parse(f"g (float x) => (float[1,1,N] y) {{ t = {pool}  y = Add(x, t) }}", 22, w=noise(1, 1, 5))
    executed = reference(proto, {"x": noise()})["y"].shape
    assert ("AveragePool" in op_types(optimized(proto, {"x": noise()}).model)) == (executed != (1, 1, 3))


def test_an_unknown_pipeline():
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'deferred'"):
        wb.optimize(wb.load(small_network()), constants="defered")


def test_a_long_list_of_refusals_is_cut_short():
    result = wb.optimize(wb.zoo.gpt2(4, 8, vocabulary=8))
    assert sum(event.pass_name == "fold-bias" for event in result.report.refusals) == 24
    assert "and 16 more" in str(result)


@pytest.mark.parametrize(
    "held", [noise(2), noise(400), np.array(["a", "b"], object)], ids=["small", "large", "strings"]
)
def test_folding_a_constant_node_leaves_the_given_model_as_it_was(held, tmp_path):
    proto = parse("g (int64[1] x) => (y) { k = Constant<value = float[1] {0}>()  y = Gather(k, x) }")
    proto.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(held))
    onnx.save(proto, tmp_path / "m.onnx")
    for model in (wb.load(proto), wb.load(tmp_path / "m.onnx")):
        before = model.to_onnx()
        np.testing.assert_array_equal(weights_of(wb.optimize(model).model)["k"], held)
        assert model.to_onnx() == before
