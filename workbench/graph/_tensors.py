"""All the tensors of a model: initializers and attributes, in subgraphs and functions too."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator

import onnx_ir as ir

from workbench.constants._recipe import SMALL_BYTES, Recipe
from workbench.constants._tensors import labelled_as, recipe_of
from workbench.graph._nodes import subgraphs

Tensor = ir.TensorProtocol


def bodies(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def tensors_of(model: ir.Model) -> list[Tensor]:
    return [tensor for _, tensor in _holders(model)]


def replace_tensors(model: ir.Model, replacement: Callable[[Tensor], Tensor]) -> None:
    for holder, tensor in _holders(model):
        if (new := replacement(tensor)) is tensor:
            continue
        if isinstance(holder, ir.Value):
            holder.const_value = new
        else:
            node, name = holder
            node.attributes[name] = ir.AttrTensor(name, new, doc_string=node.attributes[name].doc_string)


def is_large(tensor: Tensor) -> bool:
    """Small tensors stay in the graph, because shape inference reads them and cannot read a side file."""
    return not tensor.dtype.is_string() and tensor.nbytes > SMALL_BYTES


def reference_to(tensor: Tensor, location: str, offset: int | None = None) -> Tensor:
    """Stands for the tensor, and says where its values are."""
    length, shape = None if offset is None else tensor.nbytes, ir.Shape(tensor.shape.numpy())
    return labelled_as(tensor, ir.ExternalTensor(location, offset, length, tensor.dtype, shape=shape, name=""))


def hollow_out(model: ir.Model, chosen: Callable[[Tensor], bool]) -> tuple[str, dict[str, Recipe]]:
    """Turn tensors into references, so that the model can be serialised without reading them.

    Gives what all their locations start with, which nothing else in the model contains, and each one's recipe.
    """
    marker, recipes = uuid.uuid4().hex, dict[str, Recipe]()

    def marked(tensor: Tensor) -> Tensor:
        if not chosen(tensor):
            return tensor
        recipes[location := f"{marker}{len(recipes)}"] = recipe_of(tensor)
        return reference_to(tensor, location)

    replace_tensors(model, marked)
    return marker, recipes


def _holders(model: ir.Model) -> Iterator[tuple[ir.Value | tuple[ir.Node, str], Tensor]]:
    for body in bodies(model):
        graphs = [body]
        for graph in graphs:
            for value in graph.initializers.values():
                if value.const_value is not None:
                    yield value, value.const_value
            for node in graph:
                graphs.extend(subgraphs(node))
                for name, attribute in list(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        yield (node, name), attribute.value
