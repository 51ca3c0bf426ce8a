from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from workbench._arithmetic import ceil_div
from workbench.constants._recipe import literal
from workbench.graph._model import Model, Result, check_model
from workbench.graph._nodes import attributes, constant, dims_of, is_op, name_of, operand, required, static_shape
from workbench.graph._quantisation import NIBBLES
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten, run_passes
from workbench.passes._editor import Editor
from workbench.passes._permuting import set_argument
from workbench.passes._products import flags_of, is_product
from workbench.passes.rules._dead_nodes import DEAD_NODES
from workbench.passes.rules._tiles import LIMIT, TileChoice, TileReport, Tiles, checked_tiles, choose_tile

Amounts = Mapping[int, int]  # of padding at the high end, by axis from the last


@dataclass(frozen=True)
class LegaliseTiles:
    """Pad matrix products to sizes that tensor cores take.

    It applies to float16 and quantised products, and slices each result back to its original size.

    Declines padding that would multiply the work by more than `limit`, sizes that are not static, and opsets before 13.
    """

    limit: float = LIMIT
    tiles: Tiles | None = None
    choices: dict[str, TileChoice] | None = field(default=None, compare=False)  # gets the first choice for each product

    def __call__(self, node: ir.Node, editor: Editor) -> Outcome:
        if not is_product(node) and not is_op(node, "MatMulInteger"):
            return None
        choice = choose_tile(_type_of(node), _sizes(node), limit=self.limit, tiles=self.tiles)
        if any(choice.padding) and not choice.refusal:
            choice = replace(choice, refusal=_obstacle(node, choice, editor))
        if self.choices is not None:
            self.choices.setdefault(name_of(node), choice)
        if choice.refusal:
            return Declined(choice.refusal)
        if not any(choice.padding):
            return None
        _pad_product(node, choice, editor)
        return Rewritten(f"padded by {choice.padding} for tiles of {choice.tile}: {choice.work:.2f}x the work")


def _legalising(limit: float = LIMIT) -> Pass:
    checked_tiles(limit, None)
    return Pass("legalise-tiles", LegaliseTiles(limit), stage=1, options={"limit": limit}, configure=_legalising)


LEGALISE_TILES = _legalising()


def legalise_tiles(model: Model, *, limit: float = LIMIT, tiles: Tiles | None = None) -> Result[TileReport]:
    """The pass "legalise-tiles", with the options of `choose_tile`, and a report of each product's choice."""
    check_model(model)
    checked_tiles(limit, tiles)
    copy, choices = model.to_ir(), dict[str, TileChoice]()
    run_passes(copy, [replace(LEGALISE_TILES, rule=LegaliseTiles(limit, tiles, choices), stage=0), DEAD_NODES])
    return Result(Model(copy, model._label), TileReport(limit, choices))


def _numbers(value: ir.Value) -> ir.Value:
    source = value.producer()
    return required(source, 0) if source and is_op(source, "DequantizeLinear") else value


def _type_of(node: ir.Node) -> str:
    """The wider of its operands' types, since the other is widened to that."""
    types = [_numbers(required(node, at)).dtype for at in (1, 0)]
    if not all(types):
        return "an unknown type"
    return max(filter(None, types), key=lambda dtype: dtype.bitwidth).numpy().name


def _sizes(node: ir.Node) -> list[int | None]:
    shapes = [dims_of(value) for value in node.inputs[:2]]
    if any(shape is None or len(shape) < 2 for shape in shapes):
        return [None] * 3
    (m, k), (_, n) = (
        (shape or ())[-2:][:: -1 if flag else 1] for shape, flag in zip(shapes, flags_of(node), strict=True)
    )
    return [m, k, n]


def _obstacle(node: ir.Node, choice: TileChoice, editor: Editor) -> str | None:
    if editor.opset < 13:
        return "it needs opset 13"
    left = required(node, 0).producer()
    holder = node if is_op(node, "MatMulInteger") else left if is_op(left, "DequantizeLinear") else None
    if holder and (zero := operand(holder, 2)) and static_shape(zero) not in ((), (1,)):
        return "its left operand has more than one zero point, so no one number pads it with zeros"
    sources = [value.producer() for value in node.inputs[:2] if value]
    parameters = [value for each in sources if each and is_op(each, "DequantizeLinear") for value in each.inputs[1:]]
    if any(value and static_shape(value) is None for value in (*node.inputs[2:], *parameters)):
        return "the shape of its bias, a scale or a zero point is not static"
    for value in map(_numbers, filter(None, node.inputs[:2])):
        if value.dtype in NIBBLES and not constant(value) and not is_op(value.producer(), "QuantizeLinear"):
            return f"runtimes cannot pad '{value.name}', which has 4 bits"
    return None


def _pad_product(node: ir.Node, choice: TileChoice, editor: Editor) -> None:
    """Along K it is enough that the left operand gets real zeros. What the other rows and columns get is cut off."""
    m, k, n = choice.padding
    for position, (more, flag) in enumerate(zip(([m, k], [k, n]), flags_of(node), strict=True)):
        fill = operand(node, 2) if is_op(node, "MatMulInteger") and position == 0 else None
        along = dict(zip((-1, -2) if flag else (-2, -1), more, strict=True))
        editor.set_input(node, position, _padded(required(node, position), along, fill, node, editor))
    position = 3 if is_op(node, "MatMulInteger") else 2  # a zero point for each column, or a bias
    if other := operand(node, position):
        sizes = dict(zip((-1, -2), reversed(static_shape(other) or ()), strict=False))
        amounts = {axis: count for axis, count in ((-2, m), (-1, n)) if sizes.get(axis, 1) > 1}
        editor.set_input(node, position, _padded(other, amounts, None, node, editor))
    if m or n:
        whole = node.outputs[0]
        cut = editor.add_after(whole, "padded", "Slice", {}).producer()
        assert cut is not None
        whole.shape = _grown(whole, {-2: m, -1: n})
        for at, (name, bounds) in enumerate([("starts", [0, 0]), ("ends", choice.shape[::2]), ("axes", [-2, -1])], 1):
            set_argument(cut, name, at, bounds, editor)


def _padded(
    value: ir.Value, amounts: Amounts, fill: ir.Value | int | None, before: ir.Node, editor: Editor
) -> ir.Value:
    """The padding goes in before any quantising, so that the product still sees integers."""
    if not any(amounts.values()):
        return value
    assert value.shape is not None
    rank, source, name = len(value.shape), value.producer(), f"{value.name}.padded"
    after = [amounts.get(axis - rank, 0) for axis in range(rank)]
    number = constant(fill) if isinstance(fill, ir.Value) else literal(fill or 0, np.int64)
    if (recipe := constant(value)) and number:
        array = np.full(np.add(recipe.shape, after), number.evaluate().item()).astype(recipe.dtype.numpy())
        array[tuple(map(slice, recipe.shape))] = recipe.evaluate()
        return editor.add_constant(before, name, ir.Tensor(array, recipe.dtype))
    if source and (is_op(source, "DequantizeLinear") or (is_op(source, "QuantizeLinear") and value.dtype in NIBBLES)):
        result = editor.add_node(
            before, name, source.op_type, _padded_inputs(source, amounts, before, editor), attributes(source)
        )
    else:
        assert value.dtype is not None
        fill = (
            editor.add_constant(before, f"{name}.fill", literal(fill, value.dtype.numpy()))
            if isinstance(fill, int)
            else fill
        )
        pads = editor.add_constant(before, f"{name}.pads", literal([0] * rank + after, np.int64))
        result = editor.add_node(before, name, "Pad", [value, pads, *[fill] * bool(fill)], {})
    result.type, result.shape = value.type, _grown(value, amounts)
    return result


def _padded_inputs(source: ir.Node, amounts: Amounts, before: ir.Node, editor: Editor) -> list[ir.Value]:
    x, *parameters = filter(None, source.inputs)
    shape, dims = static_shape(parameters[0]) or (), dims_of(x) or ()
    axis, block = (
        source.attributes.get_int("axis", 1) % len(dims) - len(dims),
        source.attributes.get_int("block_size", 0),
    )
    own: dict[int, int] = {}
    if block:
        own = {**amounts, axis: ceil_div((dims[axis] or 0) + amounts.get(axis, 0), block) - shape[axis]}
    elif shape and (shape != (1,) or dims[axis] == 1):
        own = {-1: amounts.get(axis, 0)}
    padded = [_padded(value, own, fill, before, editor) for value, fill in zip(parameters, (1, 0), strict=False)]
    zero = operand(source, 2) if is_op(source, "DequantizeLinear") and shape in ((), (1,)) else None
    return [_padded(x, amounts, zero, before, editor), *padded]


def _grown(value: ir.Value, amounts: Amounts) -> ir.Shape | None:
    if value.shape is None:
        return None
    dims = enumerate(value.shape, -len(value.shape))
    return ir.Shape([size + amounts.get(axis, 0) if isinstance(size, int) else size for axis, size in dims])
