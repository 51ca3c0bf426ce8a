import numpy as np
import pytest

import workbench as wb
from tests.helpers import HOSTILE, noise, op_types, parse, small_network
from tests.measure.test_trials import branching
from tests.widgets.talking import choose


def shown(panel):
    assert panel._view["token"] == panel._choice["token"]
    return panel._view.get("html") or panel._view["failure"]


def test_a_checkbox_switches_its_pass():
    proto = parse("g (float[2] x) => (float[2] y, float[2] z) { a = Identity(x)  y = Abs(a)  z = Identity(x) }")
    proto.graph.node[2].name = HOSTILE
    panel = wb.widgets.pass_switches(wb.load(proto))
    boxes = [row["label"] for row in panel._controls["rows"]]
    assert list(boxes) == list(wb.passes.available())
    assert op_types(panel.result.model) == ["Abs", "Identity"]
    assert "&lt;script&gt;" in shown(panel)
    assert "<script>" not in shown(panel)

    choose(panel, **dict.fromkeys(boxes, False))
    assert op_types(panel.result.model) == ["Identity", "Abs", "Identity"]
    assert "3 -&gt; 3 nodes" in shown(panel)


@pytest.mark.slow
def test_the_slider_prunes():
    panel = wb.widgets.pruning_slider(wb.load(small_network()), 0.75)
    assert "75% of the 384 weights" in shown(panel)
    choose(panel, sparsity=0.25)
    assert panel.result.report.sparsity == 0.25
    assert "25% of the 384 weights" in shown(panel)
    assert "75% of the" not in shown(panel)
    choose(panel, layers="all")
    assert "25% of the" in shown(panel)
    assert "384 weights" not in shown(panel)


def test_an_error_shows_in_the_widget():
    panel = wb.widgets.pruning_slider(wb.load(parse("g (float[2] x) => (float[2] y) { y = Abs(x) }")))
    assert "Nothing to prune" in shown(panel)
    assert panel.result is None


def test_permutations_compose():
    panel = wb.widgets.permutations((1, 3, 2, 4))
    choose(panel, then=(0, 1, 3, 2))
    assert panel.result == (0, 2, 1, 3)
    assert "NHCW" in shown(panel)
    choose(panel, then=(0, 3, 1, 2))
    assert panel.result == (0, 1, 2, 3)
    assert "cancel" in shown(panel)


def test_the_slider_steps_through_the_passes():
    panel = wb.widgets.layout_steps(wb.load(small_network()))
    assert "Step 0, as given: no Transpose" in shown(panel)
    choose(panel, step=1)
    assert "Step 1, after channels-last-operators: 10 Transposes" in shown(panel)
    assert panel.result.tables["steps"][-1]["transposes"] == 1


def test_the_switches_say_what_was_not_run():
    model = branching("bool c", "")
    assert "was not run" not in shown(wb.widgets.pass_switches(model))
    assert "else_branch" in shown(wb.widgets.pass_switches(model, feeds={"x": noise(8), "c": np.array(True)}))
