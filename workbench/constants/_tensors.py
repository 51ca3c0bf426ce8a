"""Between recipes and onnx-ir's tensors."""

from __future__ import annotations

import copy

import onnx_ir as ir

from workbench.constants._recipe import SMALL_BYTES, Recipe, Source
from workbench.constants._storage import InMemory, Storage


class RecipeTensor(ir.LazyTensor):
    """A recipe in the place of a tensor."""

    needs_side_file = False

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(lambda: ir.Tensor(recipe.evaluate(), recipe.dtype), recipe.dtype, ir.Shape(recipe.shape))
        self.recipe = recipe


class StoredTensor(RecipeTensor):
    """A weight of the model that is not in memory."""

    def __init__(self, storage: Storage, dtype: ir.DataType, shape: tuple[int, ...]) -> None:
        super().__init__(Source(dtype, tuple(shape), stored=storage))


def recipe_of(tensor: ir.TensorProtocol, name: str | None = None) -> Recipe:
    """`name` is that of the value that holds the tensor."""
    if type(tensor) is StoredTensor:  # isinstance is slow on a protocol's classes, and passes ask this often
        return Source(tensor.recipe.dtype, tensor.recipe.shape, stored=tensor.recipe.stored, name=name)
    if type(tensor) is not ir.Tensor and isinstance(tensor, RecipeTensor):
        return tensor.recipe
    return Source(tensor.dtype, tuple(tensor.shape.numpy()), stored=InMemory(tensor), name=name)


def is_readable(tensor: ir.TensorProtocol | None) -> bool:
    return not isinstance(tensor, RecipeTensor) or tensor.recipe.readable


def twin_of(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The same values, under a name of its own. onnx-ir renames an initializer's tensor, which models may share."""
    if tensor.dtype.is_string():
        twin: ir.TensorProtocol = ir.StringTensor(tensor.numpy(), shape=ir.Shape(tensor.shape.numpy()))
    elif isinstance(tensor, ir.LazyTensor):
        twin = copy.copy(tensor)
    elif tensor.nbytes <= SMALL_BYTES:
        twin = ir.Tensor(tensor.numpy(), tensor.dtype)
    else:
        twin = StoredTensor(InMemory(tensor), tensor.dtype, tuple(tensor.shape.numpy()))
    return labelled_as(tensor, twin)


def labelled_as(original: ir.TensorProtocol, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """`tensor`, which is new, with the name and the notes of the one that it stands for."""
    tensor.name, tensor.doc_string = original.name, original.doc_string
    tensor.metadata_props.update(original.metadata_props)
    return tensor
