"""What a graph computes from its inputs and weights, so that another model can be held against compiled code.

A value's digest covers its operator, its attributes and the digests of its operands. So the names of intermediate
values, the order of nodes and nodes that no output needs make no difference. Saved functions hold these digests: how
they are made is part of that format, and must not depend on how some library prints its types.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench.constants._constant import type_of
from workbench.constants._recipe import Recipe
from workbench.constants._tensors import recipe_of
from workbench.graph._deciding import may_decide
from workbench.graph._nodes import held_by, name_of, subgraphs

_MOST_WORDS = 200  # characters


@dataclass(frozen=True)
class Fingerprint:
    weights: Collection[str]  # the constants that count by name and type, and not by their values
    outputs: Collection[str]
    values: Mapping[str, tuple[str, str]]  # by name, operands first: the digest, and the last step in words
    read: Mapping[str, str] = field(default_factory=dict)  # a digest of each weight that a user's pass has read

    def difference(self, model: ir.Model) -> str | None:
        """Where `model` first departs from this graph, if any output does."""
        theirs = fingerprint(model, self.weights).values
        differing = [name for name in self.outputs if name not in theirs or theirs[name][0] != self.values[name][0]]
        if not differing:
            return None
        digests = {digest for digest, _ in theirs.values()}
        name = next((name for name, (digest, _) in self.values.items() if digest not in digests), differing[0])
        if name in theirs and theirs[name][1] == self.values[name][1]:
            return f"'{name}' is {theirs[name][1]} in both, but with other operands, attributes or subgraphs"
        found = f"'{name}' is {theirs[name][1]}" if name in theirs else f"it has no '{name}'"
        return f"{found}, where the code has {self.values[name][1]} built in"


def fingerprint(model: ir.Model, weights: Collection[str]) -> Fingerprint:
    """The names in `model` must be unique."""
    values: dict[str, tuple[str, str]] = {}
    functions = _digest(sorted(map(_function_words, model.functions.values())))  # those that could not be inlined

    def note(value: ir.Value, words: str, *more: Any) -> None:
        values[name_of(value)] = _digest(more or words), words[:_MOST_WORDS]

    def digests_of(given: Collection[ir.Value | None]) -> list[str | None]:
        return [values[value.name][0] if value is not None and value.name else None for value in given]

    def visit(graph: ir.Graph, depth: int) -> list[str | None]:
        for position, value in enumerate(graph.inputs):
            note(value, f"input {position} of a subgraph at depth {depth}" if depth else f"the input '{value.name}'")
        for value in graph.initializers.values():
            note(value, _constant_words(value, weights))
        for node in graph:
            if node.outputs and held_by(node.outputs[0]):
                note(node.outputs[0], _constant_words(node.outputs[0], weights))
                continue
            operator, opset = _operator_words(node), model.opset_imports.get(node.domain)
            whole = operator, opset, digests_of(node.inputs), [visit(each, depth + 1) for each in subgraphs(node)]
            for position, value in enumerate(node.outputs):
                result = f"result {position} of " * (len(node.outputs) > 1)
                words = f"{result}{operator[: _MOST_WORDS // 2]}({_names(node.inputs)}) of opset {opset}"
                note(value, words, whole, position, len(node.outputs), node.domain and functions)
        return digests_of(graph.outputs)

    visit(model.graph, 0)
    return Fingerprint(weights, [name_of(value) for value in model.graph.outputs], values)


def _constant_words(value: ir.Value, weights: Collection[str]) -> str:
    recipe = held_by(value)
    assert recipe is not None
    if value.name not in weights and (may_decide(recipe) or recipe.dtype.is_string()):
        return _values_in_words(recipe)
    return f"the weight '{value.name}', {type_of(recipe)}"


def _operator_words(node: ir.Node) -> str:
    given = ", ".join(_attributes_in_words(node.attributes))
    return ".".join(filter(None, (node.domain, node.op_type, node.overload))) + f"<{given}>" * bool(given)


def _function_words(function: ir.Function) -> list[str]:
    nodes = [f"{_names(n.outputs)} = {_operator_words(n)}({_names(n.inputs)})" for n in function.all_nodes()]
    interface = [_names(function.inputs), _names(function.outputs), *_attributes_in_words(function.attributes)]
    return [*function.identifier(), *interface, *nodes]


def _attributes_in_words(attributes: Mapping[str, ir.Attr]) -> Iterator[str]:
    kinds = ir.AttributeType
    for name, attribute in sorted(attributes.items()):
        if attribute.is_ref():
            yield f"{name}=@{attribute.ref_attr_name}"
        elif attribute.type == kinds.TENSOR:
            yield f"{name}={_values_in_words(recipe_of(attribute.value))}"
        elif attribute.type in (kinds.FLOAT, kinds.FLOATS):  # as a file holds them
            yield f"{name}={_plain(np.asarray(attribute.value, np.float32).tolist())}"
        elif attribute.type in (kinds.INT, kinds.INTS, kinds.STRING, kinds.STRINGS):
            yield f"{name}={_plain(attribute.value)}"
        else:
            yield name


def _values_in_words(recipe: Recipe) -> str:
    kind = f"string{list(recipe.shape)}" if recipe.dtype.is_string() else type_of(recipe)
    return f"{kind} {_plain(recipe.evaluate().ravel().tolist())}"


def _plain(content: Any) -> str:
    def convert(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.decode(errors="backslashreplace")
        return item.item() if isinstance(item, np.generic) else str(item)

    return json.dumps(content, default=convert)


def _names(values: Collection[ir.Value | None]) -> str:
    return ", ".join("" if value is None else name_of(value) for value in values)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]
