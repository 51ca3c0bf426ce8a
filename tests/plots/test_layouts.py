import io
import itertools
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pytest

import workbench as wb
from tests.converted import converted, unet
from tests.helpers import DATA, HOSTILE, parse, small_network
from tests.passes.random_graphs import bytes_transposed


def cells(axes):
    """The numbers in the boxes, in reading order."""
    texts = sorted((text for text in axes.texts if text.get_size() == 9), key=lambda text: text.get_position()[::-1])
    return [int(text.get_text()) for text in texts]


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::3], ids=str)
def test_memory_order_is_numpys(order):
    numbers = np.arange(48).reshape(2, 3, 2, 4)
    lying = np.ascontiguousarray(numbers.transpose(order))
    figure = wb.plots.memory_order(numbers.shape, order)
    assert cells(figure.axes[1]) == lying.ravel().tolist()
    assert sorted(cells(figure.axes[0])) == list(range(48))
    assert str(tuple(step // 8 for step in lying.transpose(np.argsort(order)).strides)) in figure.get_suptitle()


@pytest.mark.parametrize("shape", [(1,), (96,), (96, 1), (96, 1, 1), (2, 2, 2, 2, 2)], ids=str)
def test_memory_order_of_odd_shapes(shape):
    figure = wb.plots.memory_order(shape, "channels_first")
    figure.savefig(io.BytesIO())
    assert cells(figure.axes[1]) == list(range(np.prod(shape)))


@pytest.mark.parametrize(
    ("shape", "order", "cause"),
    [
        ((2, 3), "channels_last", "3 to 5 axes"),
        ((2, 3), (0, 0), "each of 2 axes once"),
        ((10, 10), (1, 0), "limit of 96"),
        ((0, 3), (1, 0), "Each size"),
        (7, (0,), "one to five sizes"),
    ],
)
def test_memory_order_refuses(shape, order, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.plots.memory_order(shape, order)


@pytest.fixture(scope="module")
def trace():
    return wb.measure.trace_layouts(wb.load(converted(unet(16, 4))), layout="channels_last")


def test_a_trace_counts_what_onnx_counts(trace):
    proto, (first, *_, last) = converted(unet(16, 4)), trace.tables["steps"]
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert first["transposes"] == sum(node.op_type == "Transpose" for node in proto.graph.node)
    assert (first["bytes"], first["unsized"]) == (bytes_transposed(proto), 0)
    assert (last["transposes"], last["bytes"]) == (0, 0)
    assert {row["layout"] for row in trace.tables["nodes"] if row["step"] == last["step"]} == {"channels_last"}
    passes = [row["pass"] for row in trace.tables["steps"]]
    assert passes[-3:] == ["channels-last-operators", "merge-transposes", "move-transposes"]


def test_a_trace_sees_through_computed_pads(fashion):
    steps = wb.measure.trace_layouts(wb.load(converted(fashion.to_onnx())), passes=["fold-constants"]).tables["steps"]
    assert steps[0]["bytes"] == steps[-1]["bytes"] > 0


def test_every_step_marks_each_transpose_once(trace):
    for row in trace.tables["steps"]:
        figure = wb.plots.layout_graph(trace, row["step"])
        assert len(figure.axes[0].lines[0].get_xdata()) == row["transposes"]
        assert row["pass"] in figure.get_suptitle()


def test_the_bars_are_the_steps():
    record = wb.measure.Record.load(DATA / "records" / "layouts-v1.json")
    count, size = wb.plots.transposes(record).axes
    assert [bar.get_width() for bar in count.patches] == [row["transposes"] for row in record.tables["steps"]]
    assert [bar.get_width() for bar in size.patches] == pytest.approx(
        [r["bytes"] / 1e3 for r in record.tables["steps"]]
    )
    assert "no Transpose" in wb.plots.layout_graph(record).get_suptitle()


def test_an_unknown_operator_with_a_hostile_name():
    proto = parse(
        "g (float[2,3] x) => (y) { a = Relu(x)  t = Transpose(w)  b = Add(a, t)  y = Transpose(b) }",
        w=np.ones((3, 2), "f"),
    )
    proto.graph.node[0].op_type, proto.graph.node[0].domain = HOSTILE[8:], "custom"
    proto.opset_import.add(domain="custom", version=1)
    figure = wb.plots.layout_graph(wb.measure.trace_layouts(wb.load(proto)), 0)
    assert "2 Transposes moving at least 24 B" in figure.get_suptitle()
    assert len(figure.axes[0].lines[0].get_xdata()) == 2
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.BytesIO(), format="svg")
    assert "$x^$" in "".join(ET.fromstring(svg.getvalue()).itertext())


def test_a_long_graph_is_cut_and_says_so():
    chain = "  ".join(f"v{i + 1} = Tanh(v{i})" for i in range(300))
    record = wb.measure.trace_layouts(wb.load(parse(f"g (float[2] v0) => (float[2] v300) {{ {chain} }}")))
    assert "first 240 of 302 boxes" in " ".join(wb.plots.layout_graph(record).get_supxlabel().split())


def test_bad_arguments(trace):
    with pytest.raises(wb.WorkbenchError, match="step must be from 0 to"):
        wb.plots.layout_graph(trace, 99)
    with pytest.raises(wb.WorkbenchError, match="trace_layouts"):
        wb.plots.transposes(wb.load(small_network()))
