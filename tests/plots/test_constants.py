import io
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pytest

import workbench as wb
from tests.helpers import HOSTILE, allocating_less_than, noise, parse
from tests.plots.test_plots import stored


def test_the_chain_shows_each_steps_values():
    array = noise(20, 30)
    panels = wb.plots.chain(wb.lazy(array).T * 2).axes
    assert [axes.get_title() for axes in panels] == ["1: constant", "2: Transpose(1)", "3: constant", "4: Mul(2, 3)"]
    np.testing.assert_array_equal(panels[-1].images[0].get_array(), 2 * array.T[:8, :8])


@pytest.mark.slow
def test_a_long_chain_on_a_large_constant_reads_only_corners():
    constant = wb.zoo.mistral(layers=1).constants["embedding"]
    for _ in range(30):
        constant = -constant.T
    wb.plots.chain(wb.lazy([1.0]))  # loads matplotlib
    with allocating_less_than(30e6):
        figure = wb.plots.chain(constant)
    assert "first 41 steps are left out" in figure.get_supxlabel().replace("\n", " ")


@pytest.mark.parametrize(("layout", "shape"), [("3DS", (2, 40, 70)), ("3D", (2, 40, 70)), ("HWCK", (2, 1, 33, 65))])
def test_each_block_is_drawn_on_the_page_that_holds_it(layout, shape):
    tensor, _ = wb.plots.stick_layout(wb.stickify(np.zeros(shape), layout)).axes
    assert len(tensor.patches) == 8
    for page, block in enumerate(tensor.patches):
        array = np.zeros(shape)
        (x, y), width, height = block.get_xy(), block.get_width(), block.get_height()
        array.reshape(-1, shape[-1])[y : y + height, x : x + width] = 1
        assert [any(each) for each in wb.stickify(array, layout).pages()] == [n == page for n in range(8)]


def test_memory_over_time_draws_each_curve_and_names_the_long_passes():
    record = stored("pipelines")
    panels = wb.plots.memory_over_time(record).axes
    assert len(panels) == len(record.tables["runs"])
    curve = [row["bytes"] / 1e9 for row in record.tables["samples"] if row["tool"] == "eager"]
    assert list(panels[0].lines[0].get_ydata()) == curve
    assert " fold-constants" in [text.get_text() for text in panels[0].texts]


def test_bars_draw_the_record():
    record = stored("pipelines")
    for draw, key, unit in ((wb.plots.peak_memory, "peak_bytes", 1e9), (wb.plots.compile_time, "seconds", 1)):
        widths = [bar.get_width() for bar in draw(record).axes[0].patches]
        assert widths == [run[key] / unit for run in record.tables["runs"]]


def test_a_prediction_is_labelled_as_one():
    record = stored("prediction")
    figure = wb.plots.peak_memory(record, published={"theirs": 2e9})
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert names[-2:] == ["lazy (predicted)", "theirs (published)"]
    assert wb.plots.memory_over_time(record).get_suptitle().startswith("Predicted")
    with pytest.raises(wb.WorkbenchError, match="compare_pipelines"):
        wb.plots.compile_time(record)


def test_peak_against_size():
    small, large = stored("pipelines"), stored("pipelines")
    large.settings["model_bytes"] *= 10
    for run in large.tables["runs"]:
        run["peak_bytes"] *= 2
    figure = wb.plots.peak_against_size([large, small, stored("prediction")])
    assert figure.get_suptitle() == "With 10x the weights, lazy takes 2.0x the memory"
    assert sum(line.get_linestyle() == "--" for line in figure.axes[0].lines) == 3


def test_names_are_drawn_as_text():
    record = stored("pipelines")
    record.settings["model"] = HOSTILE
    constant = wb.load(parse("g (float x) => (float x) { }", **{HOSTILE: noise(2)})).constants[HOSTILE]
    for figure in (wb.plots.chain(constant), wb.plots.memory_over_time(record), wb.plots.peak_against_size([record])):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(svg := io.BytesIO(), format="svg")
        assert "^$" in "".join(ET.fromstring(svg.getvalue()).itertext())


@pytest.mark.parametrize("draw", ["chain", "stick_layout", "memory_over_time", "peak_memory", "peak_against_size"])
def test_the_wrong_argument(draw):
    with pytest.raises(wb.WorkbenchError):
        getattr(wb.plots, draw)(noise(2))
