"""How a record reads as text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench._display import Table, counted, in_bytes
from workbench._sampling import so_many_of
from workbench._timing import speedup
from workbench.measure._engines import ENGINES, OURS
from workbench.measure._verdicts import compared, fastest

Row = Mapping[str, Any]
Column = tuple[str, str, Callable[[Row], str]]  # the field that must have a value, the heading, and the cell

WAY_NAMES = {"early": "Early", "late": "Late", "cached": "Late, cached", "onnxruntime": ENGINES["onnxruntime"]}
FORMATS = {"numpy": "dense NumPy", "scipy": "CSR in scipy.sparse", "csr": "CSR, ours", "bsr": "4x1 blocks, ours"}


def pictures_of(fields: Row) -> str:
    """How many were scored, and of how many."""
    return so_many_of(fields["pictures"], fields.get("pictures_offered", fields["pictures"]))


_WAY_COLUMN: Column = ("way", "Constants", lambda r: WAY_NAMES.get(r["way"], str(r["way"])))
_TIME_COLUMNS: list[Column] = [
    ("median_ms", "Median ms", lambda r: f"{r['median_ms']:.3f}"),
    ("q1_ms", "Quartiles", lambda r: f"{r['q1_ms']:.3f} - {r['q3_ms']:.3f}"),
    ("speedup", "vs ONNX Runtime", lambda r: f"{r['speedup']:.2f}x ({r['speedup_q1']:.2f} - {r['speedup_q3']:.2f})"),
    ("error", "Error", lambda r: f"{r['error']:.0e}"),
    ("agrees", "Agrees", lambda r: "yes" if r["agrees"] else "NO"),
]
_STICK_COLUMNS: list[Column] = [
    ("bytes", "Stickified", lambda r: in_bytes(r["bytes"])),
    ("padding_bytes", "Of it padding", lambda r: f"{r['padding_bytes'] / (r['bytes'] or 1):.0%}"),
    ("clamped", "Clamped", lambda r: f"{r['clamped']:,}"),
]

# For each table, the columns to show.
_COLUMNS: dict[str, list[Column]] = {
    "engines": [
        ("sparsity", "Zeros", lambda r: f"{r['sparsity']:.0%}"),
        ("engine", "Engine", lambda r: ENGINES.get(r["engine"], r["engine"])),
        *_TIME_COLUMNS,
        ("accuracy", "Accuracy", lambda r: f"{r['accuracy']:.1%}"),
        ("setup_s", "Setup s", lambda r: f"{r['setup_s']:.2f}"),
        ("fallback_nodes", "Fallbacks", lambda r: str(r["fallback_nodes"])),
    ],
    "quality": [
        ("sparsity", "Zeros", lambda r: f"{r['sparsity']:.0%}"),
        ("accuracy", "Accuracy", lambda r: f"{r['accuracy']:.1%}"),
        ("accuracy_low", "95% interval", lambda r: f"{r['accuracy_low']:.1%} - {r['accuracy_high']:.1%}"),
        ("drift", "Drift from the dense outputs", lambda r: f"{r['drift']:.1%}"),
    ],
    "layers": [
        ("name", "Layer", lambda r: r["name"]),
        ("kernel", "Kernel", lambda r: r["kernel"]),
        ("zeros", "Zeros", lambda r: f"{r['zeros']:.0%}"),
        ("median_ms", "ms", lambda r: f"{r['median_ms']:.4f}"),
        ("share_of_time", "Of time", lambda r: f"{r['share_of_time']:.1%}"),
        ("gflops", "GFLOP/s", lambda r: f"{r['gflops']:.1f}"),
        ("share_of_peak", "Of peak", lambda r: f"{r['share_of_peak']:.0%}"),
        ("gb_per_s", "GB/s", lambda r: f"{r['gb_per_s']:.0f}"),
    ],
    "runs": [
        ("tool", "Tool", lambda r: ENGINES.get(r["tool"], r["tool"])),
        ("peak_bytes", "Peak memory", lambda r: in_bytes(r["peak_bytes"])),
        ("seconds", "Seconds", lambda r: f"{r['seconds']:.1f}"),
        ("speedup", "vs ONNX Runtime", lambda r: f"{r['speedup']:.2f}x"),
        ("nodes", "Nodes", lambda r: f"{r['nodes']:,}"),
        ("unfolded", "Unfolded", lambda r: f"{r['unfolded']:,}"),
        ("bytes", "Weights", lambda r: in_bytes(r["bytes"])),
        ("checksum", "Checksum", lambda r: r["checksum"]),
        ("reason", "Not finished", lambda r: f"{r['status']}: {r['reason']}"),
    ],
    "phases": [
        _WAY_COLUMN,
        ("phase", "Phase", lambda r: r["phase"]),
        ("seconds", "Seconds", lambda r: f"{r['seconds']:.3f}"),
        ("least_seconds", "Range", lambda r: f"{r['least_seconds']:.3f} - {r['most_seconds']:.3f}"),
        ("peak_bytes", "Peak memory so far", lambda r: in_bytes(r["peak_bytes"])),
    ],
    "checks": [
        _WAY_COLUMN,
        ("status", "Status", lambda r: r["status"]),
        ("error", "Error", lambda r: f"{r['error']:.0e}"),
        ("agrees", "Agrees with ONNX Runtime", lambda r: "yes" if r["agrees"] else "NO"),
        ("reason", "Why", lambda r: r["reason"]),
    ],
    "outputs": [
        ("name", "Output", lambda r: r["name"]),
        ("error", "Largest error", lambda r: f"{r['error']:.2%}"),
        ("drift", "Drift from float32", lambda r: f"{r['drift']:.2%}"),
        ("note", "Note", lambda r: r["note"]),
    ],
    "storage": [
        ("role", "Kind", lambda r: r["role"]),
        ("values", "Tensors", lambda r: f"{r['values']:,}"),
        ("float32_bytes", "As float32", lambda r: in_bytes(r["float32_bytes"])),
        *_STICK_COLUMNS,
    ],
    "values": [
        ("name", "Tensor", lambda r: r["name"]),
        ("role", "Kind", lambda r: r["role"]),
        ("layout", "Layout", lambda r: r["layout"]),
        ("shape", "Shape", lambda r: r["shape"]),
        *_STICK_COLUMNS,
    ],
    "decoders": [
        ("name", "Function", lambda r: r["name"]),
        ("median", "Tokens a second", lambda r: f"{r['median']:,.0f} ({r['q1']:,.0f} - {r['q3']:,.0f})"),
        ("bytes", "Read for each", lambda r: in_bytes(r["bytes"])),
        ("limit", "Memory's limit", lambda r: f"{r['limit']:,.0f}"),
        ("perplexity", "Perplexity", lambda r: f"{r['perplexity']:,.2f}"),
        ("fallback_nodes", "Fallbacks", lambda r: str(r["fallback_nodes"])),
    ],
    "calls": [
        ("engine", "Engine", lambda r: r["engine"]),
        ("batch", "Batch", lambda r: str(r["batch"])),
        *_TIME_COLUMNS[:2],
        ("speedup", "vs PyTorch", _TIME_COLUMNS[2][2]),
        ("drift", "Drift from float32", lambda r: f"{r['drift']:.2%}"),
        ("accuracy", "Accuracy", lambda r: f"{r['accuracy']:.1%}"),
        ("launches", "Launches", lambda r: str(r["launches"])),
    ],
    "launches": [
        ("engine", "Engine", lambda r: r["engine"]),
        ("batch", "Batch", lambda r: str(r["batch"])),
        ("name", "Kernel", lambda r: r["name"]),
        ("schedule", "Schedule", lambda r: r["schedule"]),
        ("launches", "Launches", lambda r: str(r["launches"])),
        ("ms", "ms in all", lambda r: f"{r['ms']:.4f}"),
    ],
    "models": [
        ("series", "Model", lambda r: r["series"]),
        ("zeros", "Zeros, of all weights", lambda r: f"{r['zeros']:.0%}"),
        ("bytes", "Weights", lambda r: in_bytes(r["bytes"])),
        *_TIME_COLUMNS,
        ("accuracy", "Accuracy", lambda r: f"{r['accuracy']:.1%}"),
        ("accuracy_low", "95% interval", lambda r: f"{r['accuracy_low']:.1%} - {r['accuracy_high']:.1%}"),
        ("fallback_nodes", "Fallbacks", lambda r: str(r["fallback_nodes"])),
    ],
    "points": [
        ("engine", "Engine", lambda r: ENGINES.get(r["engine"], r["engine"])),
        ("what", "Model", lambda r: r["what"] + " (chosen)" * (r["role"] == "chosen")),
        *_TIME_COLUMNS[:3],
        ("agreement", "Agreement", lambda r: f"{r['agreement']:.1%}"),
        ("accuracy", "Accuracy", lambda r: f"{r['accuracy']:.1%}"),
        ("accuracy_low", "90% interval", lambda r: f"{r['accuracy_low']:.1%} - {r['accuracy_high']:.1%}"),
        ("keeps_budget", "Within the budget", lambda r: "yes" if r["keeps_budget"] else "no"),
    ],
    "schedules": [
        ("schedule", "Schedule", lambda r: r["schedule"]),
        ("median_ms", "Median µs", lambda r: f"{1e3 * r['median_ms']:.2f}"),
        ("q1_ms", "Quartiles", lambda r: f"{1e3 * r['q1_ms']:.2f} - {1e3 * r['q3_ms']:.2f}"),
        ("speedup", "vs the first", _TIME_COLUMNS[2][2]),
        ("whole_ms", "All kernels, ms", lambda r: f"{r['whole_ms']:.3f}"),
        *_TIME_COLUMNS[3:],
    ],
    "formats": [
        ("density", "Density", lambda r: f"{r['density']:.1%}"),
        ("format", "Format", lambda r: FORMATS.get(r["format"], r["format"])),
        ("bytes", "Matrix", lambda r: in_bytes(r["bytes"])),
        *_TIME_COLUMNS,
    ],
    "steps": [
        ("step", "Step", lambda r: str(r["step"])),
        ("pass", "After", lambda r: r["pass"]),
        ("nodes", "Nodes", lambda r: f"{r['nodes']:,}"),
        ("transposes", "Transposes", lambda r: f"{r['transposes']:,}"),
        ("bytes", "Moved", lambda r: "at least " * bool(r["unsized"]) + in_bytes(r["bytes"])),
    ],
    "configurations": [
        ("label", "Configuration", lambda r: r["label"]),
        ("nodes", "Nodes", lambda r: f"{r['nodes']:,}"),
        ("bytes", "Weights", lambda r: in_bytes(r["bytes"])),
        ("error", "Error", lambda r: f"{r['error']:.0e}"),
        ("accuracy", "Accuracy", lambda r: f"{r['accuracy']:.1%}"),
        ("pictures", "Images", pictures_of),
        *_TIME_COLUMNS[:3],
        ("compile_s", "Compile s", lambda r: f"{r['compile_s']:.2f}"),
        ("peak_bytes", "Peak memory", lambda r: in_bytes(r["peak_bytes"])),
        ("not_run", "Not compared", lambda r: r["not_run"]),
        ("reason", "Failed", lambda r: r["reason"]),
    ],
    "activations": [
        ("name", "Activation", lambda r: r["name"]),
        ("offset", "Offset", lambda r: f"{r['offset']:,}"),
        ("bytes", "Bytes", lambda r: f"{r['bytes']:,}"),
        ("first", "Steps", lambda r: f"{r['first']} - {r['last']}"),
    ],
    "masks": [
        ("name", "Layer", lambda r: r["name"]),
        ("rows", "Shape", lambda r: f"{r['rows']} x {r['columns']}"),
        ("zeros", "Zeros", lambda r: f"{r['zeros']:.0%}"),
    ],
    "skipped": [("engine", "Engine", lambda r: r["engine"]), ("reason", "Why", lambda r: r["reason"])],
}


def headline(kind: str, machine: Row, settings: Row) -> str:
    what = "GPU benchmark" if kind == "gpu" else kind.capitalize()
    return f"{what} of {settings['model']}: {conditions(kind, machine, settings)}"


def winner(points: Sequence[Row]) -> str:
    """Of a frontier. A peer wins if it is faster, and within the budget or as good as ours."""
    (ours,), quality = (row for row in points if row["role"] == "chosen"), quality_of(points)
    peers = [row for row in points if row["engine"] != OURS]
    good = [row for row in peers if row["keeps_budget"] or row[quality] >= ours[quality]]
    best = fastest(good or peers[:1])
    name = f"{ENGINES.get(best['engine'], best['engine'])} on {best['what']}"
    if speedup(ours, best).high < 1:
        return f"A peer wins: {name} runs {compared(best, ours, 'ours')}"
    missed = ", but on these samples ours is outside it" * (not ours["keeps_budget"])
    return f"Ours runs {compared(ours, best, name)}, the best peer within the budget{missed}"


def quality_of(points: Sequence[Row]) -> str:
    return "accuracy" if "accuracy" in points[0] else "agreement"


def conditions(kind: str, machine: Row, settings: Row) -> str:
    if kind in ("pipelines", "prediction"):
        weights = f"{in_bytes(settings['model_bytes'])} of weights{', stickified' * settings['stickify']}"
        if kind == "prediction":
            return f"{weights}; predicted from shapes, not measured"
        return f"{weights}; {counted(settings['threads'], 'thread')}; {machine['cpu']}"
    if kind in ("plan", "sticks", "zeros"):
        return settings["target"] if kind == "plan" else "counted, not timed"
    if kind == "gpu":
        return f"{settings['inputs']} as inputs; {settings['target']}"
    if kind == "decoding":
        tokens = f"tokens {settings['past']} to {settings['past'] + settings['steps']}"
        scored = f"perplexity on {counted(settings['texts'], 'text')}"
        return f"{tokens}; {scored}; {counted(settings['threads'], 'thread')}; {machine['cpu']}, {settings['isa']}"
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in settings["shapes"].items())
    if kind == "compiling":
        weights = f"{in_bytes(settings['model_bytes'])} of weights"
        return f"{weights}; {shapes}; {counted(settings['threads'], 'thread')}; {machine['cpu']}"
    if kind == "grid":
        return f"{shapes}; against ONNX Runtime on the original; from {machine['cpu']}"
    if kind == "layouts":
        return f"{shapes}; counted from shapes"
    if kind == "stickification":
        return f"{shapes}; simulated in the interpreter"
    passes = "; not the default passes" * ("passes" in settings)
    peers = "; the peers start from the original" * ("original" in settings)
    return f"{shapes}; {counted(settings['threads'], 'thread')}; {machine['cpu']}, {settings['isa']}{passes}{peers}"


def tables(settings: Row, data: Mapping[str, Sequence[Row]]) -> list[Table]:
    titles = {"engines": "Latency", "skipped": "Not measured"}
    if "points" in data:
        titles["points"] = winner(data["points"])
    if "peak_gflops" in settings:
        titles["layers"] = f"Layers, against a measured peak of {peaks(settings)}"
    result = []
    for name, rows in data.items():
        if name in ("samples", "marks", "nodes", "edges"):  # those are for plots
            continue
        columns = [c for c in _COLUMNS.get(name, ()) if any(row.get(c[0]) is not None for row in rows)]
        cells = [["-" if row.get(key) is None else cell(row) for key, _, cell in columns] for row in rows]
        is_long = len(rows) > 12 and name != "points"
        result.append(Table(titles.get(name, name.capitalize()), [title for _, title, _ in columns], cells, is_long))
    return result


def peaks(settings: Mapping[str, Any]) -> str:
    integer = f", or {settings['peak_integer_gops']:.0f} GOP/s in integers" if "peak_integer_gops" in settings else ""
    return f"{settings['peak_gflops']:.0f} GFLOP/s{integer}"
