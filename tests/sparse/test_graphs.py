"""Sparse tensors through `wb.compile`, and their definitions in ONNX Runtime."""

import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import DATA, assert_same, noise, op_types, reference

S = wb.sparse


def every_operator(a, b, x):
    """On placeholders or on arrays."""
    w, statistics = S.csr(noise(2, 4, zeros=0.5)), [noise(3), noise(3, seed=1), noise(3, seed=2), np.ones(3, "f")]
    flat = S.flatten(S.batch_norm(a, *statistics), 2)
    both = S.add(flat, b)
    return {
        "mm": S.csrmm(flat, x, noise(6)),
        "mv": S.csrmv(b, noise(4)),
        "left": S.dense(S.relu(b), noise(5, 4), noise(5)),
        "right": S.dense(S.csrmm(S.transpose(b), noise(6, 4)), w, noise(2)),
        "sum": both,
        "each": S.multiply(flat, b),
        "product": S.matmul(S.transpose(both), b),
    }


def plain(results):
    return {
        f"{name}{part and '_'}{part}": getattr(value, part) if part else value
        for name, value in results.items()
        for part in (["data", "indices", "indptr"] if isinstance(value, S.CSR) else [""])
    }


PLACES = S.placeholder("a", (2, 3, 4), 24), S.placeholder("b", (6, 4), 30), S.dense_placeholder("x", (4, 7))


def feeds_and_results(zeros):
    arrays = S.csr(noise(2, 3, 4, zeros=zeros)), S.csr(noise(6, 4, zeros=zeros)), noise(4, 7)
    feeds = {name: x for place, array in zip(PLACES, arrays, strict=True) for name, x in place.feeds(array).items()}
    return feeds, plain(every_operator(*arrays))


@pytest.fixture(scope="module")
def model():
    return S.model(**every_operator(*PLACES))


def test_a_placeholder_is_three_plain_tensors(model):
    onnx.checker.check_model(proto := model.to_onnx(), full_check=True)
    inputs = {
        v.name: (v.type.tensor_type.elem_type, v.type.tensor_type.shape.dim[0].dim_value) for v in proto.graph.input
    }
    assert {"a_data": (1, 24), "a_indices": (6, 24), "a_indptr": (6, 3)}.items() <= inputs.items()


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_one_function_takes_any_pattern(model, backend, tmp_path):
    fn = wb.compile(model, backend=backend)
    assert fn.fallback_nodes == []
    fn.save(tmp_path / "f.wbf")
    late = wb.compile_without_constants(model, backend=backend)
    late.collect_constants(model)
    for zeros in (0, 0.6, 1):
        feeds, expected = feeds_and_results(zeros)
        for each in (fn, late, wb.runtime.load(tmp_path / "f.wbf")):
            assert_same(outputs := each.run(feeds), expected)
            assert all(array.flags.writeable for array in outputs.values())


@pytest.mark.parametrize("zeros", [0, 0.6, 1])
def test_onnxruntime_runs_the_saved_model(model, zeros, tmp_path):
    wb.save(wb.optimize(model).model, tmp_path / "m.onnx")
    feeds, expected = feeds_and_results(zeros)
    assert_same(reference(tmp_path / "m.onnx", feeds), expected)
    assert "SparseProduct" in op_types(wb.load(tmp_path / "m.onnx"))


def test_the_stored_sample_opens():
    feeds, expected = feeds_and_results(0.6)
    assert_same(wb.compile(wb.load(DATA / "sparse-v1.onnx")).run(feeds), expected)


def test_fed_indices_may_be_unsorted_and_repeated():
    model = S.model(y=S.relu(S.placeholder("a", (2, 3), 5)))
    feeds = {
        "a_data": np.float32([1, 5, -3, 2, 9]),
        "a_indices": np.int32([2, 0, 2, 1, 77]),
        "a_indptr": np.int32([0, 3, 4]),
    }
    for outputs in (wb.compile(model).run(feeds), reference(model, feeds)):
        assert [each.tolist() for each in outputs.values()] == [[5, 0, 2], [0, 2, 1], [0, 2, 3]]


@pytest.mark.parametrize(("part", "cause"), [("b_indices", "outside the 4 columns"), ("b_indptr", "indptr must rise")])
def test_bad_feeds_never_reach_native_code(model, part, cause):
    feeds, _ = feeds_and_results(0.6)
    feeds[part][1] = 10**9
    with pytest.raises(wb.WorkbenchError, match=f"cannot take 'b_data, b_indices, b_indptr'.*{cause}"):
        wb.compile(model).run(feeds)


def test_sparse_operators_beside_native_and_fallback_nodes():
    a = S.placeholder("a", (6, 4), 24)
    proto = S.model(h=S.csrmm(a, noise(4, 5))).to_onnx()
    proto.graph.node.extend(
        [onnx.helper.make_node("Relu", ["h"], ["r"]), onnx.helper.make_node("Sinh", ["r"], ["y"], "sin")]
    )
    proto.graph.output[0].name = "y"
    fn, x = wb.compile(wb.load(proto)), noise(6, 4, zeros=0.5)
    assert fn.fallback_nodes == ["sin"]
    assert_same(fn.run(a.feeds(x)), {"y": np.sinh(np.maximum(x @ noise(4, 5), 0))})


@pytest.mark.parametrize("damage", ["inputs", "attribute", "opset", "shape"])
def test_a_damaged_node(damage):
    a = S.placeholder("a", (6, 4), 24)
    proto = S.model(y=S.csrmm(a, noise(4, 5))).to_onnx()
    (node,) = proto.graph.node
    if damage == "inputs":
        del node.input[-1]
    elif damage == "attribute":
        del node.attribute[0]
    elif damage == "opset":
        proto.opset_import[0].version = 13
    else:
        node.attribute[0].ints[:] = [6, 400]
    with pytest.raises(wb.WorkbenchError, match=node.name):
        wb.compile(wb.load(proto)).run(a.feeds(noise(6, 4)))


def test_bad_use():
    a = S.placeholder("a", (2, 2), 2)
    for call, cause in [
        (lambda: a.feeds(np.ones((2, 2))), "room for 2 entries, not 4"),
        (lambda: a.feeds(np.ones((2, 3))), "has shape"),
        (lambda: S.model(y=a), "results of operators"),
        (lambda: S.model(y=S.add(a, S.placeholder("a", (2, 2), 2))), "named 'a_data'"),
        (lambda: S.placeholder((2, 2), (2, 2), 2), "its name"),
        (lambda: S.assemble("add", a, a), "not from placeholders"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            call()
