import contextlib
import io
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pytest

import workbench as wb
from tests.helpers import DATA, HOSTILE, small_network, weights_of


def stored(kind):
    return wb.measure.Record.load(next(DATA.rglob(f"{kind}-v1.json")))


def test_latency_draws_the_record():
    record = stored("benchmark")
    rows, figure = record.tables["engines"], wb.plots.latency(record)
    assert [bar.get_width() for bar in figure.axes[0].patches] == [row["median_ms"] for row in rows]
    assert f"{min(row['median_ms'] for row in rows[1:]) / rows[0]['median_ms']:.1f}x" in figure.get_suptitle()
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
    title = figure.get_suptitle()
    assert title.startswith("Ours runs at 2.")
    peer |= {key: ours[key] / 2 for key in ("q1_ms", "median_ms", "q3_ms")}
    assert wb.plots.frontier(record).get_suptitle() == title  # since it loses too much
    peer["keeps_budget"] = True
    assert title_of(wb.plots.frontier(record)).startswith("A peer wins: ONNX Runtime int8 on a 60x60")


def test_a_wide_budgets_line_is_in_view():
    (record := stored("frontier")).settings["accuracy_loss"] = 0.5
    assert wb.plots.frontier(record).axes[-1].get_ylim()[0] < 100 * (record.tables["points"][0]["accuracy"] - 0.5)


def title_of(figure):
    return " ".join(figure.get_suptitle().split())


def timed(row, low, middle, high):
    """Files of earlier releases have a speed-up that is not the ratio of their times."""
    row |= {"q1_ms": low, "median_ms": middle, "q3_ms": high, "speedup": 11.8}


@pytest.mark.parametrize(
    ("theirs", "words"),
    [
        ((4.8, 4.9, 5), "at 4.9x the speed of"),
        ((1.05, 1.3, 1.4), "level with"),
        ((0.4, 0.5, 0.6), "at 0.50x the speed"),
    ],
)
def test_a_title_is_of_the_times_that_are_drawn(theirs, words):
    for draw, record in ((wb.plots.latency, stored("benchmark")), (wb.plots.tradeoff, stored("tradeoff"))):
        for row in (*record.tables["engines"], *record.tables.get("models", ())):
            timed(row, *(theirs if row.get("engine", "workbench") != "workbench" else (0.9, 1, 1.1)))
        assert words in title_of(draw(record))


def test_a_close_second_is_named():
    first, second, *others = (record := stored("tradeoff")).tables["models"]
    for row in others:
        timed(row, 9, 9, 9)
    timed(first, 0.9, 1, 1.1)
    second["series"] = "Second"
    for times, is_open in (((1.05, 1.1, 1.2), True), ((1.15, 1.2, 1.3), False)):
        timed(second, *times)
        assert ("within the noise, 'Second'" in title_of(wb.plots.side_by_side(record))) == is_open


def test_broken_models_leave_the_axis_to_the_good_ones():
    record = stored("tradeoff")
    for row in record.tables["models"]:
        row |= {"accuracy_low": 0.92, "accuracy": 0.93, "accuracy_high": 0.94}
    row |= {"accuracy_low": 0.08, "accuracy": 0.1, "accuracy_high": 0.12}
    (floor, top), (bottom, ceiling) = (axes.get_ylim() for axes in wb.plots.tradeoff(record).axes)
    assert bottom < 8 < 90 < ceiling == floor < 92 < 94 < top < 96


def test_a_long_time_has_no_exponent():
    timed((record := stored("benchmark")).tables["engines"][0], 1200, 1234, 1300)
    assert wb.plots.latency(record).axes[0].texts[0].get_text() == "1,234 ms"


def test_labels_of_close_points_stay_apart():
    record = stored("tradeoff")
    record.tables["models"] += [record.tables["models"][-1] | {"zeros": share} for share in (0.3, 0.4, 0.5)]
    (figure := wb.plots.tradeoff(record)).draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].texts if text.get_text()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 4


DRAWN = {
    "benchmark": "latency layers",
    "roofline": "roofline",
    "compiling": "compiling",
    "decoding": "decoding",
    "density": "density",
    "frontier": "frontier",
    "gpu": "gpu",
    "grid": "configurations",
    "layouts": "transposes layout_graph",
    "pipelines": "memory_over_time peak_memory compile_time",
    "plan": "memory_plan",
    "schedules": "schedules",
    "sweep": "sweep",
    "tradeoff": "tradeoff side_by_side",
    "zeros": "sparsity_patterns",
}


@pytest.mark.slow
@pytest.mark.parametrize("width", [contextlib.nullcontext, wb.plots.narrow], ids=["wide", "narrow"])
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, names in DRAWN.items() for name in names.split()])
def test_no_label_is_cut_off(kind, name, width):
    with width():
        figure = getattr(wb.plots, name)(stored(kind))
    figure.draw_without_rendering()
    names = [x.label for axes in figure.axes for x in (axes.xaxis, axes.yaxis) if x.get_label_text()]
    for label in [*figure.texts, *names, *filter(None, (axes.get_legend() for axes in figure.axes))]:
        box = label.get_window_extent()
        assert figure.bbox.padded(1).contains(*box.min), label
        assert figure.bbox.padded(1).contains(*box.max), label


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
