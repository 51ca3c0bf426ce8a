"""Which nodes of one graph stand for which of another, and what differs between them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from workbench._progress import tell
from workbench.constants._recipe import Recipe
from workbench.constants._storage import InMemory
from workbench.constants._stream import flat_chunks
from workbench.constants._tensors import recipe_of
from workbench.graph._nodes import held_by, is_op, name_of

_CORNER = 32


@dataclass(frozen=True)
class Changes:
    pairs: dict[ir.Node, ir.Node]  # from the old graph to the new
    changed: dict[ir.Node, str]  # how, by the old node


def changes_between(old: Sequence[ir.Node], new: Sequence[ir.Node]) -> Changes:
    pairs: dict[ir.Node, ir.Node] = {}
    keys: list[Callable[[ir.Node], Hashable]] = [_both_names, _result_and_operator, name_of, _result_name]
    for key in keys:
        taken = set(pairs.values())
        free = {key(node): node for node in reversed(new) if node not in taken}
        for node in old:
            if node not in pairs and key(node) and (match := free.pop(key(node), None)):
                pairs[node] = match
    judge = _Judge(pairs)
    return Changes(pairs, {node: how for node in old if node in pairs and (how := judge.difference(node))})


def _result_name(node: ir.Node) -> str:
    return name_of(node.outputs[0]) if node.outputs else ""


def _result_and_operator(node: ir.Node) -> tuple[str, str]:
    return _result_name(node), node.op_type


def _both_names(node: ir.Node) -> tuple[str, str]:
    return name_of(node), _result_name(node)


class _Judge:
    def __init__(self, pairs: dict[ir.Node, ir.Node]) -> None:
        self._pairs, self._kept = pairs, set(pairs.values())

    def difference(self, old: ir.Node) -> str:
        new = self._pairs[old]
        if (old.domain, old.op_type) != (new.domain, new.op_type):
            return f"{old.op_type} became {new.op_type}"
        found = [
            f"its attribute '{name}' differs"
            for name in dict.fromkeys([*old.attributes, *new.attributes])
            if not self._same_attribute(old.attributes.get(name), new.attributes.get(name))
        ]
        if len(old.inputs) != len(new.inputs):
            found.append(f"it has {len(new.inputs)} inputs, and had {len(old.inputs)}")
        for before, after in zip(old.inputs, new.inputs, strict=False):
            found += [how] if (how := self._input_difference(before, after)) else []
        return "; ".join(found)

    def _input_difference(self, old: ir.Value | None, new: ir.Value | None) -> str | None:
        if old is None or new is None:
            return None if old is new else "it leaves out other inputs"
        if old.const_value is new.const_value is not None:
            return None
        if (before := held_by(old)) and (after := held_by(new)):
            return None if self._same_constant(before, after) else f"its constant '{new.name}' differs"
        source, now = old.producer(), new.producer()
        if now and now not in self._kept and not held_by(new):
            if is_op(now, "DequantizeLinear") and not is_op(source, "DequantizeLinear"):
                return f"its {'constant' if before else 'input'} '{old.name}' is quantised"
            if before:
                return f"its constant '{old.name}' now comes from the {now.op_type} '{now.name}'"
        # Otherwise, that a source was added or removed is that node's news.
        if (source and source not in self._pairs) or (now and now not in self._kept):
            return None
        same = self._pairs[source] is now and old.index() == new.index() if source else old.name == new.name
        return None if same else f"it reads '{new.name}' for '{old.name}'"

    def _same_attribute(self, old: ir.Attr | None, new: ir.Attr | None) -> bool:
        if old is None or new is None or old.type != new.type:
            return False
        if old.type == ir.AttributeType.TENSOR:
            return old.value is new.value or self._same_constant(recipe_of(old.value), recipe_of(new.value))
        if old.type == ir.AttributeType.GRAPH:
            inner = changes_between(old.as_graph(), new.as_graph())
            return not inner.changed and len(inner.pairs) == len(old.as_graph()) == len(new.as_graph())
        return repr(old.value) == repr(new.value) or bool(np.array_equal(old.value, new.value))

    def _same_constant(self, old: Recipe, new: Recipe) -> bool:
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            return False
        if not (old.readable and new.readable) or (old.stored is not None and old.stored is new.stored):
            return old.readable == new.readable
        if old.dtype.is_string():
            return bool(np.array_equal(old.evaluate(), new.evaluate()))
        if _same_steps(old, new):
            return True
        if old.is_at_hand and new.is_at_hand:
            return old.evaluate().tobytes() == new.evaluate().tobytes()
        # Most that differ do so in a corner, which is quick to read.
        return _checksum(corner(old)) == _checksum(corner(new)) and _checksum(old) == _checksum(new)


def _same_steps(old: Recipe, new: Recipe) -> bool:
    """Whether they are made alike from the very same weights, as two runs of a pass leave them. Nothing is read."""

    def own(step: Recipe) -> dict[str, object]:
        return {key: value for key, value in vars(step).items() if key not in ("operands", "stored")}

    left, seen = [(old, new)], set()
    while left:
        a, b = pair = left.pop()
        if pair in seen or a is b or (a.stored is not None and _place(a) is _place(b) and own(a) == own(b)):
            continue
        if type(a) is not type(b) or not 0 < len(a.operands) == len(b.operands) or own(a) != own(b):
            return False
        seen.add(pair)
        left += zip(a.operands, b.operands, strict=True)
    return True


def _place(recipe: Recipe) -> object:
    return recipe.stored.tensor if isinstance(recipe.stored, InMemory) else recipe.stored


def corner(recipe: Recipe, side: int = _CORNER) -> Recipe:
    for axis, size in enumerate(recipe.shape):
        recipe = recipe.slice(axis, range(most)) if size > (most := side if axis < 2 else 4) else recipe
    return recipe


def _checksum(recipe: Recipe) -> int:
    total = 0
    for chunk in flat_chunks(recipe):
        tell("Comparing weights")
        total = zlib.crc32(chunk.view(np.uint8).data, total)
    return total
