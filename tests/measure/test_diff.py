"""Diffs, steps and faults."""

import json

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import HOSTILE, assert_same, feeds_for, noise, parse, reference
from tests.passes.random_graphs import RandomGraph
from tests.tiers import portion
from workbench.cli import main
from workbench.measure._fault import after
from workbench.passes._pipeline import choose_passes

TEXT = "g (float[4,4] x) => (float[4,4] y) {{ a = Relu(x) {} c = Tanh(b) y = MatMul(c, w) }}"


def model(middle, w=None):
    return wb.load(parse(TEXT.format(middle), w=noise(4, 4) if w is None else w))


def test_nodes_and_the_first_value_to_diverge():
    found = wb.diff(model("b = LeakyRelu<alpha=0.1>(x)"), model("n = Neg(a) b = LeakyRelu<alpha=0.2>(x)"))
    assert [(each.change, each.node, each.detail) for each in found.nodes] == [
        ("added", "n", ""),
        ("changed", "b", "its attribute 'alpha' differs"),
    ]
    assert (found.agrees, found.first.name, found.first.op_type) == (False, "b", "LeakyRelu")


def test_a_value_that_rightly_differs_is_not_blamed():
    """`t` lies transposed in the second, and the weight is the fault."""
    first = model("t = Abs(a) b = Neg(t)")
    second = model("u = Transpose(a) t = Abs(u) v = Transpose(t) b = Neg(v)", w=noise(4, 4, seed=1))
    assert wb.diff(first, second).first.name == "y"


def test_one_element_of_a_large_weight_counts():
    w, text = noise(300, 300), "g (float[1,300] x) => (float[1,300] y) { y = MatMul(x, w) }"
    other = w.copy()
    other[-1, -1] += 1e-6
    found = wb.diff(wb.load(parse(text, w=w)), wb.load(parse(text, w=other)))
    assert ([each.detail for each in found.nodes], found.agrees) == (["its constant 'w' differs"], True)
    assert wb.diff(wb.load(parse(text, w=w)), wb.load(parse(text, w=w.copy()))).nodes == ()


@pytest.mark.parametrize(("op", "agrees"), [("Neg", None), ("Exp", False)])
def test_an_output_that_is_missing_is_no_agreement(op, agrees):
    both = wb.load(parse("g (float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = Abs(x) }"))
    found = wb.diff(both, wb.load(parse(f"g (float[2] x) => (float[2] y) {{ y = {op}(x) }}")))
    assert (found.agrees, found.not_run) == (agrees, "Only one of the models has the output 'z'.")


def test_the_command(tmp_path, capsys):
    protos = [model(f"b = {op}(a)").to_onnx() for op in ("Abs", "Identity", "Neg")]
    protos.append(parse("g (float[3] other) => (float[3] y) { y = Abs(other) }"))
    for index, proto in enumerate(protos):
        proto.graph.node[-1].name = HOSTILE
        onnx.save(proto, tmp_path / f"{index}.onnx")

    def run(index, *flags):
        return main(
            ["diff", str(tmp_path / "0.onnx"), str(tmp_path / f"{index}.onnx"), *flags]
        ), capsys.readouterr().out

    assert run(1)[0] == 0
    status, text = run(2, "--json")
    assert (status, json.loads(text)["first"]["name"], json.loads(text)["agrees"]) == (1, "b", False)
    status, text = run(3)
    assert status == 1
    assert "were not compared" in text
    assert "The input 'other' was absent" in text
    assert "\x1b" not in text


@pytest.mark.parametrize("seed", range(portion(12)))
def test_the_graph_is_right_after_every_rewrite(seed):
    proto = RandomGraph(7 + seed, spatial=True).model()
    source, passes = wb.load(proto), choose_passes(None, None, False, "channels_last")
    result, feeds = wb.optimize(source, layout="channels_last"), feeds_for(proto)
    assert result.report.rewrites
    for step in range(1, len(result.report.rewrites) + 1):
        assert_same(reference(last := after(source, passes, step), feeds), reference(proto, feeds), 1e-4)
    assert wb.diff(last, result.model).nodes == ()


@pytest.mark.slow
def test_the_first_wrong_rewrite_is_found(fashion):
    @wb.passes.define("slip")
    def slip(node, edit):
        if node.op_type == "Add":
            return edit.replace(edit.add("Sum", *node.inputs, *[0.5] * (node.name == adds[3].name)))
        return None

    adds = [node for node in wb.optimize(fashion).model.to_ir().graph if node.op_type == "Add"]
    fault = wb.measure.find_fault(fashion, passes=[*wb.passes.available(), "slip"])
    assert (fault.pass_name, fault.node, fault.value.name) == ("slip", adds[3].name, adds[3].outputs[0].name)
    assert wb.measure.find_fault(fashion) is None


def test_a_rewrite_after_which_nothing_runs():
    wb.passes.define("slip")(
        lambda n, e: e.replace(e.add("Add", n.inputs[0], noise(7))) if n.op_type == "Tanh" else None
    )
    fault = wb.measure.find_fault(model("b = Identity(a)"), passes=["identities", "slip"])
    assert (fault.step, fault.node, fault.value) == (2, "c", None)
    assert "ONNX Runtime" in fault.refusal


def test_drift_is_that_of_the_finite_values():
    def masked(scale):
        text = "g (float[4] x) => (float[4] y) { s = Mul(x, scale)  y = Add(s, mask) }"
        return wb.load(parse(text, scale=np.float32(scale), mask=np.float32([0, 0, 0, -np.inf])))

    assert wb.diff(masked(1), masked(1.5)).outputs[0].drift == pytest.approx(0.5)
    assert wb.diff(masked(1), masked(np.nan)).outputs[0].drift is None
