"""A folded constant is a recipe over named source weights.

Nothing is computed until it is read, and the same recipe can be replayed on another model's weights.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._onnxruntime import Session
from workbench.constants._operators import OPERATORS, PLAIN_TYPES, accepts, call

# Results up to this size are remembered. They are shapes and axes, which passes read again and again.
SMALL_BYTES = 1024


@dataclass(eq=False, repr=False)
class Recipe:
    dtype: ir.DataType
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return (int(np.prod(self.shape, dtype=object)) * self.dtype.bitwidth + 7) // 8

    def evaluate(self, weights: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """The value, from the weights that the recipe was built on or from `weights`, by name."""
        steps = list(self._walk(stop_at_known=weights is None))
        last_reader = {operand: step for step in steps for operand in step._operands()}
        arrays: dict[Recipe, np.ndarray] = {}
        for step in steps:
            arrays[step] = step._compute(arrays, weights)
            for operand in step._operands():
                if last_reader[operand] is step:
                    arrays.pop(operand, None)
        return arrays[self]

    def sources(self) -> list[str]:
        """The names of the weights that it reads."""
        return [r.name for r in self._walk(stop_at_known=False) if isinstance(r, Source) and r.name is not None]

    def __add__(self, other: Recipe) -> Recipe:
        return self._broadcast("Add", other)

    def __sub__(self, other: Recipe) -> Recipe:
        return self._broadcast("Sub", other)

    def __mul__(self, other: Recipe) -> Recipe:
        return self._broadcast("Mul", other)

    def __truediv__(self, other: Recipe) -> Recipe:
        return self._broadcast("Div", other)

    def sqrt(self) -> Recipe:
        return Step(self.dtype, self.shape, "Sqrt", [self])

    def cast(self, dtype: ir.DataType) -> Recipe:
        return self if dtype == self.dtype else Step(dtype, self.shape, "Cast", [self], {"to": int(dtype)})

    def reshape(self, *shape: int) -> Recipe:
        return self if shape == self.shape else Step(self.dtype, shape, "Reshape", [self, literal(shape, np.int64)])

    def expand(self, *shape: int) -> Recipe:
        return self if shape == self.shape else Step(self.dtype, shape, "Expand", [self, literal(shape, np.int64)])

    def _broadcast(self, op_type: str, other: Recipe) -> Recipe:
        return Step(self.dtype, np.broadcast_shapes(self.shape, other.shape), op_type, [self, other])

    def _walk(self, stop_at_known: bool) -> Iterator[Recipe]:
        """Operands before their readers. No recursion: a chain can be as long as the graph."""
        seen: set[Recipe] = set()
        stack = [(self, False)]
        while stack:
            recipe, ready = stack.pop()
            if ready:
                yield recipe
            elif recipe not in seen:
                seen.add(recipe)
                stack.append((recipe, True))
                if not (stop_at_known and isinstance(recipe, Step) and recipe.known is not None):
                    stack.extend((operand, False) for operand in reversed(recipe._operands()))

    def _operands(self) -> list[Recipe]:
        return []

    def _compute(self, arrays: Mapping[Recipe, np.ndarray], weights: Mapping[str, np.ndarray] | None) -> np.ndarray:
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class Source(Recipe):
    """A weight of the model or, without a name, a number that a pass brought in."""

    tensor: ir.TensorProtocol
    name: str | None

    def _compute(self, arrays: Mapping[Recipe, np.ndarray], weights: Mapping[str, np.ndarray] | None) -> np.ndarray:
        return self.tensor.numpy() if weights is None or self.name is None else weights[self.name]


@dataclass(eq=False, repr=False)
class Step(Recipe):
    """One output of an ONNX operator applied to other recipes."""

    op_type: str
    operands: Sequence[Recipe | None]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    general: GeneralOperator | None = None  # for an operator that NumPy's table lacks
    output: int = 0
    known: np.ndarray | None = None  # the value on the original weights, where it is kept

    def _operands(self) -> list[Recipe]:
        return [operand for operand in self.operands if operand is not None]

    def _compute(self, arrays: Mapping[Recipe, np.ndarray], weights: Mapping[str, np.ndarray] | None) -> np.ndarray:
        if weights is None and self.known is not None:
            return self.known
        inputs = [None if operand is None else arrays[operand] for operand in self.operands]
        if self.general:
            return self.general(inputs)[self.output]
        result = call(OPERATORS[self.op_type], inputs, self.attributes)
        # onnx-ir trusts a lazy tensor's declaration, and would save a mismatch as garbage.
        assert (result.dtype, result.shape) == (self.dtype.numpy(), self.shape), self.op_type
        if weights is None and result.nbytes <= SMALL_BYTES:
            self.known = result.copy()  # a view would keep all that it looks at alive
        return result


@dataclass(frozen=True)
class GeneralOperator:
    """Any standard operator, evaluated by ONNX Runtime so that it rounds as execution would."""

    op_type: str
    attributes: Sequence[ir.Attr]
    outputs: int
    opset: int

    def __call__(self, arrays: Sequence[np.ndarray | None]) -> list[np.ndarray]:
        feeds = {f"in{i}": np.asarray(array, order="C") for i, array in enumerate(arrays) if array is not None}
        inputs = {name: ir.val(name, ir.DataType.from_numpy(a.dtype), a.shape) for name, a in feeds.items()}
        outputs = [ir.val(f"out{i}") for i in range(self.outputs)]
        operands = [inputs.get(f"in{i}") for i in range(len(arrays))]
        node = ir.Node("", self.op_type, operands, self.attributes, outputs=outputs)
        graph = ir.Graph(list(inputs.values()), outputs, nodes=[node], opset_imports={"": self.opset}, name="fold")
        return list(Session(ir.to_proto(ir.Model(graph, ir_version=10)), optimized=False).run(feeds).values())


class FoldedTensor(ir.LazyTensor):
    """A recipe in the place of a tensor."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(lambda: ir.Tensor(recipe.evaluate(), recipe.dtype), recipe.dtype, ir.Shape(recipe.shape))
        self.recipe = recipe


def recipe_of(tensor: ir.TensorProtocol, name: str | None) -> Recipe:
    if isinstance(tensor, FoldedTensor):
        return tensor.recipe
    return Source(tensor.dtype, tuple(tensor.shape.numpy()), tensor, name)


def literal(value: Any, dtype: Any = np.float64) -> Recipe:
    return recipe_of(ir.Tensor(np.array(value, dtype)), None)


def stays_lazy(op_type: str, operands: Sequence[Recipe | None], attributes: Mapping[str, Any]) -> bool:
    plain = all(operand is None or operand.dtype in PLAIN_TYPES for operand in operands)
    return plain and op_type in OPERATORS and accepts(OPERATORS[op_type], operands, attributes)
