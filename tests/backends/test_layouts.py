"""Which layouts the CPU backend chooses, and that choosing costs no Transpose and no copy."""

import numpy as np
import pytest

import workbench as wb
from tests.converted import converted, resnet
from tests.helpers import allocating_less_than, assert_same, feeds_for, noise, parse, reference, small_network

LAST = "channels_last"


def test_a_declared_input_is_read_where_it_lies():
    proto = parse("g (float[1,8,256,256] x) => (y) { a = Conv(x, w)  y = GlobalAveragePool(a) }", w=noise(4, 8, 1, 1))
    frame = noise(1, 256, 256, 8)
    x = frame.transpose(0, 3, 1, 2)
    declared, plain = wb.compile(wb.load(proto).with_dim_order({"x": LAST})), wb.compile(wb.load(proto))
    for fn in (declared, plain):
        for feed in (x, x.copy(), x[:, ::-1].copy()[:, ::-1]):
            assert_same(fn.run({"x": feed}), reference(proto, {"x": x}), 1e-4)
    assert declared.report.transposes == ()
    with allocating_less_than(frame.nbytes // 10):
        declared.run({"x": x})
    with pytest.raises(AssertionError), allocating_less_than(frame.nbytes // 10):
        plain.run({"x": x})


@pytest.mark.parametrize("layout", ["channels_first", LAST])
def test_a_layout_can_be_asked_for(layout):
    proto = small_network()
    fn = wb.compile(wb.load(proto), {"x": (2, 3, 12, 12)}, layout=layout)
    assert {fn.report.layouts[name].reads for name in ("expand", "depthwise", "project")} == {layout}
    assert layout in fn.report.layouts["expand"].reason
    assert_same(fn.run(feeds := feeds_for(proto)), reference(proto, feeds))


def test_an_unknown_layout():
    with pytest.raises(wb.WorkbenchError, match="channels_last"):
        wb.compile(wb.load(small_network()), layout="nhwc")


def test_wide_windows_go_channels_last_by_their_cost():
    report = wb.compile(wb.load(resnet(64, 32))).report
    deep = [choice for name, choice in report.layouts.items() if name in report.layers][-3:-1]
    assert [(choice.reads, "cycles" in choice.reason) for choice in deep] == [(LAST, True)] * 2
    assert report.transposes == ()


@pytest.mark.parametrize("layout", [None, LAST])
def test_sparse_layers_stay_channels_first_and_their_neighbours_make_the_change(layout):
    proto = converted(wb.prune(wb.load(small_network()), 0.9, layers="pointwise").model.to_onnx())
    fn = wb.compile(wb.load(proto), {"x": (2, 12, 12, 3)}, layout=layout)
    assert [fn.report.layouts[name].reads for name in ("expand", "project")] == ["channels_first"] * 2
    assert fn.report.layouts["stem"].writes == "channels_first"
    assert (fn.report.transposes, fn.fallback_nodes) == ((), [])
    assert_same(fn.run(feeds := feeds_for(proto)), reference(proto, feeds))


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_transpose_that_is_executed_is_reported(backend):
    text = """g (float[1,3,5,5] x) => (y, z) {
        a = Conv(x, w)  t = Transpose<perm=[0,1,3,2]>(a)  y = Conv(t, w)  z = Transpose(x) }"""
    fn = wb.compile(wb.load(parse(text, w=noise(3, 3, 2, 2))), backend=backend)
    assert fn.report.transposes == (("z",) if backend == "cpu" else ("t", "z"))  # between kernels it is a view


def test_layouts_are_saved_with_a_function(tmp_path):
    model, feeds = wb.load(small_network()).with_dim_order({"x": LAST, "y": (1, 0)}), {"x": noise(2, 3, 12, 12)}
    fn = wb.compile(model, {"x": feeds["x"].shape}, layout=LAST)
    fn.save(tmp_path / "f.wbf")
    again = wb.runtime.load(tmp_path / "f.wbf")
    assert again.report.layouts == fn.report.layouts
    y = again.run(feeds)["y"]
    assert y.flags.f_contiguous
    np.testing.assert_array_equal(y, fn.run(feeds)["y"])


def test_a_channels_last_model_compiles_without_its_constants():
    proto = small_network()
    model, feeds = wb.optimize(wb.load(proto), layout=LAST).model, {"x": noise(1, 3, 12, 12)}
    fn = wb.compile_without_constants(model, layout=LAST)
    fn.collect_constants(model)
    assert_same(fn.run(feeds), reference(proto, feeds))
