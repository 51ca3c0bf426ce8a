import pytest

import workbench as wb
from tests.compress.test_quantize import SAMPLES, attention
from tests.helpers import HOSTILE
from workbench.measure._quality import checker


def texts(figure):
    figure._repr_png_()
    return [text.get_text() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))]


def test_tiles_show_the_padding_and_the_refusal():
    shown = texts(wb.plots.tiles(wb.passes.choose_tile("int4", (197, 64, 20))))
    assert {"M = 197 + 3", "K = 64", "N = 20 + 4"} <= set(shown)
    assert "refused, for 8.00x" in wb.plots.tiles(wb.passes.choose_tile("int8", (1, 7680, 7680))).get_suptitle()
    with pytest.raises(wb.WorkbenchError, match="no tile for float32"):
        wb.plots.tiles(wb.passes.choose_tile("float32", (8, 8, 8)))


@pytest.mark.parametrize("calibration", [None, SAMPLES], ids=["blind", "calibrated"])
def test_errors_and_kernels(calibration):
    proto = attention()
    for node in proto.graph.node:
        node.name += HOSTILE
    result = wb.quantize(wb.load(proto), calibration=calibration)
    figure = wb.plots.quantisation_error(result.report)
    assert sum(len(line.get_xdata()) for line in figure.axes[0].lines) == (5 if calibration else 3)
    assert "\x1b" not in "".join(texts(figure))
    shown = texts(wb.plots.fusion(wb.compile(result.model), kernels=40))
    assert (shown.count("MatMul"), shown.count("Softmax")) == (5, 1)


@pytest.mark.slow
def test_side_by_side():
    model = wb.load("fashion-vit")
    record = wb.measure.compare_models(
        {"float32": model, "int8": wb.quantize(model).model}, wb.zoo.dataset("fashion-mnist")[:5], seconds=0.01
    )
    wide, narrow = (bar.get_width() for bar in wb.plots.side_by_side(record).axes[0].patches)
    assert 2.5 < wide / narrow < 4
    assert all(row["agrees"] for row in record.tables["models"])


def test_a_quantised_models_check_can_still_fail():
    model, feeds = wb.quantize(wb.load(attention())).model, SAMPLES[0]
    y = wb.compile(model, {"x": feeds["x"].shape}).run(feeds)["y"]
    assert [checker(model, feeds)({"y": factor * y})["agrees"] for factor in (1, 1.2)] == [True, False]


@pytest.mark.parametrize("draw", ["fusion", "quantisation_error", "side_by_side", "tiles"])
def test_each_names_what_it_draws(draw):
    with pytest.raises(wb.WorkbenchError, match="This figure draws"):
        getattr(wb.plots, draw)(wb.load(attention()))
