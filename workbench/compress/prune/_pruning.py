"""What the methods share: a copy of the model, the weights to prune, and putting new ones in their place."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench._progress import progress
from workbench.compress._moved import moved
from workbench.compress.prune._patterns import Pattern, as_rows, from_rows
from workbench.compress.prune._prunable import expose_weights, prunable_layers
from workbench.compress.prune._quantised import InFloats
from workbench.compress.prune._report import PrunedLayer, PruneReport
from workbench.constants._sparse_weight import SparseWeight
from workbench.graph._layers import Layer
from workbench.graph._model import Model, Result
from workbench.graph._nodes import name_of, operand, required
from workbench.graph._session import refuse_sticks
from workbench.graph.io._side_files import seal_sources
from workbench.passes._driver import Pass
from workbench.passes._editor import Editor
from workbench.passes._pipeline import after_passes
from workbench.passes._report import PassSummary
from workbench.runtime._feeds import Feeds

SCOPES = ("layer", "size", "global")
Share = float | Mapping[str, float]  # of zeros: over all the layers, or for each by its name


@dataclass(eq=False)
class Target:
    """A weight to prune. One that several layers read is pruned once."""

    readers: list[Layer]

    @property
    def layer(self) -> Layer:
        return self.readers[0]

    @property
    def value(self) -> ir.Value:
        return required(self.layer.node, 1)

    @property
    def size(self) -> int:
        return math.prod(self.layer.weight.shape)

    def rows(self) -> np.ndarray:
        """A copy of the weight as it came, as [output channel, input channel, tap]."""
        weight = self.layer.weight.evaluate()
        if not np.isfinite(weight).all():
            name, layer = name_of(self.value), self.layer.name
            raise WorkbenchError(f"The weight '{name}' of '{layer}' holds NaN or infinity, so it cannot be ranked.")
        return as_rows(weight, self.layer.output_axis).copy()


class Pruning:
    def __init__(
        self, model: Model, passes: Sequence[PassSummary], layers: Iterable[str] | None, scope: str, pattern: Pattern
    ) -> None:
        """`passes` are those that the model has been through."""
        seal_sources(model._ir)
        self.copy, self.scope, self.pattern, self._dense = model.to_ir(), scope, pattern, model
        self._passes = (*passes, expose_weights(self.copy))
        sharing: dict[ir.Value, Target] = {}
        for layer in prunable_layers(self.copy, layers):
            sharing.setdefault(required(layer.node, 1), Target([])).readers.append(layer)
        self.targets = list(sharing.values())
        self.editor, self._in_floats = Editor(self.copy), list[InFloats]()
        for target in (each for each in self.targets if each.layer.is_quantised):
            self._in_floats.append(InFloats(target.readers, self.editor))
            target.readers = self._in_floats[-1].layers
        self._pruned: dict[Target, list[PrunedLayer]] = {}

    def shares(self, share: Share) -> list[float]:
        """Each target's share of zeros, for the scopes that go by shapes alone.

        By "size", the density follows the square root of Erdős-Rényi scaling (Mocanu et al., 2018). The small early
        layers then keep more, but not so much that they take most of the time.
        """
        if isinstance(share, Mapping):
            return [share.get(target.layer.name, 0) for target in self.targets]
        if self.scope != "size" or self.pattern.among or share == 0:
            return [share] * len(self.targets)
        sizes = np.array([target.size for target in self.targets])
        slopes = np.sqrt([sum(target.layer.weight.shape[:2]) / target.size for target in self.targets])
        whole = np.zeros(len(sizes), bool)
        while not whole.all():
            density = slopes * ((1 - share) * sizes.sum() - sizes[whole].sum()) / (slopes * sizes)[~whole].sum()
            if not (density > 1)[~whole].any():
                break
            whole |= density > 1
        return np.where(whole, 0, 1 - density).tolist()

    def put(self, target: Target, rows: np.ndarray, **findings: Any) -> None:
        layer = target.layer
        tensor = SparseWeight(from_rows(rows, layer.weight.shape, layer.output_axis).astype(layer.weight.dtype.numpy()))
        self.editor.swap_constant(target.value, [(each.node, 1) for each in target.readers], tensor)
        zeros = target.size - tensor.matrix.nnz
        self._pruned[target] = [PrunedLayer(r.name, r.kind, target.size, zeros, **findings) for r in target.readers]
        for reader in target.readers:
            reader.record_zeros(zeros / target.size, self.pattern.block)

    def finished(self) -> Model:
        for each in self._in_floats:
            each.put_back()
        return Model(self.copy, self._dense._label)

    def result(self, method: str, feeds: Sequence[Feeds] = (), **findings: Any) -> Result[PruneReport]:
        zeros = sum(self._pruned[target][0].zeros for target in self.targets)
        layers = tuple(each for target in self.targets for each in self._pruned[target])
        share = zeros / sum(target.size for target in self.targets)
        findings |= moved(self._dense, pruned := self.finished(), feeds)
        return Result(
            pruned, PruneReport(share, method, self.scope, self.pattern.name, layers, self._passes, **findings)
        )


def put_bias(editor: Editor, node: ir.Node, bias: np.ndarray) -> None:
    if old := operand(node, 2):
        editor.swap_constant(old, [(node, 2)], ir.Tensor(bias))
    else:
        editor.set_input(node, 2, editor.add_constant(node, f"{node.name}.bias", ir.Tensor(bias)))


def prepared(model: Model, passes: Sequence[Pass]) -> tuple[Model, Sequence[PassSummary]]:
    """The model after them, and what each did."""
    if not passes:
        return model, ()
    refuse_sticks(model._ir.graph)
    result = after_passes(model, passes)
    return result.model, result.report.passes


def check_float32(pruning: Pruning) -> None:
    for target in pruning.targets:
        target.rows()  # refuses NaN
        if target.layer.weight.dtype != ir.DataType.FLOAT:
            raise WorkbenchError(f"'{target.layer.name}' is not float32, so it can be pruned by magnitude only.")


def by_magnitude(pruning: Pruning, share: Share, rescale: bool) -> None:
    shares = pruning.shares(share)
    if pruning.scope == "global" and not isinstance(share, Mapping):
        shares = pruning.pattern.global_shares([magnitudes(each.rows(), rescale) for each in pruning.targets], share)
    for target, own in progress("Pruning", list(zip(pruning.targets, shares, strict=True)), unit=" layers"):
        rows = target.rows()
        rows[pruning.pattern.zeros(magnitudes(rows, rescale), own)] = 0
        pruning.put(target, rows)


def magnitudes(rows: np.ndarray, rescale: bool) -> np.ndarray:
    scores = np.abs(rows.astype(np.float64 if rows.itemsize == 8 else np.float32))
    if rescale:
        typical = np.sqrt(np.square(scores, dtype=np.float64).mean((1, 2), keepdims=True))
        scores /= np.where(typical > 0, typical, 1)
    return scores
