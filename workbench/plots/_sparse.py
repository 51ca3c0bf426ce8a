"""Pictures of sparse arrays and clouds, and of the density at which they pay."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench._display import counted, in_bytes
from workbench._errors import WorkbenchError
from workbench.measure._record import Record
from workbench.measure._summary import FORMATS
from workbench.plots._figure import figure, is_narrow, legend_above, panels
from workbench.plots._parts import Rows, caption, check_kind, log_scale, spread_of
from workbench.plots._style import BLUE, ENGINE_STYLES, GREEN, GREY, INK, ORANGE, PURPLE, SKY, shortened, tint
from workbench.sparse._arrays import BSR, CSR
from workbench.sparse._clouds import Cloud

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_STYLES = {**ENGINE_STYLES, "csr": ENGINE_STYLES["workbench"], "bsr": (PURPLE, "D")}
_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, SKY)
_MOST_SIDE, _MOST_STORED, _MOST_CLOUDS, _MOST_DOTS = 12, 32, 4, 30_000


def sparse_format(array: CSR | BSR) -> Figure:
    """A small matrix beside the three arrays that store it."""
    if not isinstance(array, CSR | BSR) or len(array.shape) != 2:
        raise WorkbenchError(f"Expected a matrix from wb.sparse.csr or wb.sparse.bsr, not {array!r:.100}.")
    if not 0 < min(array.shape) <= max(array.shape) <= _MOST_SIDE or array.nnz > _MOST_STORED:
        raise WorkbenchError(f"This draws 1 to {_MOST_SIDE} rows and columns, and up to {_MOST_STORED} stored numbers.")
    (r, c), dense = array.block if isinstance(array, BSR) else (1, 1), array.numpy()
    stored, rows = array.with_data(np.ones_like(array.data)).numpy(), np.repeat(*_runs(array))
    title = f"{type(array).__name__} stores {array.nnz} of {dense.size} numbers, in {in_bytes(array.nbytes)}"
    unit = f"block of {r}x{c}" if isinstance(array, BSR) else "entry"
    legend = (
        f"'indices' has the column of each {unit}, and 'indptr' says where each row starts. "
        f"The dense matrix takes {in_bytes(dense.nbytes)}."
    )
    width = max(array.shape[1] + 4 + max(array.nnz, len(array.indptr)), 18)
    with figure(title, legend, 1 + (4.2 if is_narrow() else 7.6) / width * max(len(dense), 5)) as fig:
        axes, left = (
            fig.add_subplot(xlim=(-0.1, width + 0.1), ylim=(max(len(dense), 5) + 0.1, -0.1)),
            dense.shape[1] + 4,
        )
        axes.set_axis_off()
        for (y, x), value in np.ndenumerate(dense):
            _box(axes, x, y, 1, f"{value:.2g}" if stored[y, x] else "", y // r if stored[y, x] else None)
        strips: dict[str, Any] = {
            "data": (array.data.ravel(), np.repeat(rows, r * c), 1, ".2g"),
            "indices": (array.indices, rows, r * c, "d"),
            "indptr": (array.indptr, [*range(len(array.indptr) - 1), None], 1, "d"),
        }
        for y, (name, (values, owners, span, form)) in zip((0, 1.5, 3), strips.items(), strict=True):
            axes.text(left - 0.3, y + 0.5, name, ha="right", va="center")
            for place, (value, row) in enumerate(zip(values, owners, strict=True)):
                _box(axes, left + place * span, y, span, format(value, form), row)
    return fig


def density(record: Record) -> Figure:
    """The time and the memory of each format against density, from `wb.measure.sweep_density`."""
    check_kind(record, "density")
    rows = sorted(record.tables["formats"], key=lambda row: row["density"])
    series = {name: [row for row in rows if row["format"] == name] for name in FORMATS}
    faster, smaller = (_wins(series["csr"], series["numpy"], key) for key in ("median_ms", "bytes"))
    title = f"Our CSR kernel is faster than dense NumPy {faster}, and smaller {smaller}"
    with figure(title, caption(record, "Lines: median. Bands: quartiles"), 4.2) as fig:
        time, memory = panels(fig, [1, 1], sharex=True)
        for name, own in series.items():
            (colour, marker), shares = _STYLES[name], [100 * row["density"] for row in own]
            low, middle, high = 1e3 * spread_of(own, "q1_ms", "median_ms", "q3_ms")
            label = FORMATS[name] + ("" if all(row["agrees"] for row in own) else " (outputs differ)")
            time.plot(shares, middle, color=colour, marker=marker, markersize=5, label=label)
            time.fill_between(shares, low, high, color=colour, alpha=0.2, linewidth=0)
            memory.plot(shares, [row["bytes"] / 1e3 for row in own], color=colour, marker=marker, markersize=5)
        for axes, label in ((time, "Time (µs, log scale)"), (memory, "The matrix (kB, log scale)")):
            log_scale(axes, "x")
            log_scale(axes, "y")
            axes.set(xlabel="Density (%, log scale)", ylabel=label)
            axes.grid(visible=True)
        legend_above(time, time.lines, 2)
    return fig


def clouds(named: Mapping[str, Cloud]) -> Figure:
    """The active sites of up to four clouds in two or three dimensions, side by side."""
    given = list(named.items()) if isinstance(named, Mapping) else []
    if not 0 < len(given) <= _MOST_CLOUDS or not all(isinstance(c, Cloud) and len(c.shape) > 1 for _, c in given):
        raise WorkbenchError(f"Expected up to {_MOST_CLOUDS} clouds in 2-D or 3-D by name, such as {{'input': cloud}}.")
    title = "Active sites: " + ", ".join(
        f"{cloud.occupancy:.1%} of the grid in '{shortened(str(name))}'" for name, cloud in given
    )
    shading = {2: "In 2-D, a site is darker for a longer feature vector.", 3: "In 3-D, colour shows height."}
    legend = " ".join(dict.fromkeys(shading[len(cloud.shape)] for _, cloud in given)) + (
        f" At most {_MOST_DOTS:,} are drawn." * any(len(cloud) > _MOST_DOTS for _, cloud in given)
    )
    with figure(title, legend, 1.4 + min(7.6 / len(given), 4)) as fig:
        for place, (name, cloud) in enumerate(given, 1):
            axes: Any = fig.add_subplot(1, len(given), place, projection="3d" if len(cloud.shape) == 3 else None)
            _dots(axes, cloud, float(np.clip(400 / len(given) / max(cloud.shape), 1, 12)))
            axes.set(**{f"{axis}lim": (-0.5, extent - 0.5) for axis, extent in zip("xyz", cloud.shape, strict=False)})
            axes.set(title=f"{shortened(str(name))}: {counted(len(cloud), 'site')}", aspect="equal")
            axes.tick_params(labelsize=7)
    return fig


def _dots(axes: Any, cloud: Cloud, side: float) -> None:
    some = slice(None, None, 1 + len(cloud) // (_MOST_DOTS + 1))
    places = cloud.coordinates[some].T
    if len(places) == 3:  # in one colour, and with no outlines, its surfaces would merge into a silhouette
        style = {"cmap": "viridis", "edgecolors": INK, "linewidths": 0.15, "depthshade": False}
        axes.scatter(*places, c=places[2], s=(0.7 * side) ** 2, **style)
        axes.view_init(elev=22, azim=-65)
    else:
        lengths = np.nan_to_num(np.linalg.norm(cloud.features[some], axis=1), posinf=0)
        style = {"c": lengths / (lengths.max(initial=0) or 1), "cmap": "Blues", "vmin": -0.8, "vmax": 1}
        axes.scatter(*places, s=side**2, marker="s", linewidths=0, **style)


def _runs(array: CSR | BSR) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(len(array.indptr) - 1), np.diff(array.indptr)


def _box(axes: Axes, x: float, y: float, width: int, text: str, row: int | None) -> None:
    from matplotlib.patches import Rectangle

    colour = "white" if row is None else tint(_COLOURS[row % len(_COLOURS)])
    axes.add_patch(Rectangle((x, y), width, 1, facecolor=colour, edgecolor=INK if text else GREY, linewidth=0.5))
    axes.text(x + width / 2, y + 0.53, text, ha="center", va="center", size=9)


def _wins(ours: Rows, theirs: Rows, key: str) -> str:
    """Up to where the two lines first cross, as they are drawn: straight on logarithmic axes."""
    densities, own = np.log(spread_of(ours, "density", key))
    excess = own - np.log(spread_of(theirs, key)[0])
    if (excess < 0).all():
        return "at every density shown"
    if not (after := int(np.argmax(excess >= 0))):
        return "at no density shown" if (excess >= 0).all() else "at some densities"
    crossing = np.interp(0, excess[after - 1 : after + 1], densities[after - 1 : after + 1])
    return f"up to a density of about {np.exp(crossing):.0%}"
