"""A model's time on a GPU, beside PyTorch's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.measure._record import Record
from workbench.plots._figure import figure, panels
from workbench.plots._parts import bars, caption, check_kind, spread_of
from workbench.plots._style import BLUE, GREY, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def gpu(record: Record) -> Figure:
    """Each engine's time for a call, at each batch. `record` is what `python start.py bench --only cuda` saves."""
    check_kind(record, "gpu")
    calls = record.tables["calls"]
    batches = {row["batch"]: [each for each in calls if each["batch"] == row["batch"]] for row in calls}
    peer, *ours = batches[max(batches)]
    best = min(ours, key=lambda row: row["median_ms"])
    title = (
        f"At batch {peer['batch']}, ours takes {best['median_ms']:,.2f} ms in {shortened(best['engine'])}, "
        f"and PyTorch {peer['median_ms']:,.2f} ms"
    )
    with figure(
        title, caption(record, "Medians and quartiles. Drift is from float32"), 2 + 0.45 * (1 + len(ours))
    ) as fig:
        for axes, (batch, rows) in zip(panels(fig, [1] * len(batches)), batches.items(), strict=True):
            times = spread_of(rows, "q1_ms", "median_ms", "q3_ms")
            bars(axes, times, [GREY, *[BLUE] * (len(rows) - 1)], "{:,.2f}")
            names = [
                f"{'Ours, ' * (at > 0)}{shortened(x['engine'])}\ndrift {x['drift']:.2%}" for at, x in enumerate(rows)
            ]
            axes.set_yticks(range(len(rows)), names)
            axes.set(xlim=(0, 1.35 * times.max()), xlabel="ms for a call", title=f"Batch {batch}")
            axes.invert_yaxis()
    return fig
