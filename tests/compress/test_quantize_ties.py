"""An embedding table that is also the head's weight."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.compress.test_quantize import checked
from tests.helpers import assert_same, noise, op_types, parse, reference, weights_of
from workbench.measure._quality import drift

WORDS, WIDTH = 1100, 64  # too large for folding to copy
TABLE, LOUDNESS = noise(WORDS, WIDTH) * np.abs(noise(WORDS, 1)), np.geomspace(1, 30, WIDTH, dtype=np.float32)
SAMPLES = [{"ids": np.arange(start, WORDS, 3)[None]} for start in range(3)]
FEEDS = {"ids": np.array([[5, WORDS - 1, 0], [-1, 5, 17]])}
HEADS = {
    "transposed": "t = Transpose(table) y = MatMul(h, t)",
    "copied": "y = MatMul(h, copy)",
    "gemm": "f = Flatten<axis=2>(h) y = Gemm<transB=1>(f, table)",
}
PARTED = {"parted": "p = Hardmax(h) t = Transpose(table) y = MatMul(p, t)"}


def tied(head="transposed", copy=TABLE.T, dtype="float"):
    shape = "M" if head == "gemm" else "N,T"
    text = f"""g (int64[N,T] ids) => ({dtype}[{shape},{WORDS}] y, {dtype}[N,T,{WIDTH}] e) {{
        e = Gather(table, ids) h = MatMul(e, w) {(HEADS | PARTED)[head]} }}"""
    weights = {"table": TABLE, "w": noise(WIDTH, WIDTH) * LOUDNESS / 64} | ({"copy": copy} if head == "copied" else {})
    return parse(text, **{name: x.astype("float32" if dtype == "float" else dtype) for name, x in weights.items()})


def tables(model):
    return [(x.dtype.name, x.shape) for x in weights_of(model).values() if x.size == TABLE.size]


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("options", "stored", "most"),
    [
        ({}, "int8", 0.02),
        ({"scales": "tensor"}, "int8", 0.1),
        ({"group_size": 16}, "int8", 0.02),
        ({"calibration": SAMPLES}, "int8", 0.06),
        ({"weights": "int4"}, "int8", 0.02),
        ({"weights": "int4", "calibration": SAMPLES}, "int4", 0.2),
        ({"weights": "int4", "calibration": SAMPLES, "activations": "int8"}, "int4", 0.4),
        ({"weights": "int4", "calibration": [FEEDS]}, "int8", 0.02),
        ({"weights": "int4", "calibration": SAMPLES, "scales": "channel"}, "int8", 0.02),
        ({"weights": "int4", "layers": "all", "scales": "channel"}, "int4", 0.2),
    ],
)
def test_it_is_stored_once_in_integers(head, options, stored, most):
    result = wb.quantize(wb.load(proto := tied(head)), **options)
    assert tables(result.model) == tables(wb.optimize(result.model).model) == [(stored, TABLE.shape)]
    assert result.report.layers[-1].weights == stored
    assert checked(result, proto, FEEDS) < 0.25
    assert 0 < drift(reference(result.model, FEEDS), {"e": TABLE[FEEDS["ids"]]}) < most


@pytest.mark.parametrize("options", [{}, {"calibration": SAMPLES}, {"weights": "int4", "calibration": SAMPLES}])
def test_the_head_is_a_product_with_integers(options):
    """Even where ONNX Runtime has to run a node between the lookup and the head."""
    *_, stage = stages = wb.compile(wb.quantize(wb.load(tied("parted")), **options).model, {"ids": (1, 3)})._code.stages
    assert len(stages) == 3
    head = next(group for group in stage.program.groups if "y" in group.nodes and group.anchor)
    assert head.places[head.anchor.weight.numbers].dtype.name == options.get("weights", "int8").upper()
    assert head.anchor.weight.constant


def test_bytes_are_picked_before_they_are_dequantised():
    graph = wb.quantize(wb.load(tied()), calibration=SAMPLES).model.to_onnx().graph
    constants = {tensor.name for tensor in graph.initializer}
    assert [node.input[0] in constants for node in graph.node if node.op_type == "Gather"] == [True, True]


def test_a_head_that_stays_float_stays_tied():
    for model in (wb.optimize(wb.load(tied())).model, wb.quantize(wb.load(tied()), layers=["h"]).model):
        assert tables(model) == [("float32", TABLE.shape)]
        assert_same(reference(model, FEEDS), reference(tied(), FEEDS), 0.02)


def test_a_head_that_differs_in_one_weight_is_not_tied():
    (other := TABLE.T.copy())[-1, -1] += 1
    model = wb.quantize(wb.load(tied("copied", other))).model
    assert sorted(tables(model)) == [("float32", TABLE.shape), ("int8", other.shape)]
    assert op_types(model).count("Gather") == 1


def test_float16_embeddings_keep_their_type():
    model = wb.quantize(wb.load(proto := tied(dtype="float16"))).model
    onnx.checker.check_model(model.to_onnx(), full_check=True)
    assert tables(model) == [("int8", TABLE.shape)]
    assert_same(reference(model, FEEDS), reference(proto, FEEDS), 0.03)
