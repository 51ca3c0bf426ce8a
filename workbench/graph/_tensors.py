"""All the tensors of a model: initializers and attributes, in subgraphs and functions too."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Iterator, MutableMapping

import onnx_ir as ir

from workbench.constants._recipe import SMALL_BYTES, Recipe
from workbench.constants._tensors import labelled_as, recipe_of
from workbench.graph._nodes import subgraphs

Place = tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], None]]  # a tensor, and how to put another there


def bodies(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def tensors_of(model: ir.Model) -> list[ir.TensorProtocol]:
    return [tensor for tensor, _ in _places(model)]


def replace_tensors(model: ir.Model, replacement: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    for tensor, put in _places(model):
        if (new := replacement(tensor)) is not tensor:
            put(new)


def is_large(tensor: ir.TensorProtocol) -> bool:
    """Small tensors stay in the graph, because shape inference reads them and cannot read a side file."""
    return not tensor.dtype.is_string() and tensor.nbytes > SMALL_BYTES


def reference_to(tensor: ir.TensorProtocol, location: str, offset: int | None = None) -> ir.TensorProtocol:
    """Stands for the tensor, and says where its values are."""
    length, shape = None if offset is None else tensor.nbytes, ir.Shape(tensor.shape.numpy())
    return labelled_as(tensor, ir.ExternalTensor(location, offset, length, tensor.dtype, shape=shape, name=""))


def hollow_out(model: ir.Model, chosen: Callable[[ir.TensorProtocol], bool]) -> tuple[str, dict[str, Recipe]]:
    """Turn tensors into references, so that the model can be serialised without reading them.

    Gives what all their locations start with, which nothing else in the model contains, and each one's recipe.
    """
    marker, recipes = uuid.uuid4().hex, dict[str, Recipe]()

    def marked(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not chosen(tensor):
            return tensor
        recipes[location := f"{marker}{len(recipes)}"] = recipe_of(tensor)
        return reference_to(tensor, location)

    replace_tensors(model, marked)
    return marker, recipes


def _places(model: ir.Model) -> Iterator[Place]:
    for function in model.functions.values():
        yield from _in_attributes(function.attributes)  # their defaults
    for body in bodies(model):
        graphs = [body]
        for graph in graphs:
            for value in graph.initializers.values():
                if value.const_value is not None:
                    yield value.const_value, functools.partial(setattr, value, "const_value")
            for node in graph:
                graphs.extend(subgraphs(node))
                yield from _in_attributes(node.attributes)


def _in_attributes(attributes: MutableMapping[str, ir.Attr]) -> Iterator[Place]:
    def put(name: str, index: int | None, tensor: ir.TensorProtocol) -> None:
        old = attributes[name]
        value = tensor if index is None else (*old.value[:index], tensor, *old.value[index + 1 :])
        attributes[name] = ir.Attr(name, old.type, value, doc_string=old.doc_string)

    for name, attribute in list(attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.value is not None:
            yield attribute.value, functools.partial(put, name, None)
        elif attribute.type == ir.AttributeType.TENSORS:
            yield from ((each, functools.partial(put, name, at)) for at, each in enumerate(attribute.value or ()))
