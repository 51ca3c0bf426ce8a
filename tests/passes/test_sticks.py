import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import (
    DATA,
    assert_same,
    feeds_for,
    noise,
    op_types,
    parse,
    reference,
    refusals,
    saved,
    small_network,
    weights_of,
)

PIPELINES = ["eager", "deferred", "lazy"]
CASES = sorted((DATA / "cases").glob("*.onnxtxt"))


def lowered(proto, **options):
    return wb.optimize(wb.load(proto), stickify=True, **options)


def run(model, feeds):
    return wb.compile(model, {name: x.shape for name, x in feeds.items()}, backend="interpreter").run(feeds)


def rounded(x):
    """To ten significant bits, with ties away from zero."""
    fraction, exponent = np.frexp(np.asarray(x, np.float64))
    return np.ldexp(np.trunc(1024 * fraction + np.copysign(0.5, fraction)) / 1024, exponent).astype(np.float32)


def dense_layer():
    text = "g (float[N,70] x) => (float[N,40] y) { p = MatMul(x, w)  r = Relu(p)  y = Mul(r, gain) }"
    return parse(text, w=noise(70, 40), gain=noise(40))


def test_conversions_go_round_each_operator_and_then_cancel():
    def conversions(*disable):
        found = op_types(lowered(dense_layer(), disable=disable).model)
        return [found.count(op_type) for op_type in ("Stick", "Unstick", "StickifiedConstant")]

    assert conversions("cancel-sticks", "fold-sticks") == [5, 3, 0]
    assert conversions("fold-sticks") == [3, 1, 0]
    assert conversions() == [1, 1, 2]


def test_a_stickified_constant_has_the_bytes_of_stickify():
    result = lowered(dense_layer())
    pages = weights_of(result.model)["w.stick2D.pages"]
    assert pages.tobytes() == wb.stickify(noise(70, 40), "2D").tobytes()
    first = result.report.stickified[0]
    assert (first.layout, first.shape, first.nbytes, first.padding_bytes) == ("2D", (70, 40), 12288, 12288 - 5600)


def test_the_interpreter_rounds_each_stored_value():
    x = noise(3, 70)
    expected = rounded(np.maximum(rounded(rounded(x) @ rounded(noise(70, 40))), 0) * rounded(noise(40)))
    np.testing.assert_array_equal(run(lowered(dense_layer()).model, {"x": x})["y"], expected)


def test_convolutions_keep_their_layout_from_end_to_end():
    proto, result = small_network(), lowered(small_network())
    assert op_types(result.model).count("Stick") == 2  # the image, and after the pooling
    assert {each.layout for each in result.report.stickified} == {"HWCK", "2D"}
    feeds = feeds_for(proto)
    got, expected = run(result.model, feeds), reference(proto, feeds)
    assert_same(got, expected, 5e-3)
    assert not np.allclose(got["y"], expected["y"], rtol=1e-5)


@pytest.mark.parametrize(
    ("node", "x", "w"),
    [
        ("Add(x, w)", (2, 3, 4, 5), (3, 1, 1)),
        ("Sub(w, x)", (5,), (2, 3, 5)),
        ("Div(x, w)", (2, 3), ()),
        ("Max(x, w, x)", (2, 3), (3,)),
        ("Clip(x, w)", (2, 3), ()),
        ("MatMul(x, w)", (2, 3, 4, 5), (5,)),
        ("MatMul(w, x)", (2, 4, 5), (3, 4)),
        ("Gemm<transA=1, alpha=0.5>(x, x, w)", (3, 4), ()),
        ("Conv<group=2, strides=[2,1], pads=[1,0,0,1]>(x, w)", (1, 4, 6, 5), (6, 2, 3, 2)),
        ('Conv<auto_pad="SAME_UPPER", dilations=[1,1]>(x, w)', (1, 2, 6, 5), (3, 2, 2, 3)),
    ],
)
def test_each_form_computes_nearly_the_same(node, x, w):
    proto = parse(f"g (float{list(x)} x) => (y) {{ y = {node} }}", w=noise(*w, seed=3))
    model, feeds = lowered(proto).model, {"x": noise(*x)}
    assert f"Stick{node.replace('<', '(').partition('(')[0]}" in op_types(model)
    assert_same(run(model, feeds), reference(proto, feeds), 5e-3)


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("(double[2] x) => (double[2] y) { y = Relu(x) }", "only float32"),
        ("(float[1,1,1,1,2] x) => (float[1,1,1,1,2] y) { y = Relu(x) }", "rank 5"),
        ("(float[] x) => (float[] y) { y = Relu(x) }", "rank of 'x' is unknown"),
        ("(float[1,1,3] x) => (float[1,1,1] y) { y = Conv(x, x) }", "two dimensions"),
    ],
)
def test_what_has_no_layout_is_declined(graph, reason):
    result = lowered(parse(f"g {graph}"))
    assert len(op_types(result.model)) == 1
    assert reason in refusals(result)


def test_the_rank_behind_a_computed_reshape_is_known():
    text = """g (float[N,6] x) => (float[N,2,4] y) {
        s = Shape(x)  n = Gather(s, zero)  target = Concat<axis=0>(n, rest)
        r = Reshape(x, target)  y = MatMul(r, w) }"""
    proto = parse(text, 11, zero=[0], rest=[2, 3], w=noise(3, 4))
    model, feeds = lowered(proto).model, feeds_for(proto)
    assert "StickMatMul" in op_types(model)
    assert_same(run(model, feeds), reference(proto, feeds), 5e-3)


def test_folding_goes_on_among_sticks_except_when_deferred():
    text = "g (float[2,70] x) => (float[2,70] y) { a = Mul(u, v)  b = Relu(a)  y = Add(x, b) }"
    proto, feeds = parse(text, u=noise(2, 70, seed=1), v=noise(2, 70, seed=2)), {"x": noise(2, 70)}
    results = {each: lowered(proto, constants=each, disable=["fold-constants"]) for each in PIPELINES}
    assert op_types(results["lazy"].model) == ["StickifiedConstant", "Stick", "StickAdd", "Unstick"]
    assert results["eager"].model.to_onnx() == results["lazy"].model.to_onnx()
    assert "StickMul" in op_types(results["deferred"].model)
    assert "not stickified until they are written" in refusals(results["deferred"])
    assert_same(run(results["deferred"].model, feeds), run(results["lazy"].model, feeds), 0)


@pytest.mark.slow
@pytest.mark.parametrize("side_file", [False, True])
def test_what_each_pipeline_writes(tmp_path, side_file):
    model, feeds = wb.zoo.gpt2(2, 64, vocabulary=100), {"tokens": np.arange(5)[None]}
    files = {p: saved(lowered(model, constants=p).model, tmp_path / p, side_file=side_file) for p in PIPELINES}
    assert files["eager"] == files["lazy"]
    assert "m.onnx.data" in files["deferred"]
    lazy, deferred = (run(wb.load(tmp_path / p / "m.onnx"), feeds) for p in ("lazy", "deferred"))
    assert_same(deferred, lazy, 0)
    assert_same(lazy, reference(model, feeds), 1e-2)


def test_clamps_are_reported_without_reading_twice(tmp_path):
    weight = noise(70, 40)
    weight[3, :3] = np.inf, -1e12, np.nan
    result = lowered(parse("g (float[1,70] x) => (float[1,40] y) { y = MatMul(x, w) }", w=weight))
    assert "counted when they are saved" in str(result)
    wb.save(result.model, tmp_path / "m.onnx")
    assert "2 values clamped" in str(result)


def test_a_constant_that_is_folded_away_still_reports_its_clamps(tmp_path):
    text = "g (float[32,64] x) => (float[32,64] y) { a = Mul(u, v)  y = Add(x, a) }"
    proto = parse(text, u=np.full((32, 64), 1e12, np.float32), v=np.float32([1e-9]))
    result = lowered(proto, disable=["fold-constants"])
    wb.save(result.model, tmp_path / "m.onnx")
    assert "1 constant stickified, with 0.0% padding; 2,048 values clamped" in str(result)


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_lowering_keeps_the_interface_and_is_done_once(path):
    model = wb.load(path)
    once = lowered(model).model.to_onnx()
    assert (once.graph.input, once.graph.output) == (model.to_onnx().graph.input, model.to_onnx().graph.output)
    assert not [event for event in lowered(once).report.rewrites if "stick" in event.pass_name]


def test_other_engines_say_what_runs_it():
    model = lowered(dense_layer()).model
    for call in (wb.compile, wb.measure.benchmark):
        with pytest.raises(wb.WorkbenchError, match="interpreter"):
            call(model)


def test_the_stored_sample_opens_and_runs():
    model, feeds = wb.load(DATA / "stickified-v1.onnx"), {"x": noise(3, 70)}
    assert_same(run(model, feeds), reference(dense_layer(), feeds), 5e-3)


def node_of(proto, op_type):
    return next(node for node in proto.graph.node if node.op_type == op_type)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda m: setattr(m.opset_import[1], "version", 2), "version 2"),
        (lambda m: setattr(node_of(m, "Stick").attribute[0], "s", b"5D"), "Unknown layout"),
        (lambda m: setattr(node_of(m, "StickRelu"), "op_type", "StickFoo"), "Unknown operator"),
        (lambda m: node_of(m, "StickRelu").input.__setitem__(0, "x"), "must be stickified"),
        (lambda m: node_of(m, "StickifiedConstant").attribute[1].ints.__setitem__(0, 2**40), "need a constant of"),
        (lambda m: setattr(m.graph.output[0], "name", node_of(m, "StickMul").output[0]), "needs an Unstick"),
    ],
)
def test_a_damaged_stickified_graph_is_refused(damage, cause):
    damage(proto := onnx.load(DATA / "stickified-v1.onnx"))
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(proto)
