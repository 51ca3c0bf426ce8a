"""The targets for other people's models: real exports, beside onnxsim, onnxslim and ONNX Runtime."""

import statistics
import time

import workbench as wb
from benchmarks import _exports
from benchmarks._table import print_targets, spread
from tests.helpers import noise, parse
from tests.round_trip import faults
from workbench.measure._launch import scratch_folder
from workbench.measure._quality import checker
from workbench.runtime._examples import shapes_of

PEERS, SPEEDUP, MOST_SCALING = ("onnxsim", "onnxslim"), 0.9, 12
TEXT_MODELS = r"GPT-2|MiniLM, (traced|dynamo|the hub)"


def file_bytes(path):
    return sum(each.stat().st_size for each in path.parent.glob(f"{path.name}*"))


def simplifying(pattern, within):
    print("| Export | Nodes | Left | Seconds | Peak, MB | File | Fallback nodes |\n" + "|---" * 7 + "|")
    missed = 0
    for export, path in _exports.found(pattern):
        with scratch_folder(within) as folder:
            found, fallbacks = faults(path, [export.feeds(0), export.feeds(1)], folder / "out.onnx", export.tolerance)
            growth = file_bytes(folder / "out.onnx") / file_bytes(path)
        repeats = 5 if file_bytes(path) < 30e6 else 1  # on a small file the tools are close
        runs = wb.measure.compare_pipelines(path, ["lazy"], peers=PEERS, repeats=repeats, folder=within).tables["runs"]
        cells = []
        for key, scale, digits in (("nodes", 1, 0), ("seconds", 1, 1), ("peak_bytes", 1e6, 0)):
            ours, *theirs = (None if run["reason"] else run[key] for run in runs)
            cells.append(" / ".join("-" if x is None else f"{x / scale:,.{digits}f}" for x in (ours, *theirs)))
            found += [key] * (ours is None or any(x is not None and x < ours for x in theirs))
        found += ["the file's size"] * (growth > 1)
        nodes = sum(1 for _ in wb.load(path)._ir.graph.all_nodes())
        note = f" MISSED: {', '.join(found)}" * bool(found)
        print(f"| {export.name} | {nodes:,} | {' | '.join(cells)} | {growth:.3f}x | {fallbacks}{note} |", flush=True)
        missed += bool(found)
    return missed


def long_graph(nodes):
    """Blocks of ten nodes, with work for the folder, the Transposes' passes, the shapes and the layers."""
    block = """a{n} = Transpose<perm=[0,2,3,1]>(x{n})  b{n} = Relu(a{n})  c{n} = Transpose<perm=[0,3,1,2]>(b{n})
        k{n} = Mul(w, half)  d{n} = Conv(c{n}, k{n})  e{n} = Add(d{n}, bias)  s{n} = Shape(e{n})
        f{n} = Reshape(e{n}, s{n})  g{n} = Identity(f{n})  x{m} = Add(g{n}, x{n})"""
    body = " ".join(block.format(n=n, m=n + 1) for n in range(nodes // 10))
    text = f"long (float[N,4,6,6] x0) => (float[N,4,6,6] x{nodes // 10}) {{ {body} }}"
    return wb.load(parse(text, w=noise(4, 4, 1, 1), half=noise(1), bias=noise(4, 1, 1)))


def scaling():
    def seconds(model):
        start = time.perf_counter()
        report = wb.optimize(model).report
        assert report.nodes_after <= 0.3 * report.nodes_before
        return time.perf_counter() - start

    small, large = long_graph(5_000), long_graph(50_000)
    # Ten runs of the small graph take as long as one of the large, so both meet the same drift.
    rounds = [(statistics.mean(seconds(small) for _ in range(10)), seconds(large)) for _ in range(3)]
    ratios = sorted(b / a for a, b in rounds)
    times = " against ".join(f"{statistics.median(own):.1f} s" for own in reversed(list(zip(*rounds, strict=True))))
    yield "`optimize` on 50,000 nodes, over 5,000", f"{spread(ratios)}: {times}", "12x", ratios[1] <= MOST_SCALING


def speed(pattern):
    for export, path in _exports.found(f"(?={TEXT_MODELS}).*(?:{pattern})"):
        model = wb.load(path)
        feeds = _exports.tokens(0, "token_type_ids" in export.feeds(0), 128)
        late = wb.compile_without_constants(model, shapes_of(feeds))
        late.collect_constants(model)
        right = checker(model, feeds)(late.run(feeds))["agrees"] and not late.fallback_nodes
        del late
        for length, threads in ((32, 1), (128, 1), (128, 2)):
            shapes = dict.fromkeys(feeds, (1, length))
            record = wb.measure.benchmark(model, shapes, threads=threads, engines=["workbench", "onnxruntime"])
            ours, peer = record.tables["engines"]
            figure = spread([ours[f"speedup{key}"] for key in ("_q1", "", "_q3")])
            figure += f": {ours['median_ms']:.1f} ms against {peer['median_ms']:.1f} ms"
            met = right and ours["agrees"] and not ours["fallback_nodes"] and ours["speedup"] >= SPEEDUP
            yield f"{export.name}; {length} tokens, threads: {threads}", figure, f"{SPEEDUP}x", met


def main(pattern, within):
    return simplifying(pattern, within) + print_targets(speed(pattern)) + print_targets(scaling())
