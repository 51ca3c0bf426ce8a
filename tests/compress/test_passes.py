"""Quantising and pruning run the passes that they are given."""

import functools

import numpy as np
import pytest

import workbench as wb
from tests.helpers import assert_same, noise, op_types, reference
from tests.runtime.networks import block
from workbench.compress.search._timer import Timer

SAMPLES = [{"x": noise(2, 3, 12, 12, seed=seed)} for seed in range(4)]
WAYS = {
    "quantize": wb.quantize,
    "reconstruction": functools.partial(wb.prune, sparsity=0.1, calibration=SAMPLES),
    # No samples can prove this budget, so the model that comes back does not depend on the clock.
    "budget": functools.partial(wb.prune_within, calibration=SAMPLES, validation=SAMPLES, agreement=1, tries=1),
}


def ran(result):
    return {each.name: each.required for each in result.report.passes}


@pytest.mark.parametrize("way", ["quantize", "reconstruction", pytest.param("budget", marks=pytest.mark.slow)])
def test_no_passes_leave_the_graph_as_it_is(way):
    result = WAYS[way](wb.load(block(0)), passes=[])
    unfusing = ["expand-fused-operators"] * (way == "quantize")
    assert ran(result) == dict.fromkeys(["standard-operators", *unfusing, "expose-weights"], True)
    assert {"Pad", "BatchNormalization"} <= set(op_types(result.model))
    assert "expand" in [layer.name for layer in result.report.layers]  # its weight was behind a Cast
    assert_same(reference(result.model, SAMPLES[0]), reference(block(0), SAMPLES[0]), 0.1)


@pytest.mark.slow
def test_no_passes_hold_for_a_budgets_pruned_model(monkeypatch):
    monkeypatch.setattr(Timer, "race", lambda *_: {"speedup": 2, "median_ms": 1})  # whatever is tried wins
    result = WAYS["budget"](wb.load(block(0)), agreement=0, passes=[])
    assert result.report.sparsity > 0
    assert ran(result) == {"standard-operators": True, "expose-weights": True}
    assert {"Pad", "BatchNormalization"} <= set(op_types(result.model))


def test_one_pass_is_off_and_a_users_is_on():
    @wb.passes.define("mine")
    def rule(node, edit, *, op_type="Sub"):
        return edit.replace(edit.add(op_type, *node.inputs)) if node.op_type == "Add" else None

    given = {
        "passes": [*wb.passes.available(), "mine"],
        "disable": ["fold-pad"],
        "options": {"mine": {"op_type": "Sum"}},
    }
    usual, result = wb.quantize(wb.load(block(0))), wb.quantize(wb.load(block(0)), **given)
    assert [{"Pad", "BatchNormalization", "Sum"} & set(op_types(x.model)) for x in (usual, result)] == [
        set(),
        {"Pad", "Sum"},
    ]
    assert ran(result).keys() & {"mine", "fold-pad"} == {"mine"}


def test_pruning_by_magnitude_runs_only_those_that_are_named():
    usual, folded = (wb.prune(wb.load(block(0)), 0.5, passes=passes) for passes in (None, ["fold-pad"]))
    assert (list(ran(usual)), list(ran(folded))) == (["expose-weights"], ["fold-pad", "expose-weights"])
    assert ["Pad" in op_types(each.model) for each in (usual, folded)] == [True, False]


@pytest.mark.slow
def test_retraining():
    data = wb.zoo.Dataset(noise(4, 3, 12, 12), np.arange(4), "abcde", lambda batch: {"x": batch})
    result = wb.retrain(wb.load(block(0)), data, 0.5, epochs=1, disable=["fold-batch-norm"])
    assert "BatchNormalization" in op_types(result.model)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("given", "message"),
    [({"disable": ["standard-operators"]}, "requires the pass"), ({"passes": ["lower-to-sticks"]}, "cannot run")],
)
def test_what_cannot_be_obeyed_is_refused(way, given, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        WAYS[way](wb.load(block(0)), **given)
