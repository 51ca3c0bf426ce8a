"""The targets for lazy constants, on models with random weights and the shape of gpt2-large."""

import statistics
import sys

import numpy as np

import workbench as wb
from benchmarks._table import print_targets
from tests.helpers import reference
from workbench.measure._launch import command, scratch_folder
from workbench.measure._pipelines import _describe, job_for
from workbench.measure._process import free_memory, watch

MOST_PEAK, MOST_GROWTH, SPEEDUP, MOST_MISPREDICTED = 300e6, 1.5, 3, 0.15
ROUNDS = 7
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


def rows(folder):
    """Each is what was measured, the figure, the target, and whether it is met."""
    full = folder.source("full.onnx", wb.zoo.gpt2())
    expected = reference(full, TOKENS)["logits"]
    commands = {
        "ours": lambda: folder.optimize(full),
        "peer": lambda: folder.run(command(job_for("onnxruntime", full, folder.output), folder.path)),
    }
    for name, run in commands.items():  # this warms the file cache too
        run()
        error, left = folder.error(expected), _describe(folder.output)["unfolded"]
        met = error < 1e-4 and left <= 1  # the tied embedding's Transpose would grow the model
        yield f"Error of {name}; nodes unfolded", f"{error:.0e}; {left}", "1e-4; 1", met

    traces = {name: [] for name in commands}
    for turn in range(ROUNDS):
        for name in sorted(commands, reverse=bool(turn % 2)):
            traces[name].append(commands[name]())
    ratios = [peer.seconds / ours.seconds for ours, peer in zip(*traces.values(), strict=True)]
    times = " against ".join(f"{statistics.median(t.seconds for t in own):.1f} s" for own in traces.values())
    figure = f"{(ratio := statistics.median(ratios)):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}): {times}"
    yield "Speed-up over ONNX Runtime", figure, f"{SPEEDUP}x", ratio >= SPEEDUP

    tenth = folder.source("tenth.onnx", wb.zoo.gpt2(12, 576))
    single = folder.source("single.onnx", wb.zoo.gpt2(16), side_file=False)
    for options in ([], ["--stickify"]):
        how, runs = ", stickified" * bool(options), {}
        for name, source in {"a tenth": tenth, "1.5 GB in one file": single, "3.1 GB": full}.items():
            runs[name] = run = folder.optimize(source, *options)
            yield (
                f"Peak, {name}{how}",
                f"{run.peak / 1e6:.0f} MB, in {run.seconds:.1f} s",
                "300 MB",
                run.peak <= MOST_PEAK,
            )
        growth = runs["3.1 GB"].peak / runs["a tenth"].peak
        yield f"Growth of the peak{how}", f"{growth:.2f}x", f"{MOST_GROWTH}x", growth <= MOST_GROWTH
        lazy = _describe(folder.output)["checksum"]
        folder.optimize(full, *options, "--constants=eager")
        eager = _describe(folder.output)["checksum"]
        yield f"Checksums of lazy and eager{how}", f"{lazy}, {eager}", "equal", lazy == eager

    for name, source in {"a tenth": tenth, "1.5 GB": single, "3.1 GB": full}.items():
        measured = wb.measure.compare_pipelines(source, stickify=True, folder=folder.path).tables["runs"]
        predicted = wb.measure.predict_memory(wb.load(source), stickify=True).tables["runs"]
        errors = [p["peak_bytes"] / m["peak_bytes"] - 1 for p, m in zip(predicted, measured, strict=True)]
        figure = ", ".join(f"{run['tool']} {error:+.0%}" for run, error in zip(measured, errors, strict=True))
        yield f"Predicted peak, {name}", figure, f"{MOST_MISPREDICTED:.0%}", max(map(abs, errors)) <= MOST_MISPREDICTED


def main(within, peers):
    with scratch_folder(within) as path:
        missed = print_targets(rows(Folder(path)))
        if peers:
            print(wb.measure.compare_pipelines(path / "full.onnx", peers=None, folder=path))
    return missed
