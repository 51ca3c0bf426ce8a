"""Recipes as plain data, for a saved function. docs/formats.md describes the steps."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from workbench.constants._general import Evaluated, GeneralOperator
from workbench.constants._lazy_operators import checked_elementwise
from workbench.constants._recipe import Concat, Elementwise, Expand, Recipe, Reshape, Slice, Source, Transpose, concat
from workbench.constants._storage import Elided, InMemory
from workbench.lower._places import Slot

Step = dict[str, Any]


def encode(recipes: Mapping[str, Recipe]) -> tuple[list[Step], dict[str, int]]:
    """The steps, each after its operands, and the number of the last step of each recipe."""
    numbers: dict[Recipe, int] = {}
    steps: list[Step] = []
    for recipe in recipes.values():
        for step in recipe.walk(stop=numbers.__contains__):
            if step not in numbers:
                numbers[step] = len(steps)
                operands = [numbers[operand] for operand in step.operands]
                steps.append({**_encoded(step), "of": operands, "type": int(step.dtype), "shape": list(step.shape)})
    return steps, {name: numbers[recipe] for name, recipe in recipes.items()}


def decode(steps: Sequence[Step]) -> list[Recipe]:
    """Each step is built as a pass would build it, so one that does not fit its operands raises ValueError."""
    recipes: list[Recipe] = []
    for step in steps:
        dtype, shape = ir.DataType(step["type"]), tuple(whole_numbers(step["shape"]))
        recipe = _decoded(step, [recipes[number] for number in whole_numbers(step["of"])], dtype, shape)
        if recipe is None or (recipe.dtype, recipe.shape) != (dtype, shape):
            raise ValueError(f"step {len(recipes)} does not give what it claims to")
        recipes.append(recipe)
    return recipes


class Identities:
    """Gives recipes one number if they take the same steps from the same weights."""

    def __init__(self) -> None:
        self._numbers: dict[Recipe, int] = {}
        self._known: dict[str, int] = {}

    def __call__(self, recipe: Recipe) -> int:
        for step in recipe.walk(stop=self._numbers.__contains__):
            if step not in self._numbers:
                words = repr((_encoded(step), [self._numbers[each] for each in step.operands], step.dtype, step.shape))
                self._numbers[step] = self._known.setdefault(words, len(self._known))
        return self._numbers[recipe]


def whole_numbers(given: Any) -> list[int]:
    if not isinstance(given, list) or not all(type(number) is int and number >= 0 for number in given):
        raise ValueError(f"{given!r:.60} is not a list of whole numbers")
    return given


def _encoded(step: Recipe) -> Step:
    match step:
        case Source(stored=Elided(name=name)):
            return {"step": "weight", "name": name}
        case Source():
            return {"step": "literal", "bytes": _text(Slot("", step.dtype, step.shape).to_raw(step.evaluate()).data)}
        case Elementwise():
            return {"step": "elementwise", "operator": step.op_type, "attributes": dict(step.attributes)}
        case Expand():
            return {"step": "expand"}
        case Reshape():
            return {"step": "reshape"}
        case Transpose():
            return {"step": "transpose", "perm": list(step.perm)}
        case Slice():
            return {"step": "slice", "axis": step.axis, "start": step.taken.start, "stride": step.taken.step}
        case Concat():
            return {"step": "concat", "axis": step.axis}
        case Evaluated(operator=operator):
            node = onnx.NodeProto(
                op_type=operator.op_type,
                input=["x" * given for given in operator.inputs],
                output=["y"] * operator.outputs,
                attribute=map(ir.serde.serialize_attribute, operator.attributes),
            )
            return {
                "step": "onnx",
                "node": _text(node.SerializeToString()),
                "opset": operator.opset,
                "output": step.output,
            }
    raise AssertionError(f"the format has no step for {step.label}")


def _decoded(step: Step, operands: list[Recipe], dtype: ir.DataType, shape: tuple[int, ...]) -> Recipe | None:
    match step["step"]:
        case "weight":
            return Source(dtype, shape, stored=Elided(str(step["name"])), name=str(step["name"]))
        case "literal":
            slot, raw = Slot("", dtype, shape), np.frombuffer(base64.b64decode(step["bytes"]), np.uint8)
            if len(raw) != slot.nbytes:
                return None
            return Source(dtype, shape, stored=InMemory(ir.Tensor(slot.from_raw(raw), dtype)))
        case "elementwise":
            return checked_elementwise(step["operator"], operands, step["attributes"], dtype)
        case "expand":
            return operands[0].expand(*shape)
        case "reshape":
            return operands[0].reshape(*shape)
        case "transpose":
            return operands[0].transpose(*whole_numbers(step["perm"]))
        case "slice":
            axis, start = whole_numbers([step["axis"], step["start"] if shape[step["axis"]] else 0])
            taken = range(start, start + shape[axis] * step["stride"], step["stride"])
            inside = not taken or all(0 <= end < operands[0].shape[axis] for end in (taken[0], taken[-1]))
            return operands[0].slice(axis, taken) if inside else None
        case "concat":
            return concat(operands, *whole_numbers([step["axis"]]))
        case "onnx":
            node = onnx.NodeProto.FromString(base64.b64decode(step["node"]))
            attributes = tuple(map(ir.serde.deserialize_attribute, node.attribute))
            opset, output = whole_numbers([step["opset"], step["output"]])
            given = [bool(name) for name in node.input]
            simple = not any(each.HasField("g") or each.graphs or each.t.data_location for each in node.attribute)
            if not simple or sum(given) != len(operands) or output >= len(node.output):
                return None
            operator = GeneralOperator(node.op_type, attributes, given, len(node.output), opset)
            return Evaluated(dtype, shape, operands, operator=operator, output=output)
    raise ValueError(f"{step['step']!r:.60} is no kind of step")


def _text(raw: bytes | memoryview) -> str:
    return base64.b64encode(raw).decode()
