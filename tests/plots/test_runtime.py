import io
import xml.etree.ElementTree as ET

import matplotlib
import pytest

import workbench as wb
from tests.helpers import DATA, HOSTILE, parse, small_network
from tests.runtime.networks import mixed


def test_compiling_draws_the_record():
    record = wb.measure.Record.load(DATA / "records" / "compiling-v1.json")
    rows, (time, memory) = record.tables["phases"], wb.plots.compiling(record).axes
    assert [bar.get_width() for bar in time.patches] == [row["seconds"] for row in rows]
    assert [bar.get_width() for bar in memory.patches] == [row["peak_bytes"] / 1e6 for row in rows]


def test_the_plan_has_a_box_for_each_activation():
    fn = wb.compile_without_constants(wb.load(mixed(0)))
    (axes,) = wb.plots.memory_plan(fn).axes
    boxes = sorted(tuple(path.get_extents().bounds) for each in axes.collections for path in each.get_paths())
    symbols = [symbol for symbol in fn.bundle.symbols if symbol.region == "activations"]
    expected = sorted((s.first, s.offset / 1e3, s.last - s.first + 1, s.size / 1e3) for s in symbols)
    assert boxes == [pytest.approx(each) for each in expected]


def test_a_device_shows_its_budget_and_what_fills_it():
    device = wb.runtime.Device(HOSTILE, 1e5)
    for name in (HOSTILE, "twin"):
        device.add(name, wb.compile(wb.load(small_network())))
    figure = wb.plots.devices(device)
    outline, *parts = figure.axes[0].patches
    assert (outline.get_width(), sum(p.get_width() for p in parts)) == pytest.approx((0.1, device.used / 1e6))
    assert "shared constants save" in figure.get_suptitle()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.BytesIO(), format="svg")
    assert "$x^$" in "".join(ET.fromstring(svg.getvalue()).itertext())


def test_nothing_to_draw():
    model = wb.load(parse("g (float[2] x) => (float[2] y) { y = Sin(x) }"))
    for call, given, cause in [
        (wb.plots.memory_plan, model, "compiled function"),
        (wb.plots.memory_plan, wb.compile(model), "no activations"),
        (wb.plots.devices, [], "Provisioner or devices"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            call(given)
