"""A user's own passes, and the options of any pass."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import noise, op_types, optimized, parse, refusals
from tests.passes.test_tiles import inner_shapes, product
from workbench.cli import main

TEXT = "g (float[3] x) => (float[3] y) { a = Div(x, c) b = Div(a, x) y = Div(b, d) }"


def divisions():
    return parse(TEXT, c=np.float32(4), d=noise(3))


@pytest.fixture
def defined():
    @wb.passes.define("multiply")
    def multiply(node, edit, *, most=10):
        """Multiply by the reciprocal.

        More."""
        if node.op_type != "Div":
            return None
        edit.add("Neg", node.inputs[0])  # it is not used, and so goes again
        if (divisor := edit.constant(node.inputs[1])) is None or divisor.size > most:
            return edit.decline("no small constant")
        return edit.replace(edit.add("Mul", node.inputs[0], 1 / divisor), note="is a Mul")


@pytest.mark.usefixtures("defined")
def test_it_is_a_pass_like_any_other():
    assert wb.passes.available(optional=True)["multiply"] == "Multiply by the reciprocal."
    assert "multiply" not in wb.passes.available()
    result = optimized(divisions(), passes=["multiply"])
    assert op_types(result.model) == ["Mul", "Div", "Mul"]
    assert ([each.detail for each in result.report.rewrites], refusals(result)) == (
        ["is a Mul"] * 2,
        "no small constant",
    )
    limited = optimized(divisions(), passes=["multiply"], options={"multiply": {"most": 1}})
    assert op_types(limited.model) == ["Mul", "Div", "Div"]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda node, edit: 1 / 0, "'mine' failed at the Div node 'a'. ZeroDivisionError"),
        (lambda node, edit: True, "must return what edit.replace"),
        (lambda node, edit: edit.replace(node.inputs[0]) and None, "must return what edit.replace"),
        (lambda node, edit: edit.add("Mull", node.inputs[0]), "No Op registered for Mull"),
        (lambda node, edit: edit.replace(), "has 1 outputs, and replace was given 0"),
        (lambda node, edit: edit.replace(np.zeros(3)), "is float32, and its replacement is float64"),
        (lambda node, edit: edit.replace(edit.add("Neg", node.outputs[0])), "cannot read the node that it replaces"),
        (lambda node, edit: edit.replace(edit.add("Div", *node.inputs)), "still changes the graph"),
        (lambda node, edit: edit.replace(edit.add("Neg", edit.add("Neg", node.inputs[0]))), "still changes the graph"),
        (lambda n, e: e.replace(e.add("Neg", n.graph.outputs[0])) if n.name == "a" else None, "broke the graph"),
    ],
)
def test_a_faulty_rule_is_named_and_the_model_stays(rule, message):
    wb.passes.define("mine")(rule)
    model = wb.load(divisions())
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.optimize(model, passes=["mine"])
    assert op_types(model) == ["Div"] * 3


@pytest.mark.parametrize("name", ["fold-bias", "<b>", "", len])
def test_bad_names(name):
    with pytest.raises(wb.WorkbenchError, match="name"):
        wb.passes.define(name)(lambda node, edit: None)


def test_our_passes_have_options_too(tmp_path):
    onnx.save(product("int8", 1, 16, 32)[0], source := tmp_path / "m.onnx")
    flags = ["--passes=legalise-tiles", "--option=legalise-tiles.limit=8"]
    assert main(["optimize", str(source), "-o", str(tmp_path / "out.onnx"), *flags]) == 0
    assert inner_shapes(wb.load(tmp_path / "out.onnx"))[0] == (8, 16)
    grows = parse("g (float[9000] x) => (float[9000] y) { e = Expand(c, n) y = Add(x, e) }", c=noise(1), n=[9000])
    assert op_types(optimized(grows, options={"fold-constants": {"node_growth": 100}}).model) == ["Expand", "Add"]
    assert op_types(optimized(grows).model) == ["Add"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold-constants": 3}, "a dict by pass"),
        ({"fold-constants": {"growth": 3}}, "Did you mean 'node_growth'"),
        ({"fold-constants": {"node_growth": "3"}}, "takes int"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.optimize(wb.load(divisions()), options=options)
