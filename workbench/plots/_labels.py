"""Labels beside points that lie close together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from workbench.plots._style import GREY, halo

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLACES = [(x, y) for rise in (0, 9, 20, 31, 42) for y in dict.fromkeys((rise, -rise)) for x in (8, -8)]  # in points


def label_points(axes: Axes, points: Sequence[tuple[tuple[float, float], str]]) -> None:
    """Each label takes the nearest place that is free. A point with no text is only kept clear."""
    from matplotlib.transforms import Bbox

    shown = [(place, text) for place, text in points if axes.viewLim.contains(*place)]
    taken = [Bbox([axes.transData.transform(place)] * 2).padded(0.06 * axes.figure.dpi) for place, _ in shown]
    for place, text in (point for point in shown if point[1]):
        label = axes.annotate(text, place, _PLACES[0], textcoords="offset points", va="center", size=9)
        for x, y in (*_PLACES, _PLACES[0]):
            label.set(position=(x, y), horizontalalignment="left" if x > 0 else "right")
            box = label.get_window_extent()
            if axes.bbox.count_contains(box.corners()) == 4 and not box.count_overlaps(taken):
                break
        label.set(path_effects=halo(), in_layout=False)
        taken.append(box)
        if y:  # a line says which point it is of
            line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.6, "shrinkA": 0, "shrinkB": 4}
            axes.annotate("", place, (x, y), textcoords="offset points", arrowprops=line).set_in_layout(False)
