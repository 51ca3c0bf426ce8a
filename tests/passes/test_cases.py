"""Twenty graphs that trap optimisers."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import (
    DATA,
    assert_same,
    feeds_for,
    noise,
    op_types,
    opsets,
    reference,
    refusals,
    session,
    weights_of,
)

CASES = {path.stem: path for path in sorted((DATA / "cases").glob("*.onnx*"))}


def original(name):
    path = CASES[name]
    return onnx.load(path) if path.suffix == ".onnx" else onnx.parser.parse_model(path.read_text())


def optimize(name):
    return wb.optimize(wb.load(CASES[name]))


def both_signs(proto):
    feeds = feeds_for(proto)
    return feeds, {name: -array for name, array in feeds.items()}


def tolerance(name):
    if name == "tile-expand-fill-growth":  # the reference adds 1,024 numbers one by one, and is itself 1e-5 off
        return 2e-5
    return 1e-2 if name.startswith("fp16") else 1e-5


def test_all_twenty_are_here():
    assert len(CASES) == 20


@pytest.mark.parametrize("passes", [None, *([name] for name in wb.passes.available())], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_optimized_model_is_equivalent(name, passes, tmp_path):
    before = original(name)
    wb.save(wb.optimize(wb.load(CASES[name]), passes=passes).model, tmp_path / "out.onnx")
    after = onnx.load(tmp_path / "out.onnx")

    onnx.checker.check_model(after, full_check=True)
    assert opsets(after) == opsets(before)
    assert list(after.graph.input) == list(before.graph.input)
    assert list(after.graph.output) == list(before.graph.output)
    for feeds in both_signs(before):
        assert_same(reference(after, feeds), reference(before, feeds), tolerance(name))


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
@pytest.mark.parametrize("name", CASES)
def test_compiled_model_is_equivalent(name, backend):
    before = original(name)
    for feeds in both_signs(before):
        fn = wb.compile(wb.load(CASES[name]), {name: x.shape for name, x in feeds.items()}, backend=backend)
        assert_same(fn.run(feeds), reference(before, feeds), tolerance(name))


@pytest.mark.parametrize("name", CASES)
def test_same_bytes_out_and_the_input_untouched(name):
    model = wb.load(CASES[name])
    before = model.to_onnx().SerializeToString()
    once = wb.optimize(model).model
    assert once.to_onnx().SerializeToString() == optimize(name).model.to_onnx().SerializeToString()
    assert model.to_onnx().SerializeToString() == before
    assert wb.optimize(once).report.rewrites == ()


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("conv-bn-shared-weight", "Conv Tanh Conv"),
        ("gemm-alpha-beta-bn", "Gemm"),
        ("fp16-conv-bn", "Cast Conv Cast"),
        ("pad-zero-before-maxpool", "Abs Sub Pad MaxPool"),
        ("identity-perm-before-gemm", "Gemm"),
        ("integer-div-mod-negative", "Add Add Add"),
        ("cast-chain-truncates", "Mul Cast Cast Where"),
        ("initializer-is-also-input", "Add Mul"),
    ],
)
def test_what_is_left(name, left):
    assert op_types(optimize(name).model) == left.split()


def test_float16_constants_stay_float16_and_finite():
    for weight in weights_of(optimize("fp16-conv-bn").model).values():
        assert weight.dtype == np.float16
        assert np.isfinite(weight).all()


def test_the_model_does_not_grow():
    result = optimize("tile-expand-fill-growth")
    assert result.model.to_onnx().ByteSize() < 2048
    assert refusals(result).count("would grow the model by 4.2 MB") == 3


def test_quantised_weight_stays_int8():
    assert weights_of(optimize("dequantize-weight-kept").model)["wq"].dtype == np.int8


def test_random_stays_random():
    opened, feeds = session(optimize("random-with-constant-inputs").model), {"x": noise(2, 3)}
    assert not np.array_equal(opened.run(None, feeds), opened.run(None, feeds))


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_default_can_be_overridden(backend):
    name, feeds = "initializer-is-also-input", {"x": noise(1, 3), "gain": noise(3)}
    expected = reference(original(name), feeds)
    assert_same(reference(optimize(name).model, feeds), expected)
    assert_same(wb.compile(wb.load(CASES[name]), backend=backend).run(feeds), expected)


def test_symbolic_dimensions_stay_symbolic():
    name, feeds = "reshape-keeps-dynamic-dims", {"x": noise(3, 5, 6)}
    assert_same(reference(optimize(name).model, feeds), reference(original(name), feeds))


def test_side_file_is_found_from_elsewhere_and_left_alone(tmp_path, monkeypatch):
    path = CASES["external-data-folded"]
    data = path.with_suffix(".data").read_bytes()
    monkeypatch.chdir(path.parent)
    model = wb.load(path.name)
    monkeypatch.chdir(tmp_path)
    wb.save(wb.optimize(model).model, "out.onnx")
    assert len(onnx.load("out.onnx").graph.node) == 1
    assert path.with_suffix(".data").read_bytes() == data
