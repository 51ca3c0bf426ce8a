"""Graphs as data to draw: their marks and their folds."""

from unittest import mock

import numpy as np
import pytest

import workbench as wb
from tests.helpers import irregular_graph, noise, parse, small_network
from workbench.graph._drawing import Drawing, marks_of
from workbench.graph._outline import folds_of
from workbench.measure._diff import named

NESTED = """g (float[2] x, bool c, int64 n) => (float[2] y) {
    a = Neg(x)
    y = If(c) <
        then_branch = t () => (float[2] p) {
            p = Loop(n, c, a) <body = b (int64 i, bool go, float[2] v) => (bool on, float[2] w) {
                on = Identity(go)  same = Identity(v)  w = Add(same, x)
            }>
        },
        else_branch = e () => (float[2] q) { q = Abs(a) }>
}"""


def test_the_far_end_of_a_constant_is_marked():
    w, text = noise(300, 300), "g (float[1,300] x) => (float[1,300] y) { y = MatMul(x, w) }"
    old, new = (wb.load(parse(text, w=each))._ir.graph for each in (w, np.where(w == w[-1, -1], 0, w)))
    assert [mark.change for mark in marks_of(Drawing(old), Drawing(new))[0]] == ["", "changed", ""]


def test_constants_that_are_folded_alike_are_not_read():
    model = wb.load(parse("g (float[1,30] x) => (y) { t = Neg(w) y = MatMul(x, t) }", w=noise(30, 30)))
    old, new = (wb.optimize(model).model._ir.graph for _ in range(2))
    with mock.patch("workbench.graph._changes.flat_chunks", None):
        assert not any(mark.change for mark in marks_of(Drawing(old), Drawing(new))[0])


@pytest.mark.parametrize("settings", [{}, {"weights": "int4"}, {"calibration": [{"x": noise(2, 3, 12, 12)}] * 4}])
def test_quantised_layers_are_marked(settings):
    model = wb.optimize(wb.load(small_network())).model
    result = wb.quantize(model, **settings)
    drawing = Drawing(result.model._ir.graph)
    marks = zip(drawing.boxes, marks_of(Drawing(model._ir.graph), drawing)[1], strict=True)
    changed = {box.name for box, mark in marks if mark.change == "changed" and "its constant" in mark.how}
    assert changed >= {layer.name for layer in result.report.layers} != set()


def test_subgraphs_are_drawn_in_folds_and_compared():
    model = named(wb.load(parse(NESTED)))
    drawing = Drawing(model._ir.graph)

    def operators(fold):
        return [box.op_type for box in drawing.boxes[fold.start : fold.stop] if box.role == "node"]

    then, otherwise = sorted(drawing.folds, key=lambda fold: fold.label, reverse=True)
    assert (then.label, operators(then)) == ("then_branch of If", ["Identity", "Identity", "Add", "Loop"])
    assert (operators(otherwise), [fold.label for fold in then.inside]) == (["Abs"], ["body of Loop"])
    sources = {box.op_type: {drawing.boxes[at].name for at, _ in box.sources} for box in drawing.boxes}
    assert (sources["If"], "x" in sources["Add"]) == ({"c", "p", "q"}, True)

    marks, _ = marks_of(drawing, Drawing(wb.optimize(model).model._ir.graph))
    assert [box.values for box, mark in zip(drawing.boxes, marks, strict=True) if mark.change == "removed"] == [
        ["same"]
    ]


def test_a_repeated_block_takes_its_subgraphs_along():
    branch = "{0}_branch = {0}{1} () => (float[2] {0}{1}) {{ {0}{1} = Neg(v{1}) }}"
    nodes = [f"v{n + 1} = If(c) <{branch.format('then', n)}, {branch.format('else', n)}>" for n in range(60)]
    drawing = Drawing(wb.load(parse(f"g (float[2] v0, bool c) => (float[2] v60) {{ {' '.join(nodes)} }}"))._ir.graph)
    assert [fold.label for fold in drawing.folds][2:] == ["59 more"]
    assert next(boxes_shown(len(drawing.boxes), drawing.folds)) == 7
    assert len(drawing.folds[2].inside) == 2 * 59


def boxes_shown(count, folds):
    """With nothing open, and then with each fold open in turn."""
    yield count - sum(fold.stop - fold.start - 1 for fold in folds)
    for earlier, later in zip(folds, folds[1:], strict=False):  # noqa: RUF007
        assert earlier.stop <= later.start
    for fold in folds:
        assert all(fold.start <= each.start and each.stop <= fold.stop for each in fold.inside)
        yield from boxes_shown(fold.stop - fold.start, fold.inside)


def test_gpt2_folds_to_one_block():
    types = [node.op_type for node in wb.zoo.gpt2().to_ir().graph]
    folds = folds_of(types)
    assert folds[-1].label.startswith("35 more")
    assert max(boxes_shown(len(types), folds)) < len(types) / 20


@pytest.mark.parametrize("types", [[node.op_type for node in irregular_graph(5000).graph.node], ["Relu"] * 20000, []])
def test_no_fold_shows_too_much(types):
    assert max(boxes_shown(len(types), folds_of(types))) <= 160
