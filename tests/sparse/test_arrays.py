import copy

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import noise

EXAMPLE = [[1, 0, 2], [0, 0, 0], [0, 3, 0]]


def test_tvms_example():
    a = wb.sparse.csr(EXAMPLE)
    assert (a.data.tolist(), a.indices.tolist(), a.indptr.tolist()) == ([1, 2, 3], [0, 2, 1], [0, 2, 2, 3])
    assert (a.dtype, a.indices.dtype, a.nnz, a.nbytes) == (np.float32, np.int32, 3, 40)
    assert wb.sparse.csrmv(a, np.ones((3, 1), "f"), [10, 20, 30]).tolist() == [[13], [20], [33]]


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "lil", "dok"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_to_and_from_scipy(form, dtype):
    dense = noise(6, 8, zeros=0.7).astype(dtype)
    for source in (sp.csr_array(dense).asformat(form), sp.csr_matrix(dense).asformat(form), dense, dense.T.copy().T):
        for array in (
            wb.sparse.csr(source),
            wb.sparse.bsr(source, (3, 2)),
            wb.sparse.csr(wb.sparse.bsr(source, (2, 4))),
        ):
            np.testing.assert_array_equal(array.numpy(), dense, strict=True)
            np.testing.assert_array_equal(array.scipy().toarray(), dense, strict=True)


def test_blocks_lie_as_tvm_has_them():
    dense = np.zeros((4, 6), "f")
    dense[3, 4] = 7
    a = wb.sparse.bsr(dense, (2, 3))
    assert (a.data.tolist(), a.indices.tolist(), a.indptr.tolist()) == ([[[0, 0, 0], [0, 7, 0]]], [1], [0, 0, 1])


@given(st.lists(st.lists(st.integers(0, 4), max_size=6), max_size=5), st.sampled_from(["i1", "u2", "i4", "u8", ">i8"]))
def test_unsorted_and_duplicate_indices(rows, dtype):
    indices, indptr = np.array([i for row in rows for i in row], dtype), np.cumsum([0, *map(len, rows)]).astype(dtype)
    data, expected = np.arange(1, len(indices) + 1, dtype="f"), np.zeros((len(rows), 5), "f")
    np.add.at(expected, (np.repeat(np.arange(len(rows)), [len(row) for row in rows]).astype(int), indices), data)
    a = wb.sparse.csr((data, indices, indptr), expected.shape)
    np.testing.assert_array_equal(a.numpy(), expected)
    assert a.indices.tolist() == np.nonzero(expected)[1].tolist()
    blocks = wb.sparse.bsr((data[:, None, None] * np.ones((2, 3)), indices, indptr), shape=(2 * len(rows), 15))
    np.testing.assert_array_equal(blocks.numpy(), np.kron(expected, np.ones((2, 3))))


@pytest.mark.parametrize(
    ("data", "indices", "indptr", "shape", "cause"),
    [
        ([1, 2], [0, 3], [0, 1, 2], (2, 3), r"indices\[1\] is 3, outside the 3 columns"),
        ([1, 2], [-1, 0], [0, 1, 2], (2, 3), r"indices\[0\] is -1"),
        ([1, 2], [0, 2**32], [0, 1, 2], (2, 3), "outside"),
        ([1, 2], [0, 1.5], [0, 1, 2], (2, 3), "whole numbers"),
        ([1, 2], [0], [0, 1, 2], (2, 3), "2 entries in data"),
        ([1, 2], [0, 1], [0, 2], (2, 3), "must have 3 numbers"),
        ([1, 2], [0, 1], [1, 1, 2], (2, 3), "rise from 0"),
        ([1, 2], [0, 1], [0, 3, 2], (2, 3), "never fall"),
        ([1, 2], [0, 1], [0, 1, 1], (2, 3), "to the 2 entries"),
        ([1, 2], [0, 1], [0, 1, 3], (2, 3), "to the 2 entries"),
        ([1j, 2], [0, 1], [0, 1, 2], (2, 3), "real numbers"),
        ([[1, 2]], [0, 1], [0, 1, 2], (2, 3), "a vector"),
        ([1, 2], [0, 1], [0, 1, 2], None, "needs shape"),
        ([1, 2], [0, 1], [0, 1, 2], (2, -3), "none negative"),
        ([1, 2], [0, 1], [0, 1, 2], (2, 2**31), "past the limit"),
    ],
)
def test_bad_parts(data, indices, indptr, shape, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.sparse.csr((data, indices, indptr), shape)


def test_a_damaged_scipy_matrix():
    for form, part in (("csr", "indices"), ("csc", "indices"), ("coo", "col")):
        matrix = sp.csr_array(np.eye(3)).asformat(form)
        getattr(matrix, part)[0] = 10**6
        with pytest.raises(wb.WorkbenchError):
            wb.sparse.csr(matrix)


@pytest.mark.parametrize("block", [None, (2, 2), (0, 1), 3, (1, 1, 1)], ids=str)
def test_a_bad_block(block):
    with pytest.raises(wb.WorkbenchError, match="two sizes that divide"):
        wb.sparse.bsr(EXAMPLE, block)


def test_an_array_cannot_be_changed_after_its_check():
    indices = np.array([0, 1], np.int32)
    a = wb.sparse.csr((np.ones(2, "f"), indices, [0, 1, 2]), (2, 2))
    indices[0] = a.scipy().indices[1] = 99
    assert a.indices.tolist() == [0, 1]
    with pytest.raises(ValueError, match="read-only"):
        a.indices[0] = 99
    with pytest.raises(wb.WorkbenchError, match=r"wb\.sparse\.csr"):
        wb.sparse.CSR(a.data, indices, a.indptr)


def test_a_bad_indptr_that_scipy_lets_through():
    indices, indptr = [0, 1], [0, 50_000_000, 0]
    for matrix in (sp.csc_array((2, 2)), sp.bsr_array((2, 2), blocksize=(1, 1))):
        matrix.indices, matrix.indptr = np.int32(indices), np.int32(indptr)
        matrix.data = np.ones((2, *matrix.data.shape[1:]))
        with pytest.raises(wb.WorkbenchError, match="indptr must rise"):
            wb.sparse.csr(matrix)


@pytest.mark.parametrize("array", [wb.sparse.csr(EXAMPLE), wb.sparse.bsr(EXAMPLE, (3, 1))], ids=repr)
def test_a_copy_cannot_be_changed_either(array):
    twin = copy.deepcopy(array)
    assert (type(twin), twin.numpy().tolist(), twin.indices.flags.writeable) == (type(array), EXAMPLE, False)


def test_narrow_duplicates_do_not_overflow():
    assert wb.sparse.csr(sp.coo_array((np.int8([100, 100]), ([0, 0], [0, 0])))).data.tolist() == [200]


def test_other_blocks_for_a_huge_matrix():
    blocks = wb.sparse.bsr(sp.coo_array(([1.0], ([0], [0])), (200_000, 200_000)), (4, 4))
    assert wb.sparse.bsr(blocks, (2, 1)).nnz == 2
