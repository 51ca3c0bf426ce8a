"""A result of unknown size in two steps, as in taco: assemble its pattern, and then compute its values."""

from __future__ import annotations

from typing import Any

import numpy as np

from workbench._errors import WorkbenchError, check_choice
from workbench.graph._sparse_ops import SPARSE
from workbench.sparse._arrays import CSR
from workbench.sparse._engine import result_shape
from workbench.sparse._operators import engine_for, operand

_OP_TYPES = {"add": "SparseAdd", "multiply": "SparseMul", "matmul": "SparseProduct"}


class Pattern:
    """Where a result has entries: `shape`, `nnz`, `indices` and `indptr`. Get one from `wb.sparse.assemble`."""

    def __init__(self, operator: str, a: Any, b: Any, backend: str) -> None:
        check_choice("operator", operator, _OP_TYPES)
        self._operator, self._operands = operator, _arrays(operator, a, b)
        op_type, (a, b) = _OP_TYPES[operator], self._operands
        shape = result_shape(operator, op_type, [a, b])
        pattern, self._compute = engine_for(backend, a, b).assemble(op_type, a, b, shape)
        self.shape, self.nnz, self.indices, self.indptr = shape, pattern.nnz, pattern.indices, pattern.indptr

    def compute(self, a: Any, b: Any) -> CSR:
        """The result for operands that have the same patterns and types as those that it was assembled from."""
        operands = _arrays(self._operator, a, b)
        for side, new, old in zip(("first", "second"), operands, self._operands, strict=True):
            same = (x is y or np.array_equal(x, y) for x, y in zip(new._parts[1:], old._parts[1:], strict=True))
            if (new.shape, new.dtype) != (old.shape, old.dtype) or not all(same):
                raise WorkbenchError(f"The {side} operand's pattern or type has changed, to {new}. Assemble again.")
        return self._compute(*operands)

    def __repr__(self) -> str:
        return f"<Pattern of {self._operator}: {self.nnz:,} entries in {list(self.shape)}>"


def assemble(operator: str, a: Any, b: Any, *, backend: str = "cpu") -> Pattern:
    """The pattern of "add", "multiply" or "matmul" on two sparse arrays, for any number of `compute(a, b)`."""
    return Pattern(operator, a, b, backend)


def _arrays(what: str, *given: Any) -> list[CSR]:
    operands = [operand(what, each, SPARSE) for each in given]
    if not all(isinstance(each, CSR) for each in operands):
        raise WorkbenchError("A pattern is assembled from arrays, not from placeholders.")
    return operands
