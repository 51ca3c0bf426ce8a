"""The explorer: the page's requests, the work that they start, and what the page is told of it."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workbench import zoo
from workbench._display import Table, printable
from workbench._errors import WorkbenchError
from workbench._files import StrPath
from workbench._progress import tell
from workbench.graph._drawing import marks_of
from workbench.graph._model import Model, weight_bytes
from workbench.measure._configuration import Configuration
from workbench.measure._diff import named
from workbench.measure._grid import record_of
from workbench.measure._inputs import Inputs
from workbench.measure._measurer import Measurer
from workbench.measure._record import Record
from workbench.measure._sized import transposed_bytes
from workbench.passes._registry import BY_NAME, listen
from workbench.runtime._feeds import Feeds
from workbench.widgets._channel import Channel, script, shared, style
from workbench.widgets.explorer import _export, _reproduce
from workbench.widgets.explorer._definitions import are_current
from workbench.widgets.explorer._inspector import Inspector, View
from workbench.widgets.explorer._latest import Latest, reporting, without_collecting
from workbench.widgets.explorer._offer import offer
from workbench.widgets.explorer._pins import Pin, rows_of, with_pin
from workbench.widgets.explorer._side import Side
from workbench.widgets.explorer._state import State

_SCRIPTS = "vendor/dagre.min numbers colours layout graph graphs controls panels kernel main".split()
_STEPS = "latency", "kernels", "error", "accuracy", "memory"
_SECONDS = 0.3  # of timing
_DRAWING = 0.1  # seconds that the page has to itself, before more work starts
_MOST_UNASKED = 2**30  # bytes of weights. A larger model is measured only when the user asks
_MOST_DECLINED = 300


class Explorer(Channel):
    """Get one from `wb.explore`."""

    _esm, _css = script(*(f"explorer/static/{name}.js" for name in _SCRIPTS)), style("explorer/static/style.css")

    _offer, _choice, _outcome, _failure, _work, _numbers, _profile, _pinned, _note = (shared() for _ in range(9))
    _before, _after, _view, _sizes, _selection, _colour, _colours, _details, _kernel = (shared() for _ in range(9))

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        calibration: Sequence[Feeds] | None,
        configuration: Configuration,
    ) -> None:
        super().__init__()
        self._source, self._inputs, self._calibration = model._source, inputs, calibration
        self._shapes = inputs.sizes(model)
        self._original = Side(named(model), self._shapes)
        self._original.model._memo = []
        self._state: State | None = None  # the last good one
        self._sides, self._step, self._pins = [self._original], 0, list[Pin]()
        self._making, self._measuring = Latest(self._tell_work), Latest(self._tell_measuring, _DRAWING)
        self._sizing, self._searching, self._exporting = Latest(delay=_DRAWING), Latest(), Latest()
        self._inspector = Inspector(inputs, self._set)
        self._followers = self._sizing, self._measuring, self._searching, *self._inspector.lanes  # of one choice
        self._lanes = self._making, *self._followers, self._exporting
        self._closed = False
        self._measurer = Measurer(self._original.model, inputs)
        self._make_offer()
        self._set(_before=self._original.data)  # something to look at while the passes run
        self._choose(vars(configuration))
        listen(self._pass_defined)

    @property
    def configuration(self) -> dict[str, Any]:
        """What the controls say, as settings for `wb.explore` or `wb.measure.sweep_grid`."""
        return vars(Configuration.of(self._choice["configuration"]))

    @property
    def model(self) -> Model:
        """The model that the controls make. It waits for that."""
        return self._current().model

    @property
    def pins(self) -> Record:
        """The pinned configurations with their measurements, as `wb.measure.sweep_grid` would give them."""
        return self._record(self._pins)

    def update(self, **settings: Any) -> None:
        """Move controls from Python."""
        self._choose(vars(Configuration.of(self._choice["configuration"] | settings)))

    def pin(self) -> None:
        """Wait for the measurements, and keep them for comparison."""
        self.wait()
        self._show_pins(with_pin(self._pins, self._current().pin))

    def wait(self) -> None:
        """Until nothing runs in the background."""
        for each in self._lanes:
            each.wait()

    def export(self, folder: StrPath, *, samples: bool = False) -> Path:
        """Write the model, the figures, the tables, and the code and commands that reproduce it, to a new folder.

        samples: also write the calibration samples, which are your own data. Without them the code asks for some.
        """
        state = self._current()
        self._sizing.wait()
        self._measuring.wait()
        if state.token != self._choice["token"] and state.row["status"] != "done":
            raise WorkbenchError("Nothing was exported: a control moved before the measurements were in.")
        tell("Exporting")
        source = self._source if self._source in zoo.models() else None  # a path means nothing on another machine
        record = self._record(with_pin(self._pins, state.pin, most=len(self._pins) + 1))
        files = _export.files_of(state, record, self._scripts(state, source, samples))
        if source is None:
            files[_reproduce.ORIGINAL] = _export.model(self._original.model)
        if samples and self._calibration and _reproduce.needs_samples(state.calls):
            files[_reproduce.SAMPLES] = _export.samples(self._calibration)
        return _export.write_folder(folder, files)

    def close(self) -> None:
        """Stop its work, and end its measuring process."""
        if measurer := getattr(self, "_measurer", None):
            self._closed = True
            self._cancel()
            self.wait()
            measurer.close()
        super().close()

    def __repr__(self) -> str:
        return f"<Explorer: {printable(self._original.model._label)}>"

    # Requests

    def _hear(self, message: dict[str, Any]) -> None:
        match message:
            case {"kind": "choose", "configuration": configuration, "token": token}:
                self._choose(configuration, token)
            case {"kind": "measure", "token": token}:
                self._choose(self._choice["configuration"], token, asked=True)
            case {"kind": "step" | "fault"} if self._state and not self._state.can_be_made_again():
                self._choose(self._choice["configuration"])  # both run the passes again, and these are other ones now
            case {"kind": "step", "step": int(step)}:
                self._step = step
                self._making.submit(self._make)
            case {"kind": "inspect", "selection": dict(selection)}:
                self._inspector.inspect(selection)
            case {"kind": "colour", "by": str(by)}:
                self._inspector.colour(by)
            case {"kind": "cancel"}:
                self._cancel()
            case {"kind": "fault"} if self._state:
                self._search(self._state)
            case {"kind": "export", "folder": str(folder)}:
                self._ask(self._exporting, "Exporting…", functools.partial(self._exported, folder))
            case {"kind": "pin"} if self._state:
                self._show_pins(with_pin(self._pins, self._state.pin))
            case {"kind": "unpin", "label": str(label)}:
                rows = rows_of(self._pins)
                self._show_pins(
                    [x for x, row in zip(self._pins, rows, strict=True) if printable(row["label"]) != label]
                )

    def _choose(self, configuration: dict[str, Any], token: str | None = None, asked: bool = False) -> None:
        if self._closed:
            raise WorkbenchError("This explorer is closed.")
        with self._lock:
            self._step, choice = 0, {"configuration": configuration, "token": token or uuid.uuid4().hex, "asked": asked}
            self._set(_choice=choice, _note={}, _work={"doing": "Working"})
            for each in self._followers:
                each.submit(None)
            self._making.submit(self._make)

    def _cancel(self) -> None:
        with self._lock:
            for each in (
                self._lanes if self._closed else (self._making, self._measuring, self._searching, self._exporting)
            ):
                each.submit(None)
            self._inspector.cancel()
            if not self._state or self._state.token != self._choice["token"]:
                self._set(_failure={"token": self._choice.get("token"), "text": "Cancelled."})
            if self._state:
                self._state.timed.set()
            stopped = {} if self._numbers.get("status") == "done" else {"status": "cancelled"}
            self._set(_work={}, _note={}, _numbers=self._numbers | stopped)

    def _ask(self, lane: Latest, doing: str, answer: Callable[[], dict[str, Any]]) -> None:
        def note(**fields: Any) -> None:
            with self._lock:
                tell(doing)  # a job that was stopped has nothing to say
                self._set(_note={"token": self._choice["token"], **fields})

        def job() -> None:
            with reporting(lambda text: note(text=text, failed=True)):
                note(**answer())

        note(text=doing, busy=True)
        lane.submit(job)

    def _search(self, state: State) -> None:
        def found() -> dict[str, Any]:
            text, step = state.fault(self._inputs)
            return {"text": printable(text), "step": step}

        self._ask(self._searching, "Looking for the fault…", found)

    def _exported(self, folder: str) -> dict[str, Any]:
        missing = [name for each in self._current().definitions.values() for name in each.missing]
        lack = f" In reproduce.py, {', '.join(missing)} must still be filled in." * bool(missing)
        return {"text": f"Exported to {self.export(folder).name}.{lack}"}

    def _pass_defined(self, name: str) -> None:
        if self.comm:
            self._make_offer()
            self._show_pins(self._pins)
            if name in self._choice["configuration"]["passes"]:
                own = self._choice["configuration"]
                known = {key: x for key, x in own["options"].get(name, {}).items() if key in BY_NAME[name].options}
                self._choose(own | {"options": own["options"] | {name: known}})

    # Work in the background

    def _make(self) -> None:
        choice, step, state = self._choice, self._step, self._state
        with reporting(lambda text: self._set(_failure={"token": choice["token"], "text": text}, _work={})):
            if state is None or state.token != choice["token"]:
                configuration = Configuration.of(choice["configuration"])
                state = State.make(choice["token"], self._original.model, configuration, self._calibration, state)
            self._show(state, step if 0 <= step <= state.steps else 0, choice["asked"])

    @without_collecting
    def _show(self, state: State, step: int, asked: bool) -> None:
        models = (state.after_step(step - 1), state.after_step(step)) if step else (state.original, state.model)
        known = {side.model: side for side in (*self._sides, self._original)}
        if self._state and state.has_the_graph_of(self._state):
            known[state.model] = self._sides[-1]
        for model in (*models, state.model):
            known[model] = known.get(model) or Side(model, self._shapes)
        before, after, final = sides = [known[model] for model in (*models, state.model)]
        marks = self._view["marks"] if sides[:2] == self._sides[:2] else marks_of(before.drawing, after.drawing)
        view = View(state, before, after, final, marks)
        shown = {"token": state.token, "step": step, "text": printable(state.describe_step(step)) if step else ""}
        shown |= {"id": view.id, "marks": view.marks, "keys": [before.key, after.key, final.key]}
        with self._lock:
            tell("Drawing")  # a later choice stops it here at the latest
            traits = {} if state is self._state else self._begin(state, asked)
            self._state, self._sides = state, sides
            self._set(**traits, _before=before.data, _after=after.data, _view=shown, _failure={}, _work={})
            self._sizing.submit(functools.partial(self._size, view))
            if traits and self._numbers["status"] == "running":
                self._measuring.submit(functools.partial(self._measure, state, final.model))
            self._inspector.show(view)
            if state.definitions:
                self._show_pins(self._pins)

    def _begin(self, state: State, asked: bool) -> dict[str, Any]:
        """A pinned configuration has the numbers of its pin, so that it is not shown with two."""
        status = "running"
        if (pin := state.pin_among(self._pins)) and pin.row["status"] == "done" and not asked:
            state.row, state.profile, status = dict(pin.row), pin.profile, "done"
        elif not asked and max(map(weight_bytes, (state.original._ir, state.model._ir))) > _MOST_UNASKED:
            status = "waiting"
        if status != "running":
            state.timed.set()
        reports = [x for result in state.results[1:] for x in result._tables() if isinstance(x, Table) and x.rows]
        outcome = {
            "token": state.token,
            "passes": {each.name: [each.rewrites, each.refusals, each.seconds] for each in state.report.passes},
            "steps": state.steps,
            "tables": [table.plain() for table in (state.declined(_MOST_DECLINED), *reports)],
            **self._scripts(state, self._source),
        }
        numbers = {"token": state.token, "row": dict(state.row), "status": status}
        return {"_outcome": outcome, "_numbers": numbers, "_profile": state.shown_profile()}

    @without_collecting
    def _size(self, view: View) -> None:
        sizes = {side.key: side.sizes() for side in (view.after, view.before)}
        moved = transposed_bytes(self._original.model, self._original.sized)
        view.state.row["transposed_bytes"] = transposed_bytes(view.state.model, view.final.sized)
        with self._lock:
            tell("Drawing")
            self._set(_sizes={"boxes": sizes, "transposed": moved})
            self._show_numbers(view.state)

    def _measure(self, state: State, model: Model) -> None:
        with reporting(lambda text: state.row.update(reason=text)):
            for fields in self._measurer.measure(model, state.configuration, _SECONDS, _STEPS):
                if "profile" in fields or "kernels_failure" in fields:
                    state.profile = fields.pop("profile", None) or {"failure": fields.pop("kernels_failure")}
                    self._set(_profile=state.shown_profile())
                    state.timed.set()
                state.row.update(fields)
                self._show_numbers(state)
        state.timed.set()
        with self._lock:
            tell("Finishing")
            state.row["status"] = "done"
            self._show_numbers(state, status="done")
            if state.pin_among(self._pins):  # it was measured again
                self._show_pins(with_pin(self._pins, state.pin))
            if state.row.get("agrees") is False and len(state.calls) == 1:  # pruning and quantising are meant to differ
                self._search(state)

    # What the page is told

    def _make_offer(self) -> None:
        labelled = getattr(self._inputs.data, "labels", None) is not None
        given = {"calibrated": self._calibration is not None, "labelled": labelled}
        self._set(_offer=offer(self._original.model, self._shapes) | given)

    def _scripts(self, state: State, source: str | None, samples: bool = False) -> dict[str, str]:
        shapes = self._shapes if self._inputs.shapes or state.configuration.schedules else None
        given = source, state.configuration, state.calls, shapes
        return {"python": _reproduce.python(*given, state.definitions, samples), "shell": _reproduce.shell(*given)}

    def _show_numbers(self, state: State, **more: Any) -> None:
        with self._lock:
            if self._numbers.get("token") == state.token:
                self._set(_numbers=self._numbers | {"row": dict(state.row), **more})

    def _tell_work(self, doing: str, share: float | None) -> None:
        self._set(_work={"doing": doing, "share": share})

    def _tell_measuring(self, doing: str, share: float | None) -> None:
        if state := self._state:
            self._show_numbers(state, doing=doing, share=share)

    def _show_pins(self, pins: list[Pin]) -> None:
        self._pins = pins
        shown = [
            {
                "row": row | {"label": printable(row["label"])},
                "settings": vars(pin.configuration) if are_current(pin.definitions) else None,
            }
            for pin, row in zip(pins, rows_of(pins), strict=True)
        ]
        self._set(_pinned={"pins": shown})

    def _record(self, pins: Sequence[Pin]) -> Record:
        feeds: Feeds = {}
        with contextlib.suppress(WorkbenchError):
            feeds = self._inputs.timed(self._original.model)
        return record_of(self._original.model, feeds, rows_of(pins))

    def _current(self) -> State:
        self._making.wait()
        if self._state is None or self._state.token != self._choice["token"]:
            raise WorkbenchError(f"The controls have no model. {self._failure.get('text', '')}")
        return self._state
