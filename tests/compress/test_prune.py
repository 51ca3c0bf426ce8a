import numpy as np
import onnx
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import assert_same, noise, parse, reference, small_network, weights_of
from tests.tiers import portion

PRODUCT = "g (float[1,K] x) => (float[1,M] y) { y = MatMul(x, w) }"


def zeros(model):
    return {name: np.mean(weight == 0) for name, weight in weights_of(model).items()}


def test_default_layers_and_the_model_untouched():
    model = wb.load(small_network())
    result = wb.prune(model, sparsity=0.75)
    assert zeros(result.model) == {"w0": 0, "w1": 0.75, "w2": 0, "w3": 0.75, "w4": 0}
    assert [(layer.name, layer.zeros) for layer in result.report.layers] == [("expand", 144), ("project", 144)]
    assert not any(zeros(model).values())
    onnx.checker.check_model(result.model.to_onnx(), full_check=True)


def test_weights_are_held_in_scipy_sparse():
    matrix = wb.prune(wb.load(small_network()), 0.75).model.to_ir().graph.initializers["w1"].const_value.matrix
    assert scipy.sparse.issparse(matrix)
    assert (matrix.shape, matrix.nnz) == ((24, 8), 48)


@given(st.floats(0, 1), st.integers(1, 12), st.integers(1, 12), st.booleans(), st.sampled_from(["layer", "global"]))
@settings(max_examples=portion(60))
def test_exactly_the_smallest_go(sparsity, rows, columns, ties, scope):
    before = noise(rows, columns)
    before = np.sign(before) if ties else before
    result = wb.prune(wb.load(parse(PRODUCT, w=before)), sparsity, layers="all", scope=scope, rescale_rows=False)
    after = weights_of(result.model)["w"]
    gone = after == 0
    assert gone.sum() == round(sparsity * before.size)
    assert result.report.sparsity == gone.mean()
    assert abs(before[gone]).max(initial=0) <= abs(before[~gone]).min(initial=np.inf)
    np.testing.assert_array_equal(after[~gone], before[~gone])


def test_global_scope_takes_more_from_the_layer_with_smaller_weights():
    shares = zeros(wb.prune(wb.load(small_network()), 0.5, scope="global", rescale_rows=False).model)
    assert shares["w1"] > 0.75
    assert shares["w1"] + shares["w3"] == 1


def test_the_mask_does_not_depend_on_folding_batch_norm(fashion):
    def masks(model):
        graph = wb.prune(model, 0.7).model.to_ir().graph
        return np.concatenate([n.inputs[1].const_value.numpy().ravel() == 0 for n in graph if n.op_type == "Conv"])

    assert np.mean(masks(fashion) == masks(wb.optimize(fashion).model)) > 0.9999


def test_a_matmul_weight_is_rescaled_along_its_columns():
    weight = np.float32([[1, 200], [2, 100]])
    pruned = wb.prune(wb.load(parse(PRODUCT, w=weight)), 0.5, layers="all").model
    assert weights_of(pruned)["w"].tolist() == [[0, 200], [2, 0]]


def test_layers_by_kind_and_name():
    shares = zeros(wb.prune(wb.load(small_network()), 0.5, layers=["depthwise", "y"], scope="layer").model)
    assert shares == {"w0": 0, "w1": 0, "w2": 0.5, "w3": 0, "w4": 0.5}


def test_a_weight_that_something_else_reads_is_copied():
    text = "g (float[1,4] x) => (float[1,4] y, float[4,4] z) { a = MatMul(x, w)  y = MatMul(a, w)  z = Neg(w) }"
    pruned = wb.prune(wb.load(parse(text, w=noise(4, 4))), 1, layers="all").model
    expected = {"y": np.zeros((1, 4), np.float32), "z": -noise(4, 4)}
    assert_same(reference(pruned, {"x": noise(1, 4)}), expected)


def test_weights_behind_cast_and_transpose():
    text = "g (float[1,200] x) => (float[1,300] y) { c = Cast<to=1>(h)  w = Transpose(c)  y = MatMul(x, w) }"
    assert zeros(wb.prune(wb.load(parse(text, h=noise(300, 200).astype("f2"))), 0.9, layers="all").model) == {"w": 0.9}


def test_float16_stays_float16():
    proto = parse(PRODUCT.replace("float", "float16"), w=noise(4, 4).astype("f2"))
    weight = weights_of(wb.prune(wb.load(proto), 0.5, layers="all").model)["w"]
    assert (weight.dtype, np.count_nonzero(weight)) == (np.float16, 8)


@pytest.mark.parametrize("sparsity", [-0.1, 1.01, 80, float("nan"), "0.5", None, True])
def test_bad_sparsity(sparsity):
    with pytest.raises(wb.WorkbenchError, match="sparsity is a share from 0 to 1"):
        wb.prune(wb.load(small_network()), sparsity)


@pytest.mark.parametrize(
    ("proto", "options", "cause"),
    [
        (parse(PRODUCT, w=noise(2, 2)), {}, "the first, the last"),
        (parse(PRODUCT, w=noise(2, 2)), {"layers": ["why"]}, "Unknown layer 'why'"),
        (parse(PRODUCT, w=noise(2, 2)), {"scope": "all"}, "Unknown scope"),
        (parse(PRODUCT, w=noise(2, 2) * np.nan), {"layers": "all"}, "'w' of 'y' holds NaN"),
        (parse(PRODUCT.replace(" x)", " x, float[2,2] w)", 1), w=noise(2, 2)), {}, "also a graph input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests(proto, options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.prune(wb.load(proto), 0.5, **options)


@pytest.mark.slow
@pytest.mark.parametrize("folded", [False, True])
def test_the_default_keeps_the_bundled_model_useful(fashion, folded):
    model, data = wb.optimize(fashion).model if folded else fashion, wb.zoo.dataset("fashion-mnist")[:300]
    scores = reference(wb.prune(model, 0.6).model, data._batch(range(len(data))))
    assert np.mean(next(iter(scores.values())).argmax(1) == data.labels) > 0.9


def test_the_default_scope_goes_by_what_the_model_reads():
    text = "g (int64[N] ids) => (float[N,8] y) { x = Gather(table, ids) y = MatMul(x, w) }"
    tokens = wb.load(parse(text, table=noise(9, 8), w=noise(8, 8)))
    assert [wb.prune(each, 0.5, layers="all").report.scope for each in (tokens, wb.load(small_network()))] == [
        "layer",
        "size",
    ]
