"""A user's own passes."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from workbench._errors import WorkbenchError
from workbench.constants._constant import lazy
from workbench.graph._nodes import constant, is_used, name_of, only_reader
from workbench.passes._driver import Declined, Outcome, Pass, Rewritten
from workbench.passes._editor import Editor
from workbench.passes._registry import register

Function = TypeVar("Function", bound=Callable[..., Any])


class Edit:
    """What a rule may do about one node. It returns the result of `replace` or `decline`, or None to pass the node by.

    Nodes and values are onnx-ir's. A rule reads them freely, and changes the graph only through this.
    """

    def __init__(self, node: ir.Node, editor: Editor) -> None:
        self._node, self._editor, self._added = node, editor, list[ir.Node]()

    @property
    def opset(self) -> int:
        return self._editor.opset

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        """A copy of what the value always holds, if it is a constant.

        In compiling, a weight that is read becomes part of the code, and `collect_constants` cannot change it.
        """
        if (recipe := constant(value)) is None:
            return None
        weights = self._editor.weights
        return np.array((recipe if weights is None else recipe.replay(weights)).evaluate())

    def only_reader(self, value: ir.Value) -> ir.Node | None:
        """The one node that needs the value, unless several do or it is an output."""
        return only_reader(value)

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """A new standard node before this one, and its result. An input is a value, an array, or None.

        A Python number takes the type of the first input that has one.
        """
        node, like = self._node, next((x.dtype.numpy() for x in inputs if isinstance(x, ir.Value) and x.dtype), None)
        values = [x if x is None else self._value(np.array(x, like) if type(x) in (int, float) else x) for x in inputs]
        result = self._editor.add_node(node, f"{node.name}.{op_type}", op_type, values, attributes)
        added = result.producer()
        assert added is not None
        self._added.append(added)
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self.opset}
        onnx.checker.check_node(ir.serde.serialize_node(added), context)
        self._editor.shapes.refine(added)
        return result

    def replace(self, *results: Any, note: str = "replaced") -> Outcome:
        """Give the node's readers these values or arrays, one for each of its outputs, and remove it."""
        node, values = self._node, [self._value(each) for each in results]
        if any(map(is_used, node.outputs[len(values) :])) or len(values) > len(node.outputs):
            raise ValueError(f"the node has {len(node.outputs)} outputs, and replace was given {len(values)}")
        if any(old in added.inputs or old in values for old in node.outputs for added in (*self._added, node)):
            raise ValueError("a replacement cannot read the node that it replaces")
        for old, new in zip(node.outputs, values, strict=False):
            if old.dtype and new.dtype and old.dtype != new.dtype:
                raise ValueError(f"'{old.name}' is {old.dtype.numpy()}, and its replacement is {new.dtype.numpy()}")
        # A new result takes the old one's name, so that the two can be compared.
        self._editor.replace(node, *values, keep_names=all(value.producer() in self._added for value in values))
        return Rewritten(str(note))

    def decline(self, reason: str) -> Outcome:
        """For a near miss: the report then says why."""
        return Declined(str(reason))

    def _value(self, given: Any) -> ir.Value:
        if isinstance(given, ir.Value):
            return given
        return self._editor.add_constant(self._node, f"{self._node.name}.constant", lazy(given)._recipe)

    def _tidy(self) -> None:
        """Takes back what the rule added and did not use."""
        for added in reversed(self._added):
            self._editor.remove_if_unused(added.outputs[0])


def define(name: str) -> Callable[[Function], Function]:
    """Makes a pass of a function `rule(node, edit)`, which sees every node again and again until it changes none.

    The first line of its docstring describes it, and its keyword-only parameters are its options. The pass is off by
    default, and has a toggle in every explorer. Defining it again replaces it.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII):
        raise WorkbenchError(
            f"A pass needs a name of letters, digits and hyphens, as in define('my-pass'), not {name!r}."
        )

    def decorate(function: Function) -> Function:
        if not inspect.isfunction(function):
            raise WorkbenchError(f"define goes on a function rule(node, edit), not a {type(function).__name__}.")
        register(_pass_of(name, function, **function.__kwdefaults__ or {}))
        return function

    return decorate


def _pass_of(name: str, function: Callable[..., Any], /, **options: Any) -> Pass:
    @functools.wraps(function)
    def rule(node: ir.Node, editor: Editor) -> Outcome:
        edit, node_name = Edit(node, editor), name_of(node)
        try:
            outcome = function(node, edit, **options)
            if not isinstance(outcome, Rewritten | Declined | None) or editor.holds(node) == isinstance(
                outcome, Rewritten
            ):
                raise TypeError("a rule must return what edit.replace or edit.decline gave, or None")
        except Exception as error:
            raise WorkbenchError(
                f"The pass '{name}' failed at the {node.op_type} node '{node_name}'. {type(error).__name__}: {error}"
            ) from error
        edit._tidy()
        return outcome

    return Pass(name, rule, options=options, configure=functools.partial(_pass_of, name, function), own=function)
