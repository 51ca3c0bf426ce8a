import io
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pytest

import workbench as wb
from tests.helpers import DATA, HOSTILE, small_network, weights_of


def stored(kind):
    return wb.measure.Record.load(DATA / "records" / f"{kind}-v1.json")


def test_latency_draws_the_record():
    record = stored("benchmark")
    rows, figure = record.tables["engines"], wb.plots.latency(record)
    assert [bar.get_width() for bar in figure.axes[0].patches] == [row["median_ms"] for row in rows]
    assert f"{rows[0]['speedup']:.1f}x" in figure.get_suptitle()
    assert figure.axes[0].get_xlabel() == "Latency (ms)"


def test_sweep_shows_accuracy_beside_speed():
    record = stored("sweep")
    speed, cost = wb.plots.sweep(record).axes
    ours = [row["median_ms"] for row in record.tables["engines"] if row["engine"] == "workbench"]
    assert list(speed.lines[0].get_ydata()) == ours
    assert len({line.get_marker() for line in speed.lines}) == len(speed.lines)
    assert list(cost.lines[0].get_ydata()) == [100 * row["accuracy"] for row in record.tables["quality"]]


def test_patterns_show_the_mask():
    model = wb.prune(wb.load(small_network()), 0.75).model
    figure = wb.plots.sparsity_patterns(model)
    np.testing.assert_array_equal(figure.axes[0].images[0].get_array(), weights_of(model)["w1"][:, :, 0, 0] != 0)
    assert [bar.get_height() for bar in figure.axes[-1].patches] == [75, 75]


def test_the_frontier_marks_what_was_chosen_and_says_when_a_peer_wins():
    record = stored("frontier")
    ours, peer = (next(x for x in record.tables["points"] if x["role"] == role) for role in ("chosen", "smaller"))
    figure = wb.plots.frontier(record)
    (star,) = (line for line in figure.axes[0].lines if line.get_marker() == "*")
    assert star.get_xydata().tolist() == [[ours["median_ms"], 100 * ours["accuracy"]]]
    assert figure.get_suptitle().startswith("Ours is 2.22x")
    peer["speedup"] = 2 * ours["speedup"]
    assert wb.plots.frontier(record).get_suptitle().startswith("Ours is 2.22x")  # since it loses too much
    peer["keeps_budget"] = True
    assert wb.plots.frontier(record).get_suptitle().startswith("A peer wins: ONNX Runtime, its int8, on a 60x60")


def test_names_are_drawn_as_text():
    record, found, proto = stored("benchmark"), stored("frontier"), small_network()
    for row in found.tables["points"]:
        row["what"] = HOSTILE
    record.settings["model"] = proto.graph.node[1].name = HOSTILE
    for row in record.tables["layers"]:
        row["name"] = HOSTILE
    figures = wb.plots.layers(record), wb.plots.latency(record), wb.plots.frontier(found)
    for figure in (*figures, wb.plots.sparsity_patterns(wb.load(proto))):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(svg := io.BytesIO(), format="svg")
        assert "$x^$" in "".join(ET.fromstring(svg.getvalue()).itertext())


def test_the_style_does_not_leak():
    before = dict(matplotlib.rcParams.items())
    assert wb.plots.sweep(stored("sweep"))._repr_png_()[0].startswith(b"\x89PNG")
    assert dict(matplotlib.rcParams.items()) == before


def test_the_wrong_record():
    with pytest.raises(wb.WorkbenchError, match=r"wb\.measure\.sweep_sparsity"):
        wb.plots.sweep(stored("benchmark"))
