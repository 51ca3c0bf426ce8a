"""The interpreter: one NumPy function for each operator, and scipy.sparse for pruned layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench._forks import no_fork
from workbench.backends._backend import Choice, Choose, Plan
from workbench.backends._packing import Plain
from workbench.backends._partition import Part
from workbench.backends._stage import Memory, Runner, Stage
from workbench.backends.reference._csr import Csr
from workbench.backends.reference._operators import FLOAT_OPERATORS, OPERATORS
from workbench.backends.reference._stick_operators import Sticks, stick_operator
from workbench.constants._elementwise import PLAIN_TYPES, Operator, accepts
from workbench.constants._recipe import Recipe
from workbench.constants._sticks import Geometry
from workbench.graph._nodes import attributes, constant, name_of, required
from workbench.graph._sticks import is_stick_op
from workbench.lower._places import Slot


class Interpreter:
    description = "NumPy interpreter"

    def refusals(self, graph: ir.Graph) -> dict[ir.Node, str]:
        return {node: reason for node in graph if (reason := self._refusal(node))}

    def _refusal(self, node: ir.Node) -> str | None:
        if is_stick_op(node):
            return None
        if node.domain or node.op_type not in OPERATORS:
            return f"the interpreter has no {node.op_type}"
        types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
        if not types <= PLAIN_TYPES or not all(isinstance(v.type, ir.TensorType) for v in node.outputs):
            return "it works on a type that NumPy lacks"
        if node.op_type in FLOAT_OPERATORS and node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            return f"the interpreter's {node.op_type} is for float32 and float64"
        if node.op_type in FLOAT_OPERATORS and any(v is not None and 0 in (v.shape or ()) for v in node.inputs):
            return f"the interpreter's {node.op_type} takes no empty tensor"
        given = _attributes(node)
        padded = any(given.get("pads", ())) or given.get("ceil_mode") or "SAME" in given.get("auto_pad", "")
        unknown = not accepts(OPERATORS[node.op_type], node.inputs, given) or len(node.outputs) > 1
        if unknown or (node.op_type == "AveragePool" and padded):
            return f"the interpreter lacks this form of {node.op_type}"
        return None

    def generate(self, part: Part, choose: Choose, schedules: object) -> Stage:
        # scipy.sparse does a multiply-add about a tenth as fast as BLAS does.
        ungrouped = {x.name for x in part.layers if x.node.attributes.get_int("group", 1) == 1 and not x.is_quantised}
        plan = {x.name: choose(x, lambda _: 0.88 if x.name in ungrouped else None) for x in part.layers}  # noqa: B023
        return Interpreted(part, plan)


def _attributes(node: ir.Node) -> dict[str, Any]:
    given = attributes(node)
    if given.get("training_mode") == 0:  # only says what its absence says
        del given["training_mode"]
    return given


Operand = str | Plain | Csr | Recipe | None  # a value by its name, a weight, or a constant that is part of the code


@dataclass(frozen=True)
class Instruction:
    name: str
    operator: Operator
    operands: list[Operand]
    attributes: dict[str, Any]
    result: str


class Interpreted(Stage):
    engine = "NumPy"
    packings: list[Plain | Csr]

    def __init__(self, part: Part, plan: Plan) -> None:
        super().__init__(part)
        self.sticks: dict[str, tuple[Geometry, int]] = {}  # each stickified value of the last run, and its clamps
        self._instructions = [_instruction(node, plan.get(name_of(node))) for node in part.nodes]
        self._last_reader = {operand: each for each in self._instructions for operand in each.operands}
        self.packings = [operand for operand in self._last_reader if isinstance(operand, Plain | Csr)]

    def bind(self, memory: Memory) -> Runner:
        constants: dict[Operand, Any] = {
            each: each.evaluate() for each in self._last_reader if isinstance(each, Recipe)
        }
        for each in self.packings:
            raw = memory.constants[each]
            constants[each] = each.matrix(raw) if isinstance(each, Csr) else each.slot.from_raw(raw)
        # OpenBLAS stops its threads for a fork, and hangs if NumPy is using them just then.
        return no_fork()(self.timed(lambda values: self._run(constants | {name: values[name] for name in self.inputs})))

    def _run(self, live: dict[Operand, Any]) -> dict[str, Any]:
        for each in self._instructions:
            try:
                with np.errstate(all="ignore"):  # infinities and NaNs are results like any other
                    result = each.operator(*_arguments(each.operands, live), **each.attributes)
            except (ValueError, TypeError, IndexError, MemoryError) as error:
                raise WorkbenchError(f"The node '{each.name}' cannot run on these inputs: {error}") from error
            live[each.result] = result if isinstance(result, Sticks) else np.asarray(result)
            if isinstance(result, Sticks):
                self.sticks[each.result] = result.geometry, result.clamped
            for operand in each.operands:
                if self._last_reader[operand] is each and operand not in self.outputs:
                    live.pop(operand, None)
        results = {name: live[name] for name in self.outputs}
        return {name: x if isinstance(x, Sticks) else np.array(x, order="C") for name, x in results.items()}


def _arguments(operands: list[Operand], live: Mapping[Operand, Any]) -> list[Any]:
    """A zero times an infinity or a NaN is a NaN, so only a finite input lets the zeros be skipped."""
    values = [live.get(each) for each in operands]
    if len(operands) > 1 and isinstance(operands[1], Csr) and not np.isfinite(live[operands[0]]).all():
        values[1] = live[operands[1]].toarray()
    return values


def _instruction(node: ir.Node, choice: Choice | None) -> Instruction:
    operands, given = [_operand(value) if value else None for value in node.inputs], _attributes(node)
    if choice and choice.sparse:
        operands[1] = weight = Csr(Slot.of(required(node, 1)), choice.zeros)
        if node.op_type == "Conv":  # the matrix no longer tells
            given.setdefault("kernel_shape", weight.slot.shape[2:])
    operator = stick_operator(node.op_type) if is_stick_op(node) else OPERATORS[node.op_type]
    return Instruction(name_of(node), operator, operands, given, name_of(node.outputs[0]))


def _operand(value: ir.Value) -> Operand:
    if (recipe := constant(value)) is None:
        return value.name
    return recipe if recipe.readable else Plain(Slot.of(value))
