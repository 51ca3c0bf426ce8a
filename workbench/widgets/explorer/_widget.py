"""The explorer's end of the conversation with the page.

The page sends requests as messages, and is told everything through traits. What belongs to one configuration carries
its token, so that the page can tell what is stale without waiting for an answer.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from workbench import plots, zoo
from workbench._display import Table, printable
from workbench._errors import WorkbenchError
from workbench._files import StrPath
from workbench._progress import Cancelled, tell
from workbench.graph._drawing import marks_of
from workbench.graph._model import Model, weight_bytes
from workbench.graph._permutations import CHANNELS_LAST
from workbench.graph.io._save import save
from workbench.measure._configuration import Configuration
from workbench.measure._diff import named
from workbench.measure._grid import finished, record_of
from workbench.measure._inputs import Inputs
from workbench.measure._measurer import Measurer, counts_of
from workbench.measure._private import without_local_notes
from workbench.measure._record import Record
from workbench.passes._pipeline import pass_names
from workbench.passes._purposes import COMPILING
from workbench.passes._registry import BY_NAME, listen
from workbench.runtime._examples import usual_shapes
from workbench.runtime._feeds import Feeds
from workbench.widgets._panel import data_url
from workbench.widgets.explorer import _export, _reproduce
from workbench.widgets.explorer._latest import Latest
from workbench.widgets.explorer._side import Side
from workbench.widgets.explorer._state import State

_STATIC = Path(__file__).parent / "static"
_SCRIPTS = ("vendor/dagre.min.js", "dom.js", "graph.js", "controls.js", "numbers.js", "panels.js", "main.js")
_SECONDS = 0.3  # of timing
_MOST_UNASKED = 2**30  # bytes of weights. A larger model is measured only when the user asks
_MOST_PINS, _MOST_DECLINED = 24, 300


def _shared() -> Any:
    return traitlets.Dict().tag(sync=True)


class Explorer(anywidget.AnyWidget):
    """Get one from `wb.explore`."""

    _esm = "\n".join((_STATIC / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    _css = (_STATIC / "style.css").read_text(encoding="utf-8")

    _offer, _choice, _outcome, _failure, _work = (_shared() for _ in range(5))
    _before, _after, _view, _numbers, _pinned, _details, _note = (_shared() for _ in range(7))

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        calibration: Sequence[Feeds] | None,
        configuration: Configuration,
    ) -> None:
        super().__init__()
        self._source, self._inputs, self._calibration = model._source, inputs, calibration
        self._shapes = shapes = inputs.shapes and usual_shapes(model._ir.graph, inputs.shapes)
        self._original, self._lock = Side(named(model), shapes), threading.RLock()
        self._state: State | None = None  # the last good one
        self._sides, self._step, self._pins = [self._original] * 2, 0, list[tuple[Configuration, dict[str, Any]]]()
        self._making, self._measuring = Latest(self._tell_work), Latest(self._tell_measuring)
        self._searching, self._inspecting, self._exporting = Latest(), Latest(), Latest()
        self._lanes = self._making, self._measuring, self._searching, self._inspecting, self._exporting
        self._closed = False
        self._measurer = Measurer(self._original.model, inputs)
        self._counts = counts_of(self._original.model, shapes)
        self._offer_passes()
        self._set(_before=self._original.data)  # something to look at while the passes run
        self._choose(vars(configuration))
        self.on_msg(self._hear)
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
        self._pin(self._current())

    def wait(self) -> None:
        """Until nothing runs in the background."""
        for each in self._lanes:
            each.wait()

    def export(self, folder: StrPath, *, samples: bool = False) -> Path:
        """Write the model, the figures, the tables, and the code and commands that reproduce it, to a new folder.

        samples: also write the calibration samples, which are your own data. Without them the code asks for some.
        """
        state = self._current()
        self._measuring.wait()
        tell("Exporting")
        source = self._source if self._source in zoo.models() else None  # a path means nothing on another machine
        rows = [pin for pin in self._pins if pin[1] is not state.row] + [(state.configuration, state.row)]
        record, scripts = self._record(rows), self._scripts(state, source, samples)
        files: dict[str, _export.Writer] = {
            "model.onnx": functools.partial(save, without_local_notes(state.model)),
            "reproduce.py": _export.text(scripts["python"]),
            "reproduce.sh": _export.text(scripts["shell"]),
            "configurations.json": record.save,
            "configurations.csv": _export.text(record.to_csv()),
            "declined.csv": _export.text(state.declined().csv()),
            **_export.pictures("graph", plots.graph_changes(self._original.model, state.model)),
            **_export.pictures("configurations", plots.configurations(record)),
        }
        if source is None:
            files[_reproduce.ORIGINAL] = functools.partial(save, without_local_notes(self._original.model))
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

    def _hear(self, _: object, message: dict[str, Any], __: object) -> None:
        match message:
            case {"kind": "choose", "configuration": configuration, "token": token}:
                self._choose(configuration, token)
            case {"kind": "step", "step": int(step)}:
                self._go_to(step)
            case {"kind": "inspect", "key": key, "index": int(index)}:
                self._inspecting.submit(functools.partial(self._inspect, key, index))
            case {"kind": "cancel"}:
                self._cancel()
            case {"kind": "measure"}:
                self._choose(self._choice["configuration"], asked=True)
            case {"kind": "fault"} if self._state:
                self._search(self._state)
            case {"kind": "export", "folder": str(folder)}:
                self._ask(self._exporting, "Exporting…", lambda: {"text": f"Exported to {self.export(folder).name}."})
            case {"kind": "pin"} if self._state:
                self._pin(self._state)
            case {"kind": "unpin", "index": int(index)}:
                del self._pins[index : index + 1]
                self._show_pins()

    def _choose(self, configuration: dict[str, Any], token: str | None = None, asked: bool = False) -> None:
        if self._closed:
            raise WorkbenchError("This explorer is closed.")
        with self._lock:
            self._step, choice = 0, {"configuration": configuration, "token": token or uuid.uuid4().hex, "asked": asked}
            self._set(_choice=choice, _note={}, _work={"doing": "Working"})
            self._measuring.submit(None)
            self._searching.submit(None)  # it would disturb the next timing
            self._making.submit(self._make)

    def _go_to(self, step: int) -> None:
        self._step = step
        self._making.submit(self._make)

    def _cancel(self) -> None:
        with self._lock:
            for each in self._lanes:
                each.submit(None)
            if not self._state or self._state.token != self._choice["token"]:
                self._set(_failure={"token": self._choice.get("token"), "text": "Cancelled."})
            stopped = {} if self._numbers.get("status") == "done" else {"status": "cancelled"}
            self._set(_work={}, _note={}, _numbers=self._numbers | stopped)

    def _ask(self, lane: Latest, doing: str, answer: Callable[[], dict[str, Any]]) -> None:
        def note(**fields: Any) -> None:
            with self._lock:
                tell(doing)  # a job that was stopped has nothing to say
                self._set(_note={"token": self._choice["token"], **fields})

        def job() -> None:
            with self._reporting(lambda text: note(text=text, failed=True)):
                note(**answer())

        note(text=doing, busy=True)
        lane.submit(job)

    def _search(self, state: State) -> None:
        self._ask(self._searching, "Looking for the fault…", functools.partial(self._find_fault, state))

    def _pass_defined(self, name: str) -> None:
        if self.comm:
            self._offer_passes()
            if name in self._choice["configuration"]["passes"]:
                own = self._choice["configuration"]
                known = {key: x for key, x in own["options"].get(name, {}).items() if key in BY_NAME[name].options}
                self._choose(own | {"options": own["options"] | {name: known}})

    # Work in the background

    def _make(self) -> None:
        choice, step, state = self._choice, self._step, self._state
        with self._reporting(lambda text: self._set(_failure={"token": choice["token"], "text": text}, _work={})):
            if state is None or state.token != choice["token"]:
                configuration = Configuration.of(choice["configuration"])
                state = State.make(
                    choice["token"], self._original.model, configuration, self._calibration, self._shapes, state
                )
            self._show(state, step := step if 0 <= step <= state.steps else 0, choice["asked"])

    def _show(self, state: State, step: int, asked: bool) -> None:
        models = (state.after_step(step - 1), state.after_step(step)) if step else (state.original, state.model)
        known = {side.model: side for side in (*self._sides, self._original)}
        before, after = sides = [known.get(model) or Side(model, self._shapes) for model in models]
        marks = marks_of(before.model._ir.graph, after.model._ir.graph, before.drawing, after.drawing)
        view = {
            "token": state.token,
            "step": step,
            "text": printable(state.describe_step(step)) if step else "",
            "marks": marks,
        }
        traits = {"_before": before.data, "_after": after.data, "_view": view | {"keys": [before.key, after.key]}}
        if is_new := state is not self._state:
            waits = not asked and max(map(weight_bytes, (state.original._ir, state.model._ir))) > _MOST_UNASKED
            numbers = {"token": state.token, "row": dict(state.row), "status": "waiting" if waits else "running"}
            traits |= {"_outcome": self._outcome_of(state), "_numbers": numbers}
        with self._lock:
            tell("Drawing")  # a later choice stops it here at the latest
            self._state, self._sides = state, sides
            self._set(**traits, _failure={}, _work={})
            if is_new and not waits:
                self._measuring.submit(functools.partial(self._measure, state))
            if is_new and self._details:  # the same node has other code on another backend, or after other passes
                self._inspecting.submit(functools.partial(self._inspect, self._details["key"], self._details["index"]))

    def _measure(self, state: State) -> None:
        with self._reporting(lambda text: state.row.update(reason=text)):
            for fields in self._measurer.measure(state.model, state.configuration, _SECONDS):
                state.row.update(fields)
                self._show_numbers(state, status="running")
        state.row["status"] = "done"
        self._show_numbers(state, status="done")
        if state.row.get("agrees") is False and len(state.calls) == 1:  # pruning and quantising are meant to differ
            with self._lock:
                tell("Comparing")
                self._search(state)

    def _inspect(self, key: str, index: int) -> None:
        asked = {"key": key, "index": index}
        for side in [each for each in self._sides if each.key == key][:1]:
            with self._reporting(lambda text: self._set(_details=asked | {"code": {"title": text}})):
                self._set(_details=(details := asked | side.details(index)))
                self._set(
                    _details=details | {"code": side.code(index, Configuration.of(self._choice["configuration"]))}
                )

    def _find_fault(self, state: State) -> dict[str, Any]:
        text, step = state.fault(self._inputs)
        return {"text": printable(text), "step": step}

    @contextlib.contextmanager
    def _reporting(self, show: Callable[[str], object]) -> Iterator[None]:
        """A background thread has nowhere else to say what went wrong."""
        try:
            yield
        except Cancelled:
            raise
        except BaseException as error:  # a user's pass may even call sys.exit
            show(printable(error if isinstance(error, WorkbenchError) else f"{type(error).__name__}: {error}"))

    # What the page is told

    def _set(self, **traits: Any) -> None:
        with self._lock, self.hold_sync():
            for name, value in traits.items():
                setattr(self, name, value)

    def _offer_passes(self) -> None:
        def shown(options: Any) -> dict[str, Any]:
            return {key: value for key, value in options.items() if isinstance(value, bool | int | float | str)}

        required = {each.name: each.required for each in COMPILING.required}
        passes = [
            {
                "name": x.name,
                "summary": x.summary,
                "options": shown(x.options),
                "own": bool(x.own),
                "required": required.get(x.name),
            }
            for x in BY_NAME.values()
        ]
        offer = {"passes": passes, "channelsLast": pass_names([], None, False, CHANNELS_LAST), "original": self._counts}
        offer |= {"label": printable(self._original.model._label), "calibrated": self._calibration is not None}
        self._set(_offer=offer | {"labelled": getattr(self._inputs.data, "labels", None) is not None})

    def _outcome_of(self, state: State) -> dict[str, Any]:
        passes = {each.name: [each.rewrites, each.refusals, each.seconds] for each in state.report.passes}
        reports = [
            table
            for result in state.results[1:]
            for table in result._tables()
            if isinstance(table, Table) and table.rows
        ]
        tables = [table.plain() for table in (state.declined(_MOST_DECLINED), *reports)]
        return {
            "token": state.token,
            "passes": passes,
            "steps": state.steps,
            "tables": tables,
            **self._scripts(state, self._source),
        }

    def _scripts(self, state: State, source: str | None, samples: bool = False) -> dict[str, str]:
        given = source, state.configuration, state.calls, self._shapes
        return {"python": _reproduce.python(*given, samples), "shell": _reproduce.shell(*given)}

    def _show_numbers(self, state: State, **more: Any) -> None:
        with self._lock:
            if self._numbers.get("token") == state.token and self._numbers["status"] == "running":
                self._set(_numbers={"token": state.token, "row": dict(state.row), **more})

    def _tell_work(self, doing: str, share: float | None) -> None:
        self._set(_work={"doing": doing, "share": share})

    def _tell_measuring(self, doing: str, share: float | None) -> None:
        if state := self._state:
            self._show_numbers(state, status="running", doing=doing, share=share)

    def _pin(self, state: State) -> None:
        """It keeps the numbers and not the model, so pins take no memory to speak of."""
        others = [pin for pin in self._pins if pin[0] != state.configuration]
        self._pins = [*others[1 - _MOST_PINS :], (state.configuration, state.row)]
        self._show_pins()

    def _show_pins(self) -> None:
        record = self._record(pins := list(self._pins))
        shown = (
            {"configurations": [vars(each) for each, _ in pins], "table": record._tables()[0].plain()} if pins else {}
        )
        self._set(
            _pinned=shown
            and shown | {"picture": data_url(figure := plots.configurations(record)), "alt": figure.get_suptitle()}
        )

    def _record(self, pins: Sequence[tuple[Configuration, dict[str, Any]]]) -> Record:
        feeds: Feeds = {}
        with contextlib.suppress(WorkbenchError):
            feeds = self._inputs.timed(self._original.model)
        return record_of(self._original.model, feeds, [finished(each, dict(row)) for each, row in pins])

    def _current(self) -> State:
        self._making.wait()
        if self._state is None or self._state.token != self._choice["token"]:
            raise WorkbenchError(f"The controls have no model. {self._failure.get('text', '')}")
        return self._state
