"""From a node down to its kernel, and the numbers that colour a graph."""

import runpy

import numpy as np
import pytest

import workbench as wb
from tests.helpers import noise, parse
from tests.measure.test_trials import branching
from tests.widgets.talking import colours, inspect, send
from workbench.widgets.explorer._levels import origin_of

CHAIN = """g (float[64,32] x) => (float[64,48] second) {
    first = MatMul(x, u)  clip = Relu(first)  same = Identity(clip)  second = MatMul(same, v)
}"""


def chain():
    return wb.load(parse(CHAIN, u=noise(32, 64), v=noise(64, 48)))


def test_a_node_leads_to_its_kernel_line_by_line(explore):
    explorer = explore(chain())
    kernel = inspect(explorer, "clip")
    assert (kernel["name"], kernel["nodes"]) == ("first", ["first", "clip"])
    why = "is a contraction, which reads its operands from memory"
    assert kernel["stops"] == [{"side": "after", "neighbour": "second", "node": "second", "why": why}]
    program, loops, assembly = (level["lines"] for level in kernel["levels"])

    def origins(*mnemonics):
        lines = [at for text, at in assembly if text.split()[0].startswith(mnemonics) and at is not None]
        return {program[loops[at][1]][0].split(" = ")[1].partition("(")[0] for at in lines}

    assert origins("vfmadd", "fmla", "mulps", "vmulps") == {"contract"}
    assert origins("vmaxps", "maxps", "fmax") == {"max"}
    assert inspect(explorer, "second")["stops"][0] == {
        "side": "before",
        "neighbour": "clip",
        "node": "second",
        "why": why,
    }
    assert inspect(explorer, "same", after=False)["text"] == "It has no code: the passes removed it."
    assert [row[:2] for row in explorer._details["history"]["rows"]] == [["identities", "rewrote it"]]


def test_a_node_that_compiling_writes_out_keeps_its_kernels(explore):
    text = "g (float[4,32] x) => (norm) { norm = SimplifiedLayerNormalization(x, gain) }"
    assert inspect(explore(wb.load(parse(text, gain=noise(32)))), "norm")["nodes"] == ["norm"]


def test_a_copy_counts_for_the_node_that_it_serves():
    names = ["a/conv", "a/conv (2)", "a/conv, copy 1", "a/conv/Mul.x", "a/convolve"]
    assert [origin_of(name, {"a/conv"}) for name in names] == ["a/conv"] * 4 + [None]


@pytest.mark.slow
def test_a_gpus_kernel_shows_its_triton(explore):
    pytest.importorskip("triton")
    program, triton = inspect(explore(chain(), backend="cuda"), "clip")["levels"]
    assert ("contract(" in program["lines"][0][0], triton["title"]) == (True, "Triton")
    assert any("tl.dot" in text for text, _ in triton["lines"])


def test_a_node_in_a_subgraph_says_where_it_runs(explore):
    assert inspect(explore(branching("bool c", "")), "Relu")["text"].startswith("It runs in ONNX Runtime: ")


@pytest.mark.slow
def test_a_schedule_is_timed_beside_the_compilers_and_is_exported(explore, tmp_path, monkeypatch):
    explorer = explore(chain())
    tiles = {menu["label"]: menu["options"] for menu in inspect(explorer, "first")["menus"]}["Tile"]
    assert sum(option["chosen"] for option in tiles) == 1
    assert not tiles[0]["chosen"]
    schedules = {tiles[0]["kernel"]: tiles[0]["fields"]}
    send(explorer, "choose", configuration=explorer.configuration | {"schedules": schedules}, token="t")
    explorer.pin()

    tile, (first, second) = schedules["first"]["tile"], explorer._profile["kernels"]
    assert tuple(first["schedule"]["tile"]) == explorer._kernel["schedule"]["tile"] == tile
    assert first["unscheduled_ms"] > 0 < first["share_of_peak"]
    assert first["multiply_adds"] == 64 * 32 * 64
    assert first["share_of_time"] + second["share_of_time"] == pytest.approx(1)
    (row,) = explorer.pins.tables["configurations"]
    assert (row["label"], row["status"], row["backend_agrees"]) == ("first with tile {}x{}".format(*tile), "done", True)
    monkeypatch.chdir(explorer.export(tmp_path / "out"))
    assert runpy.run_path("reproduce.py")["fn"].kernels["first"].schedule.tile == tile

    explorer.update(schedules={"first": wb.kernels.Schedule(tile=(64, 64))})
    explorer.wait()
    assert "cannot have the schedule" in explorer._numbers["row"]["latency_failure"]
    assert "cannot have the schedule" in explorer._kernel["text"]
    assert (explorer._profile["kernels"], "median_ms" in explorer._numbers["row"]) == ([], False)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_zeros_are_counted_in_each_weight(explore, weights):
    model = wb.load(
        parse(CHAIN, u=np.sign(noise(32, 64)) * (np.arange(64) % 4 > 0).astype("f"), v=np.ones((64, 48), "f"))
    )
    assert colours(explore(model, weights=weights), "zeros") == {"first": 0.25, "second": 0}


@pytest.mark.slow
def test_the_error_starts_where_a_pass_goes_wrong(explore):
    wb.passes.define("slip")(
        lambda node, edit: edit.replace(edit.add("Abs", *node.inputs)) if node.op_type == "Relu" else None
    )
    errors = colours(explore(chain(), passes=["slip"]), "error")
    assert errors.pop("first") == 0
    assert min(errors.values()) > 0.1


@pytest.mark.slow
def test_equalised_channels_and_saturated_clips_are_no_error(explore):
    data = wb.zoo.dataset("fashion-mnist")[:16]
    explorer = explore(wb.load("fashion-mobilenetv2"), feeds=next(iter(data)), calibration=data, weights="int8")
    assert explorer.model
    send(explorer, "cancel")  # the measuring
    errors = colours(explorer, "error")
    assert len(errors) > 50
    assert 1e-3 < max(errors.values()) < 0.3
    assert any(layer.smoothed for layer in explorer._state.results[-1].report.layers)
