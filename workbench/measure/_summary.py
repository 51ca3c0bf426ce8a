"""How a record reads as text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench._display import Table, counted
from workbench.measure._engines import ENGINES

Row = Mapping[str, Any]

# For each table, the columns to show: the field that must have a value, the heading, and the cell.
_COLUMNS: dict[str, list[tuple[str, str, Callable[[Row], str]]]] = {
    "engines": [
        ("sparsity", "Zeros", lambda r: f"{r['sparsity']:.0%}"),
        ("engine", "Engine", lambda r: ENGINES.get(r["engine"], r["engine"])),
        ("median_ms", "Median ms", lambda r: f"{r['median_ms']:.3f}"),
        ("q1_ms", "Quartiles", lambda r: f"{r['q1_ms']:.3f} - {r['q3_ms']:.3f}"),
        (
            "speedup",
            "vs ONNX Runtime",
            lambda r: f"{r['speedup']:.2f}x ({r['speedup_q1']:.2f} - {r['speedup_q3']:.2f})",
        ),
        ("error", "Error", lambda r: f"{r['error']:.0e}"),
        ("agrees", "Agrees", lambda r: "yes" if r["agrees"] else "NO"),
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
    "skipped": [("engine", "Engine", lambda r: r["engine"]), ("reason", "Why", lambda r: r["reason"])],
}


def headline(kind: str, machine: Row, settings: Row) -> str:
    return f"{kind.capitalize()} of {settings['model']}: {conditions(machine, settings)}"


def conditions(machine: Row, settings: Row) -> str:
    shapes = ", ".join(f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in settings["shapes"].items())
    return f"{shapes}; {counted(settings['threads'], 'thread')}; {machine['cpu']}, {settings['isa']}"


def tables(settings: Row, data: Mapping[str, Sequence[Row]]) -> list[Table]:
    titles = {"engines": "Latency", "quality": "Quality", "skipped": "Not measured"}
    if "peak_gflops" in settings:
        titles["layers"] = f"Layers, against a measured peak of {settings['peak_gflops']:.0f} GFLOP/s"
    result = []
    for name, rows in data.items():
        columns = [c for c in _COLUMNS.get(name, ()) if any(row.get(c[0]) is not None for row in rows)]
        cells = [["-" if row.get(key) is None else cell(row) for key, _, cell in columns] for row in rows]
        result.append(Table(titles.get(name, name), [title for _, title, _ in columns], cells, len(rows) > 12))
    return result
