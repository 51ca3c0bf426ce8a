import io
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pytest

import workbench as wb
from tests.helpers import DATA, HOSTILE

MATRIX = [[1, 0, 2, 0], [0, 0, 0, 0], [0, 3, 0, 0], [0, 0, 0, 0]]


def stored(name):
    return wb.measure.Record.load(DATA / "records" / f"{name}-v1.json")


@pytest.mark.parametrize("array", [wb.sparse.csr(MATRIX), wb.sparse.bsr(MATRIX, (2, 1))], ids=repr)
def test_a_format_shows_its_three_arrays(array):
    texts = [text.get_text() for text in wb.plots.sparse_format(array).axes[0].texts]
    parts = [[name, *(f"{x:g}" for x in getattr(array, name).ravel())] for name in ("data", "indices", "indptr")]
    assert texts[16:] == [text for part in parts for text in part]


@pytest.mark.slow
def test_a_density_sweep_checks_and_sizes_each_format():
    rows = wb.measure.sweep_density((8, 50, 20), [0.1, 1], seconds=0.01).tables["formats"]
    assert all(row["agrees"] and row["median_ms"] > 0 for row in rows)
    assert [row["bytes"] for row in rows[4:]] == [1600, 3236, 3236, 2012]


def test_density_draws_the_record():
    rows, (time, memory) = stored("density").tables["formats"], wb.plots.density(stored("density")).axes
    ours = [row for row in rows if row["format"] == "csr"]
    assert list(time.lines[2].get_ydata()) == [1e3 * row["median_ms"] for row in ours]
    assert list(memory.lines[2].get_ydata()) == [row["bytes"] / 1e3 for row in ours]


def test_the_title_says_where_the_lines_cross():
    record = stored("density")
    for row in record.tables["formats"]:
        is_ours = row["format"] == "csr"
        row |= {"median_ms": row["density"] if is_ours else 0.42, "bytes": 800 * row["density"] if is_ours else 392}
    title = " ".join(wb.plots.density(record).get_suptitle().split())
    assert title.endswith("NumPy up to a density of about 42%, and smaller up to a density of about 49%")


def test_the_tradeoff_has_a_point_for_each_model():
    record = stored("tradeoff")
    record.tables["models"][0]["series"] = HOSTILE
    figure = wb.plots.tradeoff(record)
    points = [tuple(point) for each in figure.axes[0].lines[:-1] for point in each.get_xydata()]
    assert sorted(points) == sorted((row["median_ms"], 100 * row["accuracy"]) for row in record.tables["models"])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.BytesIO(), format="svg")
    assert "$x^$" in "".join(ET.fromstring(svg.getvalue()).itertext())


def test_clouds_in_two_and_three_dimensions_and_empty():
    flat, solid = (wb.sparse.voxelize(wb.zoo.scene(n, 300), 0.1) for n in (2, 3))
    figure = wb.plots.clouds({"flat": flat, HOSTILE: solid, "empty": wb.sparse.voxelize(np.empty((0, 2)), 1)})
    figure.savefig(io.BytesIO())
    np.testing.assert_array_equal(figure.axes[0].collections[0].get_offsets(), flat.coordinates)
    np.testing.assert_array_equal(figure.axes[1].collections[0].get_array(), solid.coordinates[:, 2])


def test_bad_arguments(fashion):
    data = wb.zoo.dataset("fashion-mnist")[:2]
    for call, cause in [
        (lambda: wb.plots.sparse_format(np.eye(2)), "wb.sparse.csr"),
        (lambda: wb.plots.sparse_format(wb.sparse.csr(np.eye(40))), "1 to 12"),
        (lambda: wb.plots.clouds([]), "by name"),
        (lambda: wb.plots.tradeoff(stored("density")), "compare_models"),
        (lambda: wb.measure.sweep_density((3, 3, 3)), "multiple of 4"),
        (lambda: wb.measure.sweep_density(densities=[0]), "above 0"),
        (lambda: wb.measure.compare_models([fashion], data), "dict by name"),
        (lambda: wb.measure.compare_models({"a": fashion}, list(data)), "labelled"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            call()
