"""Taking the weights out of a model, and finding them again in another one."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from workbench._errors import WorkbenchError, listed
from workbench.constants._constant import type_of
from workbench.constants._recipe import Recipe
from workbench.constants._storage import Elided
from workbench.constants._tensors import StoredTensor, is_readable, recipe_of
from workbench.graph._deciding import deciding_constants
from workbench.graph._model import Model, check_model
from workbench.graph._names import name_everything
from workbench.graph._nodes import constant, is_op, name_of, values_of
from workbench.graph._tensors import replace_tensors

Weights = Mapping[str, Recipe]  # by name, unread

# What was built into the code, by the name of a value: the node that computes it, or the numbers that it holds.
Facts = Mapping[str, str]

_LONGEST_FACT = 200
_SAME_STEPS = "Optimising and pruning fold and rename weights, so compile a model that went through the same calls."


def flattened(model: Model) -> ir.Model:
    """A copy with its functions inlined, and a name of its own for every value."""
    check_model(model)
    copy = model.to_ir()
    if copy.functions:
        with contextlib.suppress(ValueError, ir.passes.PassError):  # the calls that stay go to ONNX Runtime
            copy = InlinePass()(copy.clone()).model
    name_everything(copy)
    return copy


def take_weights_out(model: ir.Model) -> tuple[Weights, Facts]:
    """Elide every weight, in place. What stays is copied, so that nothing keeps the model's memory or its files."""
    deciding, facts, weights = deciding_constants(model.graph), dict(_node_facts(model)), {}
    for value, recipe in _constants(model):
        if value in deciding or recipe.dtype.is_string():
            facts[name_of(value)] = _describe_values(recipe)
        else:
            weights[name_of(value)] = recipe
            tensor = StoredTensor(Elided(name_of(value)), recipe.dtype, recipe.shape)
            if node := value.producer():
                node.attributes.clear()
                node.attributes["value"] = ir.AttrTensor("value", tensor)
            if node is None or value.const_value is not None:
                value.const_value = tensor
    replace_tensors(model, lambda tensor: copied(tensor) if is_readable(tensor) else tensor)
    return weights, facts


def find_weights(model: Model, wanted: Weights, facts: Facts) -> Weights:
    """The `wanted` weights of `model`, unread, after checking that the compiled code is right for it."""
    copy = flattened(model)
    found = {name_of(value): recipe for value, recipe in _constants(copy)}

    def refuse(why: str) -> WorkbenchError:
        return WorkbenchError(f"Cannot collect constants from '{model._label}': {why}")

    if missing := [name for name in wanted if name not in found]:
        raise refuse(f"it has no weight {listed(missing, 5)}. {_SAME_STEPS}")
    for name, expected in wanted.items():
        if (found[name].dtype, found[name].shape) != (expected.dtype, expected.shape):
            raise refuse(f"'{name}' is {type_of(found[name])}, and the code was compiled for {type_of(expected)}.")

    nodes = dict(_node_facts(copy))
    for name, fact in facts.items():
        # A weight where a node was is told by its type: its values are nothing to go by, and are not read.
        actual = nodes.get(name) or (name in found and _describe_constant(found[name], fact))
        if actual and actual != fact:
            raise refuse(f"'{name}' is {actual}, where the code has {fact} built in. Compile this model itself.")
    return {name: found[name] for name in wanted}


def copied(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.StringTensor):
        return ir.StringTensor(list(tensor.string_data()), shape=tensor.shape)
    return ir.Tensor(np.array(recipe_of(tensor).evaluate()), tensor.dtype)


def _constants(model: ir.Model) -> Iterator[tuple[ir.Value, Recipe]]:
    """With the defaults of the model's optional inputs."""
    for graph in model.graphs():
        for value in values_of(graph):
            if recipe := constant(value):
                yield value, recipe
            elif value.const_value is not None and graph is model.graph:
                yield value, recipe_of(value.const_value, value.name)


def _node_facts(model: ir.Model) -> Iterator[tuple[str, str]]:
    for node in model.graph.all_nodes():
        results = [name_of(value) for value in node.outputs if value.name]
        if results and not (is_op(node, "Constant") and constant(node.outputs[0])):
            yield results[0], _describe_node(node)
    for function in model.functions.values():  # one that could not be inlined is code, its constants included
        yield f"{function.domain}.{function.name}", _shortened(" ".join(map(_describe_node, function.all_nodes())))


def _describe_node(node: ir.Node) -> str:
    given = ", ".join(f"{name}={_describe_attribute(each)}" for name, each in sorted(node.attributes.items()))
    operands = ", ".join("" if value is None else name_of(value) for value in node.inputs)
    return _shortened(f"{node.domain}{'.' * bool(node.domain)}{node.op_type}{f'<{given}>' * bool(given)}({operands})")


def _describe_attribute(attribute: ir.Attr) -> str:
    kinds = ir.AttributeType
    if attribute.is_ref():
        return f"@{attribute.ref_attr_name}"
    if attribute.type == kinds.TENSOR:
        return _describe_values(recipe_of(attribute.value))
    if attribute.type == kinds.GRAPH:  # its nodes have facts of their own
        return f"graph({', '.join(map(name_of, attribute.value.outputs))})"
    if attribute.type in (kinds.FLOAT, kinds.FLOATS):  # as a file holds them
        return _listing(np.asarray(attribute.value, np.float32).tolist())
    plain = (kinds.INT, kinds.INTS, kinds.STRING, kinds.STRINGS)
    return _listing(attribute.value) if attribute.type in plain else attribute.type.name.lower()


def _describe_constant(recipe: Recipe, expected: str) -> str:
    return _describe_values(recipe) if expected.startswith(f"{type_of(recipe)} ") else f"a constant, {type_of(recipe)}"


def _describe_values(recipe: Recipe) -> str:
    return _shortened(f"{type_of(recipe)} {_listing(recipe.evaluate().ravel().tolist())}")


def _listing(content: Any) -> str:
    """Saved functions hold these words, so they must not depend on how some library prints its types."""
    if isinstance(content, list | tuple):
        return f"[{', '.join(map(_listing, content))}]"
    if isinstance(content, bytes):
        return content.decode(errors="backslashreplace")
    return str(int(content) if isinstance(content, int | np.integer) else content)


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_FACT:
        return text
    return f"{text[: _LONGEST_FACT // 2]}... ({hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]})"
