"""The cells and rows that the parts' tables share."""

import numpy as np

from workbench._timing import latencies

MISSED = "**missed**"
ENGINES = {
    "workbench": "Ours",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "onnxruntime-int8": "ONNX Runtime int8",
    "openvino-int8": "OpenVINO int8",
}


def markdown(rows):
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([row.get(heading, "-").replace("|", r"\|") for heading in headings] for row in rows)]
    first, *rest = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def target(text, met):
    """A missed one fails the run."""
    return f"{text}" if met else f"{text}, {MISSED}"


def ratio(speedup):
    return f"{speedup.value:.2f}x ({speedup.low:.2f}-{speedup.high:.2f}){', open' * speedup.is_open}"


def against(speedup, least):
    """The cells of a speed-up and of its target, if it has one."""
    return {"Speed-up": ratio(speedup), "Target": target(f"{least:.2g}x", speedup.value >= least) if least else "-"}


def number(x):
    """With three significant digits or more, so that a reader can divide two of them."""
    return f"{x:,.0f}" if x >= 1000 else f"{x:.1f}" if x >= 100 else f"{x:.2f}" if x >= 1 else f"{x:#.3g}"


def ms(row):
    return number(row["median_ms"])


def seconds(row):
    return number(row["median_ms"] / 1e3)


def size(count):
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"


def with_interval(score):
    return f"{score['accuracy']:.1%} ({score['accuracy_low']:.1%}-{score['accuracy_high']:.1%})"


def error(row):
    """A record has none where the outputs cannot be compared."""
    return "-" if row["error"] is None else f"{row['error']:.0e}"


def on(threads):
    return f"{threads} thread{'s' * (threads > 1)}"


def from_runs(runs):
    """Latencies, as `interleave` gives them, from each contender's seconds in rounds of one run."""
    return latencies({name: [np.array([each]) for each in own] for name, own in runs.items()})


def fastest(rows):
    return min(rows, key=lambda row: row["median_ms"])


def engine_times(rows):
    return {f"{ENGINES[row['engine']]}, ms": ms(row) for row in rows}


def kernel_shares(record):
    """A row for each kind of kernel in a record of `wb.measure.benchmark`. `wb.plots.layers` draws each layer."""
    by_kernel = {}
    for row in record.tables["layers"]:
        by_kernel.setdefault(row["kernel"] if row["multiply_adds"] else "others", []).append(row)
    for kernel, rows in by_kernel.items():
        times, shares = ([row[key] or 0 for row in rows] for key in ("share_of_time", "share_of_peak"))
        yield {
            "Kernel": kernel,
            "Layers": len(rows),
            "Share of the time": f"{sum(times):.0%}",
            "Slowest layer's share": f"{max(times):.1%}",
            "Share of the peak": f"{np.average(shares, weights=times):.0%}" if any(shares) else "-",
            "Worst and best layer": f"{min(shares):.0%}, {max(shares):.0%}" if any(shares) else "-",
        }
