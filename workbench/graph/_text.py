"""ONNX's text syntax. A constant prints the same whether it is dense, lazy or stickified."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.constants._recipe import Recipe
from workbench.constants._stream import flat_chunks
from workbench.graph._dim_order import move_orders_to_model
from workbench.graph._limits import check_text_nesting
from workbench.graph._serialize import serialize
from workbench.graph._tensors import hollow_out, tensors_of

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext")
ELIDED = "<elided>"  # in the place of a side file's name
_BLOCK = 2**16  # elements printed at a time


def parse_text(data: bytes) -> onnx.ModelProto:
    try:
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        check_text_nesting(text := data.decode(encoding))
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, ValueError, IndexError, RuntimeError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        if len(detail) > 600:  # it quotes the line, which may hold a whole weight
            detail = f"{detail[:300]} ... {detail[-300:]}"
        raise WorkbenchError(f"it is not valid ONNX text. {detail}") from error


def text_of(model: ir.Model, elide_above: int | None) -> Iterator[str]:
    """The text in pieces, so that no weight is ever whole in memory. Changes `model`.

    ONNX's printer writes the graph. It leaves out the values of some types, so all values are printed here.
    """
    move_orders_to_model(model)
    marker, recipes = hollow_out(model, lambda tensor: not tensor.dtype.is_string())
    for tensor in tensors_of(model):
        if isinstance(tensor, ir.ExternalTensor):
            tensor.name = ""  # the parser fails on an attribute's that is in quotes, and an initializer's comes back
    try:
        skeleton = onnx.printer.to_text(serialize(model))
    except UnicodeDecodeError as error:
        raise WorkbenchError("The model has a string that is not UTF-8, so it has no text form.") from error
    for position, part in enumerate(re.split(rf'\["location": "({marker}\d+)"\]', f"{skeleton}\n")):
        if position % 2 == 0:
            yield part
        elif elide_above is not None and recipes[part].nbytes > elide_above:
            yield f'["location": "{ELIDED}"]'
        else:
            yield from _values(recipes[part])


def _values(recipe: Recipe) -> Iterator[str]:
    yield "{"
    blocks = (flat[start : start + _BLOCK] for flat in flat_chunks(recipe) for start in range(0, len(flat), _BLOCK))
    for position, block in enumerate(blocks):
        # NumPy prints the shortest digits that read back as the same number.
        yield "," * bool(position) + ",".join(_as_parsed(block, recipe.dtype).astype(str).tolist())
    yield "}"


def _as_parsed(block: np.ndarray, dtype: ir.DataType) -> np.ndarray:
    """The parser wants narrow floats as their bits, and types of 2 and 4 bits packed into bytes."""
    if dtype.bitwidth in (2, 4):
        return np.frombuffer(ir.Tensor(block, dtype).tobytes(), np.uint8)
    if dtype == ir.DataType.BOOL or (dtype.is_floating_point() and dtype.bitwidth < 32):
        return block.view(f"u{block.itemsize}")
    return block.view(block.real.dtype)
