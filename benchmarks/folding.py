"""The targets for lazy constants, on models with random weights and the shape of gpt2-large or Mistral-7B."""

import sys

import numpy as np

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, from_runs, seconds, size, target
from tests.helpers import reference
from workbench._timing import speedup
from workbench.measure._launch import command, scratch_folder
from workbench.measure._pipelines import _describe, job_for
from workbench.measure._process import free_memory, watch

MOST_PEAK, MOST_GROWTH, SPEEDUP, MOST_MISPREDICTED = 300e6, 1.5, 3, 0.15
ROUNDS = 7
TOOLS = {name: f"Ours, {name}" for name in ("eager", "deferred", "lazy")} | {"onnxruntime": "ONNX Runtime"}
TOKENS = {"tokens": np.arange(16).reshape(2, 8)}


class Folder:
    def __init__(self, path):
        self.path, self.output = path, path / "out.onnx"

    def source(self, name, model, side_file=True):
        wb.save(model, self.path / name, side_file=side_file)
        return self.path / name

    def run(self, arguments):
        for old in self.path.glob("out.onnx*"):
            old.unlink()
        trace = watch(arguments, 0.9 * free_memory(), self.path / "log")
        assert not trace.status, (self.path / "log").read_text()[-1000:]
        return trace

    def optimize(self, source, *options):
        return self.run([sys.executable, "-m", "workbench", "optimize", source, "-o", self.output, *options])

    def error(self, expected):
        return np.abs(reference(self.output, TOKENS)["logits"] - expected).max() / np.abs(expected).max()


def race(results, folder, full):
    expected = reference(full, TOKENS)["logits"]
    commands = {
        "Ours": lambda: folder.optimize(full),
        "ONNX Runtime": lambda: folder.run(command(job_for("onnxruntime", full, folder.output), folder.path)),
    }
    rows = {}
    for name, run in commands.items():  # this warms the file cache too
        run()
        error, left = folder.error(expected), _describe(folder.output)["unfolded"]
        results.check(error < 1e-4, f"{name}: the error is below 1e-4")
        results.check(left <= 1, f"{name}: all is folded but the tied embedding's Transpose")  # it would grow the model
        rows[name] = {"Error": f"{error:.0e}", "Nodes unfolded": left}

    traces = {name: [] for name in commands}
    for turn in range(ROUNDS):
        for name in sorted(commands, reverse=not turn % 2):
            traces[name].append(commands[name]())
    times = from_runs({name: [trace.seconds for trace in own] for name, own in traces.items()})
    for name, own in traces.items():
        row = {"Tool": name, "Seconds": seconds(times[name])}
        row |= against(speedup(times[name], times["ONNX Runtime"]), SPEEDUP) if name == "Ours" else {}
        row["Peak memory"] = size(max(trace.peak for trace in own))
        results.add(f"Optimising the full model, over {ROUNDS} rounds", row | rows[name])


def peaks(results, folder, sources):
    """`sources` run from the smallest to the full model."""
    for options in ([], ["--stickify"]):
        case, runs = {"Stickified": "Yes" if options else "No"}, []
        for name, source in sources.items():
            runs.append(run := folder.optimize(source, *options))
            row = {"Model": name, **case, "Seconds": f"{run.seconds:.1f}", "Peak memory": size(run.peak)}
            row["Target"] = target(size(MOST_PEAK), run.peak <= MOST_PEAK)
            if len(runs) == len(sources):
                growth = run.peak / runs[0].peak
                row |= {
                    "Over a tenth's": f"{growth:.2f}x",
                    "Growth target": target(f"{MOST_GROWTH}x", growth <= MOST_GROWTH),
                }
            results.add("Our peak memory, by the size of the model", row)
        lazy = _describe(folder.output)["checksum"]
        folder.optimize(source, *options, "--constants=eager")
        is_same = lazy == _describe(folder.output)["checksum"]
        results.check(is_same, f"lazy and eager constants give the same file{' when stickified' * bool(options)}")


def predictions(results, folder, sources):
    for name, source in sources.items():
        measured = wb.measure.compare_pipelines(source, stickify=True, folder=folder.path).tables["runs"]
        predicted = wb.measure.predict_memory(wb.load(source), stickify=True).tables["runs"]
        errors = {m["tool"]: p["peak_bytes"] / m["peak_bytes"] - 1 for p, m in zip(predicted, measured, strict=True)}
        row = {"Model": name} | {tool.capitalize(): f"{error:+z.0%}" for tool, error in errors.items()}
        row["Target"] = target(f"Within {MOST_MISPREDICTED:.0%}", max(map(abs, errors.values())) <= MOST_MISPREDICTED)
        results.add("The error of `predict_memory` for each pipeline's peak, stickified", row)


def every_tool(full, folder):
    results = Results("folding-peers")
    for run in wb.measure.compare_pipelines(full, peers=None, folder=folder).tables["runs"]:
        row = {"Tool": TOOLS.get(run["tool"], run["tool"]), "Peak memory": size(run["peak_bytes"])}
        row |= {"Seconds": f"{run['seconds']:.1f}", "Nodes unfolded": "It failed" if run["reason"] else run["unfolded"]}
        results.add("One run of each tool on the full model", row)
    return results


def main(within, peers):
    with scratch_folder(within) as path:
        results, folder = Results("folding"), Folder(path)
        race(results, folder, full := folder.source("full.onnx", wb.zoo.gpt2()))
        sources = {
            "A tenth": folder.source("tenth.onnx", wb.zoo.gpt2(12, 576)),
            "1.5 GB in one file": folder.source("single.onnx", wb.zoo.gpt2(16), side_file=False),
            "The full 3.1 GB": full,
        }
        peaks(results, folder, sources)
        predictions(results, folder, sources)
        yield results
        if peers:
            yield every_tool(full, path)


def mistral():
    results = Results("mistral")
    for run in wb.measure.predict_memory(wb.zoo.mistral(), stickify=True).tables["runs"]:
        row = {"Pipeline": run["tool"].capitalize(), "Peak memory": size(run["peak_bytes"])}
        results.add("Predicted by `predict_memory`, with `stickify=True`", row)
    yield results
