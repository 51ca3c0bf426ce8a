"""What a user asks about the graphs on show: a node's details, its kernel, and numbers to colour by."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workbench._progress import tell
from workbench.graph._drawing import Mark
from workbench.graph._nodes import name_of
from workbench.measure._inputs import Inputs
from workbench.widgets.explorer import _colours
from workbench.widgets.explorer._latest import Latest, reporting
from workbench.widgets.explorer._side import Side
from workbench.widgets.explorer._state import State


@dataclass(frozen=True)
class View:
    """One step of a state, or all of them."""

    state: State
    before: Side
    after: Side
    final: Side  # which is what is compiled
    marks: tuple[list[Mark], list[Mark]]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


class Inspector:
    """It answers the latest question of each kind, and answers it again for each new view."""

    def __init__(self, inputs: Inputs, send: Callable[..., None]) -> None:
        self._inputs, self._send = inputs, send
        self.lanes = self._inspecting, self._colouring = Latest(), Latest()
        self._view: View | None = None
        self._selection, self._by = dict[str, Any](), "changes"

    def show(self, view: View) -> None:
        self._view = view
        self.inspect(self._selection)
        self.colour(self._by)

    def inspect(self, selection: dict[str, Any]) -> None:
        """It has the `role` and the `name` of a box, or a `kernel`'s name, or both."""
        self._selection = selection
        self._send(_selection=selection)  # for its other views
        if self._view and selection:
            self._inspecting.submit(functools.partial(self._inspect, self._view, selection))

    def colour(self, by: str) -> None:
        self._by = by
        self._send(_colour={"by": by})
        if self._view and by in ("zeros", "error"):  # the page has the numbers for the others
            self._colouring.submit(functools.partial(self._colour, self._view, by))

    def cancel(self) -> None:
        """Only colouring can take long."""
        if self._view and self._colouring.is_running:
            self._colouring.submit(None)
            self._send(_colours={"key": self._view.final.key, "by": self._by, "failure": "Cancelled"})

    def _inspect(self, view: View, selection: dict[str, Any]) -> None:
        asked, wanted = {"view": view.id, "selection": selection["id"]}, (selection.get("role"), selection.get("name"))
        sides = [view.after, view.before][:: 1 if selection.get("after", True) else -1]
        boxes = ((side, at) for side in sides for at, box in enumerate(side.drawing.boxes) if box[:2] == wanted)
        side, at = next(boxes, (None, 0))
        node = name_of(side.drawing.items[at]) if side and wanted[0] == "node" else None

        def details() -> None:
            with reporting(lambda text: self._send(_details=asked | {"text": text})):
                history = {"history": view.state.history(node).plain()} if node else {}
                self._send(_details=asked | (side.details(at) if side else {}) | history)

        def kernel() -> None:
            with reporting(lambda text: self._send(_kernel=asked | {"text": text})):
                self._send(_kernel=asked | self._kernel(view, side, at, node, selection.get("kernel")))

        for answer in (kernel, details)[:: 1 if selection.get("tab") == "Kernel" else -1]:
            answer()

    def _kernel(self, view: View, side: Side | None, at: int, node: str | None, kernel: str | None) -> dict[str, Any]:
        if node and side is view.before and side is not view.after:
            twin = view.marks[0][at].twin
            node = None if twin is None else name_of(view.after.drawing.items[twin])
            if node is None:
                return {"text": "It has no code: the passes removed it."}
        if not node and not kernel:
            return {"text": "Only a node has a kernel."}
        return view.final.levels.under(view.state.configuration, node, kernel)

    def _colour(self, view: View, by: str) -> None:
        asked, state = {"key": view.final.key, "by": by}, view.state
        with reporting(lambda text: self._send(_colours=asked | {"failure": text})):
            if by == "zeros":
                self._send(_colours=asked | {"values": _colours.zeros(view.final.drawing.items)})
                return
            while not state.timed.wait(0.05):  # running both models would disturb the timings
                tell("Waiting")
            feeds = self._inputs.timed(state.original)
            values = _colours.errors(view.final.drawing.items, state, feeds)
            self._send(_colours=asked | {"values": values})
