"""What is measured is what the toggles say."""

import json
import runpy
import shlex
from unittest import mock

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import noise, op_types
from tests.runtime.networks import block
from tests.widgets.talking import inspect
from workbench.cli import main
from workbench.measure import _jobs
from workbench.measure._configuration import Configuration
from workbench.runtime import _generality

OPTIONS = {"fold-constants": {"node_growth": 5}}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"layout": "channels_last"}, {}),
        ({"disable": ["dead-nodes", "fold-pad"]}, {"disable": ["fold-pad"]}),
        ({"options": OPTIONS}, {"options": OPTIONS}),
        ({"passes": ["mine"], "options": OPTIONS}, {"passes": []}),
        (
            {"passes": ["fold-bias", "scrub", "legalise-tiles", "fold-pad"]},
            {"passes": ["fold-bias", "legalise-tiles", "fold-pad"]},
        ),
    ],
)
def test_what_compiling_is_told(settings, expected):
    wb.passes.define("mine")(lambda node, edit: None)
    assert Configuration.of(settings).compiling == expected


@pytest.mark.parametrize("settings", [{"weights": "int8"}, {"sparsity": 0.5, "reconstruct": True}], ids=str)
def test_a_later_call_does_not_run_a_pass_that_is_off(settings):
    model = wb.load(block(0))
    for call in Configuration.of({"disable": ["fold-batch-norm"], **settings}).calls(calibrated=True):
        model = call(model, [{"x": noise(2, 3, 12, 12)}]).model
    assert {"Pad", "BatchNormalization"} & set(op_types(model)) == {"BatchNormalization"}


@pytest.mark.slow
def test_the_explorer_measures_lists_and_exports_what_is_ticked(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("workbench.widgets.explorer._widget._STEPS", ["latency", "error"])
    explorer = wb.explore(wb.load(block(0)))
    pad = explorer._before["boxes"][1].name

    try:
        explorer.pin()
        assert "no code" in inspect(explorer, pad, after=False)["text"]
        explorer.update(disable=["fold-pad"])
        explorer.pin()
        assert pad in inspect(explorer, pad, after=False)["nodes"]
        usual, without = explorer.pins.tables["configurations"]
        monkeypatch.chdir(folder := explorer.export(tmp_path / "out"))
    finally:
        explorer.close()
    assert [(row["status"], row["backend_agrees"]) for row in (usual, without)] == [("done", True)] * 2
    assert without["compiled_with"] == usual["compiled_with"].replace("fold-pad,", "") != usual["compiled_with"]
    assert without["steps"] > usual["steps"]

    fn = runpy.run_path("reproduce.py")["fn"]
    assert ",".join(each.name for each in fn.report.passes) == without["compiled_with"]
    bench = shlex.split((folder / "reproduce.sh").read_text().splitlines()[-1])[1:]
    capsys.readouterr()
    assert main([*bench, "--seconds=0.01", "--engines=numpy", "--json"]) == 0
    assert ",".join(json.loads(capsys.readouterr().out)["settings"]["passes"]) == without["compiled_with"]


def test_the_process_for_peak_memory_compiles_with_them(tmp_path):
    onnx.save(block(0), model := tmp_path / "m.onnx")
    np.savez(feeds := tmp_path / "feeds.npz", np.array(["x"]), noise(1, 3, 12, 12))
    job = {"tool": "workbench", "source": model, "feeds": feeds, "shapes": None, "backend": "interpreter", "threads": 1}
    with mock.patch.object(_generality, "specialize", side_effect=_generality.specialize) as spy:
        _jobs._run(job | {"compiling": {"passes": []}, "schedules": {}}, mock.Mock())
    assert all(each.required for each in spy.call_args.args[2])


@pytest.mark.slow
def test_a_benchmark_compiles_with_them_and_says_so():
    @wb.passes.define("wrong")
    def rule(node, edit, *, factor=1.0):
        return edit.replace(edit.add("Mul", node.inputs[0], factor)) if node.op_type == "Clip" else None

    engines, options = ["workbench", "numpy", "onnxruntime"], {"wrong": {"factor": 2.0}}
    record = wb.measure.benchmark(
        wb.load(block(0)), engines=engines, seconds=0.01, passes=iter(["wrong"]), options=options
    )
    assert [row["agrees"] for row in record.tables["engines"]] == [False, False, True]
    assert (record.settings["passes"][0], record.settings["options"]) == ("wrong", options)
    assert "not the default passes" in str(record)


@pytest.mark.parametrize(
    ("command", "left"),
    [
        (["quantize", "--passes="], {"Pad", "BatchNormalization"}),
        (["quantize", "--disable=fold-pad"], {"Pad"}),
        (["prune", "--sparsity=0.5", "--passes=fold-pad"], {"BatchNormalization"}),
    ],
)
def test_the_commands(command, left, tmp_path):
    onnx.save(block(0), path := tmp_path / "m.onnx")
    assert main([*command, str(path), "-o", str(path), "--json"]) == 0
    assert {"Pad", "BatchNormalization"} & set(op_types(wb.load(path))) == left
