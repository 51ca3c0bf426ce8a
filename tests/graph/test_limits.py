"""Each limit refuses what is past it, and a graph within them overflows no stack."""

import onnx
import pytest
from onnx import helper

import workbench as wb
from tests.helpers import assert_same, noise, parse, reference


def nested(depth):
    body = "y0 = Neg(x)"
    for level in range(depth):
        branches = f"then_branch = t () => (float[2] y{level}) {{ {body} }}"
        body = f"y{level + 1} = If(c) <{branches}, else_branch = e () => (float[2] z) {{ z = Abs(x) }}>"
    return f"g (float[2] x, bool c) => (float[2] y{depth}) {{ {body} }}"


def calling(count, calls, last="y = Neg(x)"):
    """Each function calls the next so many times."""

    def body(at):
        names = ["x", *(f"v{n}" for n in range(calls - 1)), "y"]
        return " ".join(f"{names[n + 1]} = local.F{at}({names[n]})" for n in range(calls))

    head = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    functions = [f"{head} F{at} (x) => (y) {{ {body(at + 1) if at < count else last} }}" for at in range(1, count + 1)]
    proto = parse(f"g (float[2] x) => (float[2] y) {{ {body(1)} }} {' '.join(functions)}")
    proto.opset_import.add(domain="local", version=1)
    return proto


def test_the_deepest_nesting_goes_all_the_way(tmp_path):
    model, feeds = wb.load(proto := parse(nested(24))), {"x": noise(2), "c": True}
    for name in ("m.onnx", "m.onnxtxt"):
        wb.save(wb.optimize(model).model, tmp_path / name)
        assert_same(wb.compile(wb.load(tmp_path / name)).run(feeds), {"y24": -feeds["x"]})
    assert wb.load(wb.load(proto).to_ir())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: parse(nested(25)), "nested deeper than the limit of 24"),
        (lambda: calling(25, 1), "nested deeper than the limit of 24"),
        (lambda: calling(20, 4), "more than the limit of 500,000 nodes"),
        (lambda: calling(2, 1, "y = local.F1(x)"), "calls itself"),
        (lambda: parse(f"g (float[{'1,' * 32}1] x) => (y) {{ y = Neg(x) }}"), "'x' has 33 axes"),
    ],
)
def test_past_a_limit(make, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.load(make())


def test_too_many_nodes(tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    proto.graph.MergeFromString(onnx.GraphProto(node=[helper.make_node("Neg", [], [])]).SerializeToString() * 500_000)
    with pytest.raises(wb.WorkbenchError, match="500,000 nodes"):
        wb.load(proto)


@pytest.mark.parametrize("opening", ["y = If(c) <then_branch = t () => (y) { ", "y = Op <type = seq("])
def test_text_that_would_overflow_the_parsers_stack(opening, tmp_path):
    (tmp_path / "m.onnxtxt").write_text('<ir_version: 10, opset_import: ["": 17]> g () => (y) {' + opening * 200_000)
    with pytest.raises(wb.WorkbenchError, match="nested deeper"):
        wb.load(tmp_path / "m.onnxtxt")


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion():
    """Of activations, of Transposes, and of constants."""
    steps = " ".join(f"t{n} = Transpose(v{n}) c{n + 1} = Neg(c{n}) v{n + 1} = Add(t{n}, c{n + 1})" for n in range(1200))
    proto = parse(f"g (float[3,3] v0) => (float[3,3] v1200) {{ {steps} }}", c0=noise(3, 3))
    feeds, optimised = {"v0": noise(3, 3)}, wb.optimize(wb.load(proto)).model
    assert_same(wb.compile(optimised).run(feeds), reference(proto, feeds), 1e-4)
    assert wb.diff(wb.load(proto), optimised).agrees
