"""What a decoder's width buys in speed, and costs in perplexity."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench._display import in_bytes
from workbench.measure._record import Record
from workbench.plots._figure import figure, panels
from workbench.plots._parts import bars, caption, check_kind, spread_of
from workbench.plots._style import BLUE, GREY, RED, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def decoding(record: Record) -> Figure:
    """Tokens a second against the limit that memory sets, and perplexity. `record` is from `wb.measure.decoding`."""
    check_kind(record, "decoding")
    rows = record.tables["decoders"]
    best = max(rows, key=lambda row: row["median"])
    title = (
        f"{shortened(best['name'])} decodes {best['median']:,.0f} tokens a second, "
        f"{best['median'] / best['limit']:.0%} of what memory allows"
    )
    legend = (
        "Medians and quartiles. The limit is the best rate at which a plain loop reads as many bytes as a token needs"
    )
    with figure(title, caption(record, legend), 1.3 + 0.45 * len(rows)) as fig:
        speed, quality = panels(fig, [2, 1], sharey=True)
        speeds, (limits,) = spread_of(rows, "q1", "median", "q3"), spread_of(rows, "limit")
        speed.barh(range(len(rows)), limits, height=0.7, fill=False, edgecolor=RED, linestyle="--", label="The limit")
        bars(speed, speeds, BLUE, "{:,.0f}")
        speed.set(xlim=(0, 1.05 * max(limits.max(), speeds.max())), xlabel="Tokens a second")
        speed.set_yticks(range(len(rows)), [f"{shortened(x['name'])}\n{in_bytes(x['bytes'])} a token" for x in rows])
        speed.invert_yaxis()
        speed.legend(loc="best")
        bars(quality, spread_of(rows, *["perplexity"] * 3), GREY, "{:,.1f}")
        quality.set_xlabel("Perplexity (lower is better)")
    return fig
