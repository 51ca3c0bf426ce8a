"""Taking the weights out of a model, and finding them again in another one."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from workbench._errors import WorkbenchError, listed
from workbench.constants._constant import type_of
from workbench.constants._recipe import Recipe
from workbench.constants._tensors import StoredTensor, is_readable, recipe_of
from workbench.graph._deciding import deciding_constants
from workbench.graph._model import Model, check_model
from workbench.graph._names import name_everything
from workbench.graph._nodes import held_by, name_of, values_of
from workbench.graph._opset import with_opset
from workbench.graph._portable import CAST, COPY, DOMAIN, check_axes, define_operators, is_portable
from workbench.graph._shapes import infer_shapes
from workbench.graph._tensors import replace_tensors
from workbench.passes._editor import Editor
from workbench.passes.fused._expand import opset_to_expand
from workbench.passes.layout._channels_last import to_standard_operator
from workbench.runtime._fingerprint import Fingerprint, fingerprint
from workbench.runtime._loan import Withheld, digest_of_values

Weights = Mapping[str, Recipe]  # by name, unread

_SAME_STEPS = "Optimising and pruning fold and rename weights, so compile a model that went through the same calls."


def flattened(model: Model) -> ir.Model:
    """A copy with its functions inlined, and a name of its own for every value."""
    check_model(model)
    copy = model.to_ir()
    if any(map(is_portable, copy.graph.all_nodes())):  # inlined like the others, they would lose their names and notes
        _to_standard_operators(copy)
    if any(domain != DOMAIN for domain, *_ in copy.functions):  # ours are now only the sparse operators
        with contextlib.suppress(ValueError, ir.passes.PassError):  # the calls that stay go to ONNX Runtime
            copy = InlinePass(lambda function: function.domain != DOMAIN)(copy.clone()).model
    name_everything(copy)
    return copy


def take_weights_out(model: ir.Model) -> tuple[Weights, Fingerprint]:
    """Elide every weight, in place. What stays is copied, so that nothing keeps the model's memory or its files.

    What is left is ready for the passes, at an opset that its fused operators can be written out in.
    """
    deciding, weights = deciding_constants(model.graph), {}
    for value, recipe in constants_of(model):
        if value not in deciding and not recipe.dtype.is_string():
            weights[name_of(value)] = recipe
            tensor = StoredTensor(Withheld(name_of(value)), recipe.dtype, recipe.shape)
            if node := value.producer():
                node.attributes.clear()
                node.attributes["value"] = ir.AttrTensor("value", tensor)
            if node is None or value.const_value is not None:
                value.const_value = tensor
    replace_tensors(model, lambda tensor: _copied(tensor) if is_readable(tensor) else tensor)
    given = fingerprint(model, dict.fromkeys(weights))
    _raise_opset(model)  # only now: models are held against the graph as it was given
    return weights, given


def find_weights(model: Model, wanted: Weights, compiled: Fingerprint) -> Weights:
    """The `wanted` weights of `model`, unread, after checking that the compiled code is right for it."""
    copy = flattened(model)
    found = {name_of(value): recipe for value, recipe in constants_of(copy)}

    def refuse(why: str) -> WorkbenchError:
        return WorkbenchError(f"Cannot collect constants from '{model._label}': {why}")

    if missing := [name for name in wanted if name not in found]:
        raise refuse(f"it has no weight {listed(missing, 5)}. {_SAME_STEPS}")
    for name, expected in wanted.items():
        if (found[name].dtype, found[name].shape) != (expected.dtype, expected.shape):
            raise refuse(f"'{name}' is {type_of(found[name])}, and the code was compiled for {type_of(expected)}.")
    if difference := compiled.difference(copy):
        raise refuse(f"its graph is not the one that was compiled: {difference}. Compile this model itself.")
    for name, digest in compiled.read.items():
        if name not in found or digest_of_values(found[name]) != digest:
            raise refuse(
                f"a pass of your own read '{name}', so its old values are part of the code. Compile this model itself. "
                "To swap such weights, run that pass on each model with wb.optimize, and compile without it."
            )
    return {name: found[name] for name in wanted}


def constants_of(model: ir.Model) -> list[tuple[ir.Value, Recipe]]:
    """In subgraphs too, and with the defaults of optional inputs."""
    return [(value, recipe) for graph in model.graphs() for value in values_of(graph) if (recipe := held_by(value))]


def _raise_opset(model: ir.Model) -> None:
    with contextlib.suppress(WorkbenchError):  # then they go to ONNX Runtime
        raised = with_opset(model, opset_to_expand(model))
        model.graph, model.ir_version = raised.graph, raised.ir_version


def _copied(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.StringTensor):
        return ir.StringTensor(list(tensor.string_data()), shape=tensor.shape)
    return ir.Tensor(np.array(recipe_of(tensor).evaluate()), tensor.dtype)


def _to_standard_operators(model: ir.Model) -> None:
    if any(is_portable(node, COPY, CAST) for node in model.graph):  # the last chance to check their dim orders
        infer_shapes(probe := model.clone())
        for node in probe.graph:
            check_axes(node, with_ranks=True)
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        to_standard_operator(node, editor)
    define_operators(model)
