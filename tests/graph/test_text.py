import numpy as np
import onnx_ir as ir
import pytest

import workbench as wb
from tests.helpers import DATA, HOSTILE, allocating_less_than, noise, parse, small_network, tiny_chunks, weights_of

TYPES = [
    each for each in ir.DataType if each.name not in ("UNDEFINED", "STRING") and not each.name.startswith("FLOAT6")
]


def reparsed(model, folder, **options):
    (folder / "m.onnxtxt").write_text(model.to_text(**options), encoding="utf-8")
    return wb.load(folder / "m.onnxtxt")


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type_reads_back_bit_for_bit(dtype, tmp_path):
    if dtype.bitwidth < 32:
        codes = np.random.default_rng(0).integers(0, 2 if dtype == ir.DataType.BOOL else 2**dtype.bitwidth, 35)
        weight = codes.astype(f"u{dtype.numpy().itemsize}").view(dtype.numpy())
    elif dtype.is_integer():
        weight = np.array([dtype.min, dtype.max, 0, 1, 7], dtype.numpy())
    else:
        limits = np.finfo(dtype.numpy())
        special = [np.inf, -np.inf, np.nan, -0.0, 0.1, limits.max, limits.tiny, limits.smallest_subnormal]
        weight = np.array([*special, *noise(20)], dtype.numpy())
    model = wb.load(parse("g (float x) => (float x) { }", 25, w=weight))
    with tiny_chunks(16):
        back = weights_of(reparsed(model, tmp_path, elide_above=None))["w"]
    assert (back.dtype, back.shape, back.tobytes()) == (weight.dtype, weight.shape, weight.tobytes())


@pytest.mark.parametrize("stickify", [False, True])
def test_lazy_prints_as_dense_and_parses_back(stickify, tmp_path):
    model = wb.zoo.gpt2(1, 8, vocabulary=8)
    lazy, eager = (wb.optimize(model, constants=each, stickify=stickify).model for each in ("lazy", "eager"))
    wb.save(lazy, tmp_path / "m.onnxtxt")
    assert (tmp_path / "m.onnxtxt").read_text() == eager.to_text(elide_above=None)
    back = wb.load(tmp_path / "m.onnxtxt")
    assert {name: a.tobytes() for name, a in weights_of(back).items()} == {
        name: a.tobytes() for name, a in weights_of(eager).items()
    }
    assert back.to_text() == eager.to_text()


@pytest.mark.parametrize("path", sorted((DATA / "cases").glob("*.onnx*")), ids=lambda path: path.stem)
def test_the_cases_read_back(path, tmp_path):
    model = wb.load(path)
    assert reparsed(model, tmp_path, elide_above=None).to_text(None) == model.to_text(None)


@pytest.mark.slow
def test_large_constants_are_elided_unread(tmp_path):
    model = wb.zoo.mistral(layers=2)
    with allocating_less_than(5e6):
        back = reparsed(model, tmp_path)
        assert wb.optimize(back).report.nodes_after == wb.optimize(model).report.nodes_after
    assert back.constants["embedding"].shape == (32000, 4096)
    with pytest.raises(wb.WorkbenchError, match="'embedding' were elided"):
        back.constants["embedding"].numpy()
    with pytest.raises(wb.WorkbenchError, match="were elided"):
        wb.save(reparsed(wb.load(small_network()), tmp_path, elide_above=0), tmp_path / "m.onnx")


def test_a_pass_that_needs_elided_values_declines(tmp_path):
    text = "g (float16[1,99,1,1] x) => (y) { a = Conv(x, w)  y = BatchNormalization(a, s, s, s, s) }"
    model = reparsed(wb.load(parse(text, w=np.ones((8, 99, 1, 1), "f2"), s=np.ones(8, "f2"))), tmp_path)
    assert "were elided" in wb.optimize(model).report.refusals[0].detail


@pytest.mark.parametrize("name", [HOSTILE, "/layer.0/Add:0", "a b", 'back\\slash"', "größe", "1", "float"])
def test_any_name_reads_back(name, tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) { y = Add(x, w) }", w=noise(2))
    proto.graph.name = proto.graph.node[0].name = name
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = name
    back = reparsed(wb.load(proto), tmp_path).to_onnx().graph
    assert (back.name, back.node[0].name, back.node[0].input[1]) == (name, name, name)


def test_a_float_attribute_keeps_its_digits(tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) { y = LeakyRelu<alpha=0.123456789>(x) }")
    assert reparsed(wb.load(proto), tmp_path).to_onnx().graph.node[0].attribute == proto.graph.node[0].attribute


def test_text_that_does_not_fit_its_shape(tmp_path):
    text = wb.load(parse("g (float x) => (float x) { }", w=np.float32([1, 2, 3]))).to_text()
    (tmp_path / "m.onnxtxt").write_text(text.replace(",3.0", ""))
    with pytest.raises(wb.WorkbenchError, match="'w'"):
        wb.load(tmp_path / "m.onnxtxt")


def test_too_much_for_text(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="256 MiB"):
        wb.save(wb.zoo.gpt2(), tmp_path / "m.onnxtxt")


def test_a_constant_node_whose_tensor_has_a_name_in_quotes(tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) { k = Constant<value = float[2] {1, 2}>()  y = Add(x, k) }")
    proto.graph.node[0].attribute[0].t.name = "layer.1/k"
    wb.save(wb.load(proto), tmp_path / "m.onnxtxt")
    assert wb.load(tmp_path / "m.onnxtxt").constants["k"].numpy().tolist() == [1, 2]
