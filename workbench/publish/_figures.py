"""Every figure, each as SVG and PNG beside the record that it is drawn from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from workbench import plots
from workbench._errors import WorkbenchError, check_choices
from workbench._files import make_folder, write_contents
from workbench.measure._record import Record
from workbench.plots._style import image_of
from workbench.publish import _studies
from workbench.publish._subjects import Subjects

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES: dict[str, tuple[Callable[[Subjects], Record], Callable[[Record], Figure]]] = {
    "rivals": (_studies.rivals, plots.tradeoff),
    "within-a-budget": (_studies.budget, plots.frontier),
    "sparsity-patterns": (_studies.zeros, plots.sparsity_patterns),
    "latency": (_studies.layers, plots.latency),
    "roofline": (_studies.layers, plots.roofline),
    "speed-against-sparsity": (_studies.sweep, plots.sweep),
    "accuracy-against-latency": (_studies.tradeoff, plots.tradeoff),
    "int8-and-int4": (_studies.bits, plots.side_by_side),
    "decoding": (_studies.decoding, plots.decoding),
    "schedules": (_studies.schedules, plots.schedules),
    "transposes": (_studies.layouts, plots.transposes),
    "memory-plan": (_studies.plan, plots.memory_plan),
    "compiling": (_studies.compiling, plots.compiling),
    "stick-layout": (_studies.sticks, plots.stick_layout),
    "memory-over-time": (_studies.pipelines, plots.memory_over_time),
    "peak-memory": (_studies.peers, plots.peak_memory),
    "compile-time": (_studies.peers, plots.compile_time),
}
Outcome = tuple[str, str | None]  # a figure's name, and why it was not made


def measure_figures(folder: Path, subjects: Subjects, only: Iterable[str] | None = None) -> Iterator[Outcome]:
    """Each is written as soon as it is ready. One that does not suit the model does not stop the others."""
    usual = [name for name in FIGURES if subjects.full or name != "decoding"]  # no language model is bundled
    names, measured = check_choices("figure", only or usual, FIGURES), dict[object, Record]()
    if subjects.source:
        _ = subjects.convolutional  # a fault in the user's own files should show at once, and once
    make_folder(folder)

    def record_for(name: str) -> Record:
        if (study := FIGURES[name][0]) not in measured:
            measured[study] = study(subjects)
        return measured[study]

    return (_attempt(folder, name, record_for, with_data=True) for name in names)


def redraw_figures(folder: Path, only: Iterable[str] | None = None) -> Iterator[Outcome]:
    saved = [name for name in FIGURES if (folder / f"{name}.json").is_file()]
    if not (names := check_choices("figure", only or saved, FIGURES)):
        raise WorkbenchError(f"'{folder}' has no data of figures. Leave out --redraw to measure it.")
    return (_attempt(folder, name, lambda own: Record.load(folder / f"{own}.json"), with_data=False) for name in names)


def _attempt(folder: Path, name: str, record_for: Callable[[str], Record], with_data: bool) -> Outcome:
    try:
        figure = _drawn(name, record := record_for(name))
    except WorkbenchError as error:
        is_stale = with_data and (folder / f"{name}.json").exists()
        return name, f"{error}" + f" The files {name}.* in the folder are from an earlier run." * is_stale
    contents = {kind: image_of(figure, kind) for kind in ("svg", "png")}
    contents |= {"json": record._as_file()} if with_data else {}
    write_contents({folder / f"{name}.{kind}": own for kind, own in contents.items()})
    return name, None


def _drawn(name: str, record: Record) -> Figure:
    try:
        return FIGURES[name][1](record)
    except (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:  # a file that was edited
        raise WorkbenchError(f"Its data is damaged: {type(error).__name__}: {error}.") from error
