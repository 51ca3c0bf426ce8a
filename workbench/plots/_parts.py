"""What figures of records have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._errors import WorkbenchError, check_choice
from workbench.measure._engines import ENGINES
from workbench.measure._record import Record
from workbench.measure._summary import conditions, pictures_of
from workbench.plots._style import INK, halo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Rows = Sequence[Mapping[str, Any]]

_SOURCES = {
    "benchmark": "wb.measure.benchmark",
    "sweep": "wb.measure.sweep_sparsity",
    "compiling": "wb.measure.compare_compiling",
    "pipelines": "wb.measure.compare_pipelines",
    "prediction": "wb.measure.predict_memory",
    "layouts": "wb.measure.trace_layouts",
    "tradeoff": "wb.measure.compare_models",
    "frontier": "wb.measure.frontier",
    "grid": "wb.measure.sweep_grid",
    "decoding": "wb.measure.decoding",
    "density": "wb.measure.sweep_density",
    "schedules": "wb.measure.compare_schedules",
    "gpu": "gpu.json",
    "plan": "memory-plan.json",
    "sticks": "stick-layout.json",
    "zeros": "sparsity-patterns.json",
}


def check_kind(record: object, *kinds: str) -> None:
    if not isinstance(record, Record) or record.kind not in kinds:
        sources = " or ".join(_SOURCES[kind] for kind in kinds)
        raise WorkbenchError(f"This figure draws a record from {sources}, not {record!r}.")


def caption(record: Record, legend: str, scored: bool = True) -> str:
    counts = next((x for x in (record.settings, *record.tables.get("configurations", ())) if x.get("pictures")), None)
    pictures = f" Accuracy on {pictures_of(counts)} images." if scored and counts else ""
    where = conditions(record.kind, record.machine, record.settings)
    return f"{legend}. Model: {record.settings['model']}; {where}.{pictures}"


def scored_peers(record: Record) -> Rows:
    """Of a comparison of models."""
    peers = [row for row in record.tables["engines"] if "accuracy" in row]
    for row in peers:
        check_choice("engine", row["engine"], ENGINES)
    return peers


def spread_of(rows: Rows, *low_middle_high: str) -> np.ndarray:
    return np.array([[row[key] for row in rows] for key in low_middle_high], float)


def three_digits(value: float) -> str:
    """Significant ones, with no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def bars(axes: Axes, spread: np.ndarray, colours: str | list[str], label: str | Callable[[float], str]) -> None:
    low, middle, high = spread
    whiskers = np.maximum([middle - low, high - middle], 0)
    drawn = axes.barh(range(len(middle)), middle, xerr=whiskers, color=colours, ecolor=INK, height=0.7)
    axes.bar_label(
        drawn,
        list(map(label.format if isinstance(label, str) else label, middle)),
        padding=4,
        fontsize=9,
        path_effects=halo(),
    )
    axes.set_xlim(0, 1.2 * np.nan_to_num(high).max() or 1)
    axes.grid(axis="x")


def log_scale(axes: Axes, side: str) -> None:
    from matplotlib import ticker

    axes.set(**{f"{side}scale": "log"})
    axis = axes.xaxis if side == "x" else axes.yaxis
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(ticker.NullFormatter())
