"""Each operator against dense NumPy, for every instruction set and in scipy.sparse."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import allocating_less_than, noise
from tests.tiers import portion
from workbench.sparse.native import _engine

sizes, zeros = st.integers(0, 9) | st.sampled_from([17, 70, 300]), st.sampled_from([0, 0.5, 0.95, 1])
breadths = st.sampled_from([0, 1, 2, 3, 7, 16, 21, 49, 130, 196])
COMBINED = {"add": (np.add, np.logical_or), "multiply": (np.multiply, np.logical_and), "matmul": (np.matmul, np.matmul)}


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)


def assert_sparse(got, expected, pattern):
    assert_close(got.numpy(), expected)
    rows = pattern.reshape(len(pattern), int(np.prod(pattern.shape[1:])))
    assert got.indices.tolist() == np.nonzero(rows)[1].tolist()
    assert got.indptr.tolist() == np.cumsum([0, *rows.sum(1)]).tolist()


@given(sizes, sizes, breadths, zeros, st.sampled_from([None, (1, 1), (2, 1), (4, 2), (3, 3), (8, 1)]))
@settings(max_examples=portion(50))
def test_products_with_a_dense_result(backend, m, k, n, zeros, block):
    m, k = np.multiply((m, k), block or 1).tolist()
    w, x, rows, columns = noise(m, k, zeros=zeros), noise(k, n), noise(m), noise(n, seed=1)
    a = wb.sparse.bsr(w, block) if block else wb.sparse.csr(w)
    assert_close(wb.sparse.csrmm(a, x, rows, backend=backend), w @ x + rows[:, None])
    assert_close(wb.sparse.csrmv(a, noise(k), backend=backend), w @ noise(k))
    assert_close(wb.sparse.dense(a, x.T, columns, backend=backend), w @ x + columns)
    assert_close(wb.sparse.dense(x.T, a, rows, backend=backend), x.T @ w.T + rows)


@given(st.lists(st.integers(0, 6), min_size=2, max_size=4), zeros, st.data())
@settings(max_examples=portion(50))
def test_operators_on_one_array(backend, shape, zeros, data):
    x, axis = noise(*shape, zeros=zeros), data.draw(st.integers(-len(shape), len(shape)))
    a, matrix = wb.sparse.csr(x), x.reshape(int(np.prod(shape[:axis])), int(np.prod(shape[axis:])))
    assert_sparse(wb.sparse.relu(a, backend=backend), np.maximum(x, 0), x != 0)
    assert_sparse(flat := wb.sparse.flatten(a, axis, backend=backend), matrix, matrix != 0)
    assert_sparse(wb.sparse.transpose(flat, backend=backend), matrix.T, matrix.T != 0)

    statistics = [*(noise(shape[1], seed=seed) for seed in range(3)), 1 + noise(shape[1]) ** 2]
    scale, bias, mean, variance = (each.reshape(-1, *[1] * (len(shape) - 2)) for each in statistics)
    normalised = np.where(x != 0, (x - mean) / np.sqrt(variance + 0.1) * scale + bias, 0)
    assert_sparse(wb.sparse.batch_norm(a, *statistics, 0.1, backend=backend), normalised, x != 0)


@given(st.sampled_from(list(COMBINED)), sizes, sizes, sizes, zeros, zeros)
@settings(max_examples=portion(80))
def test_sparse_results(backend, name, m, k, n, zeros_a, zeros_b):
    x, y = noise(m, k, zeros=zeros_a), noise(*((k, n) if name == "matmul" else (m, k)), zeros=zeros_b, seed=1)
    (a, b), (values, pattern) = map(wb.sparse.csr, (x, y)), COMBINED[name]
    assert_sparse(getattr(wb.sparse, name)(a, b, backend=backend), values(x, y), pattern(x != 0, y != 0))
    assembled = wb.sparse.assemble(name, a, b, backend=backend)
    assert assembled.nnz == pattern(x != 0, y != 0).sum()
    assert_sparse(
        assembled.compute(a.with_data(2 * a.data), wb.sparse.csr(-y)), values(2 * x, -y), pattern(x != 0, y != 0)
    )


def test_values_that_cancel_stay_and_infinities_stay_in_the_pattern(backend):
    a, b = wb.sparse.csr([[1, np.inf, 0]], (1, 3)), wb.sparse.csr([[-1, 0, 2]])
    a = a.with_data(a.data.astype("f"))
    assert wb.sparse.add(a, b, backend=backend).data.tolist() == [0, np.inf, 2]
    assert wb.sparse.multiply(a, b, backend=backend).data.tolist() == [-1]


@pytest.mark.parametrize("columns", [64, 257, 20_000, 1_100_000])
def test_wide_products_in_several_runs(backend, columns, monkeypatch):
    monkeypatch.setattr(_engine, "_SPARE", 150)
    a, b = (
        sp.random_array(s, density=d, dtype="f", rng=0).tocsr()
        for s, d in (((9, 20), 0.3), ((20, columns), 30 / columns))
    )
    got, expected = wb.sparse.matmul(a, b, backend=backend), (a @ b).sorted_indices()
    assert got.indices.tolist() == expected.indices.tolist()
    assert_close(got.data, expected.data)


def test_memory_follows_the_entries():
    a = wb.sparse.csr(sp.eye_array(10**5, dtype="f"))
    wb.sparse.matmul(a, a)
    with allocating_less_than(10**7):
        assert wb.sparse.matmul(wb.sparse.transpose(a), wb.sparse.add(a, a)).nnz == 10**5


def test_float64_stays_float64():
    x = noise(4, 4, zeros=0.5).astype(float) / 3
    np.testing.assert_allclose(wb.sparse.csrmm(wb.sparse.csr(x), x), x @ x, 1e-14, strict=True)
    np.testing.assert_allclose(wb.sparse.matmul(*[wb.sparse.csr(x)] * 2).numpy(), x @ x, 1e-14, strict=True)


A, X = wb.sparse.csr(np.ones((2, 3), "f")), np.ones((3, 4), "f")


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("csrmm", (A, X.T), "inner extents"),
        ("csrmm", (A, X, np.ones(4)), "one number for each row"),
        ("csrmm", (X, X), "takes a sparse array"),
        ("csrmm", (A, A), "takes a dense array"),
        ("csrmv", (A, X), "takes a vector"),
        ("dense", (A, X.T, np.ones(2)), "one number for each column"),
        ("dense", (A, X), r"\[m, k\] and \[n, k\]"),
        ("dense", (A, A), "one sparse operand"),
        ("add", (A, wb.sparse.csr(X)), "differ"),
        ("matmul", (A, A), "inner extents"),
        ("batch_norm", (A, *[np.ones(2)] * 4), "for each channel"),
        ("flatten", (A, 3), "axis must be"),
        ("transpose", (wb.sparse.csr(np.ones((2, 2, 2))),), "takes a matrix"),
        ("assemble", ("sum", A, A), "operator"),
    ],
)
def test_mismatched_operands(name, arguments, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        getattr(wb.sparse, name)(*arguments)


def test_a_pattern_refuses_other_operands():
    a, b = wb.sparse.csr([[1, 0], [0, 1]]), wb.sparse.csr([[0, 1], [1, 0]])
    with pytest.raises(wb.WorkbenchError, match="second operand's pattern"):
        wb.sparse.assemble("matmul", a, a).compute(a, b)
