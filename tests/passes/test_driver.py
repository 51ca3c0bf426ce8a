from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import HOSTILE, assert_same, noise, op_types, optimized, parse, reference, small_network
from tests.tiers import portion

PASSES = list(wb.passes.available())
NODES = [
    "Conv({0}, w)",
    "Conv<pads=[1,1,1,1]>({0}, k, b)",
    "BatchNormalization({0}, b, b, b, v)",
    "Add({0}, {1})",
    "Mul({0}, {1})",
    "Add(c, {0})",
    "Identity({0})",
    "Relu({0})",
    "Tanh({0})",
    "Transpose<perm=[0,1,3,2]>({0})",
    "GlobalAveragePool({0})  {name}_wide = Add({name}, {1})",
]


@st.composite
def graphs(draw):
    values, lines = ["x", "full"], []
    for index in range(draw(st.integers(1, 10))):
        name, operands = f"t{index}", [draw(st.sampled_from(values[::-1])) for _ in range(2)]
        node = draw(st.sampled_from(NODES)).format(*operands, name=name)
        lines.append(f"{name} = {node}")
        values.append(f"{name}_wide" if "Pool" in node else name)
    outputs = dict.fromkeys([values[-1], *draw(st.lists(st.sampled_from(values[2:]), max_size=2))])
    text = f"g (float[2,3,3,3] x) => ({', '.join(f'float[2,3,3,3] {v}' for v in outputs)}) {{ {' '.join(lines)} }}"
    weights = {"w": noise(3, 3, 1, 1), "k": noise(3, 3, 3, 3), "c": noise(3, 1, 1), "full": noise(2, 3, 3, 3, seed=7)}
    return parse(text, b=noise(3), v=abs(noise(3)) + 1, **weights)


@given(graphs(), st.lists(st.sampled_from(PASSES), unique=True))
@settings(max_examples=portion(150))
def test_any_passes_in_any_order_keep_the_result(proto, passes):
    optimized(proto, passes=passes)


@given(graphs(), st.sampled_from(["cpu", "interpreter"]))
@settings(max_examples=portion(150))
def test_any_graph_compiles_to_the_same_result(proto, backend):
    feeds = {"x": noise(2, 3, 3, 3)}
    assert_same(wb.compile(wb.load(proto), backend=backend).run(feeds), reference(proto, feeds), 1e-4)


def test_mobilenet_folds_to_its_layers(fashion):
    result = optimized(fashion.to_onnx())
    left = {"Conv": 52, "Clip": 35, "Add": 10, "GlobalAveragePool": 1, "Flatten": 1, "Gemm": 1}
    assert Counter(op_types(result.model)) == left
    counts = {each.name: each.rewrites for each in result.report.passes}
    assert (counts["fold-batch-norm"], counts["fold-pad"], counts["fold-bias"], counts["identities"]) == (52, 5, 1, 1)
    assert result.report.nodes_after == 100
    assert all(each.seconds > 0 for each in result.report.passes)


def test_disable(fashion):
    left = op_types(wb.optimize(fashion, disable=["fold-pad"]).model)
    assert (left.count("Pad"), left.count("BatchNormalization")) == (5, 0)


@pytest.mark.parametrize("option", ["passes", "disable"])
def test_unknown_pass(fashion, option):
    with pytest.raises(wb.WorkbenchError, match=r"Unknown pass 'fold-pads'\. Did you mean 'fold-pad'"):
        wb.optimize(fashion, **{option: ["fold-pads"]})


def test_a_result_is_not_a_model(fashion):
    with pytest.raises(wb.WorkbenchError, match=r"Pass its \.model"):
        wb.optimize(wb.optimize(fashion, passes=[]))


def test_report_escapes_names():
    proto = parse("g (float[2] x) => (float[2] y) { y = Identity(x) }")
    proto.graph.node[0].name = HOSTILE
    result = wb.optimize(wb.load(proto))
    assert "&lt;script&gt;" in result._repr_html_()
    assert "<script>" not in result._repr_html_()
    assert "\x1b" not in str(result)


def test_a_model_with_nothing_to_optimise_does_not_grow():
    proto = small_network()
    after = wb.optimize(wb.load(proto)).model.to_onnx()
    assert not after.graph.value_info
    assert after.ByteSize() <= proto.ByteSize()
