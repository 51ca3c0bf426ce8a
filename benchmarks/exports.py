"""The targets for other people's models: real exports, beside onnxsim, onnxslim and ONNX Runtime."""

import statistics
import time

import workbench as wb
from benchmarks import _exports
from benchmarks._results import Results
from benchmarks._table import against, engine_times, from_runs, on, ratio, seconds, target
from tests.helpers import noise, parse
from tests.round_trip import faults
from workbench._timing import speedup
from workbench.measure._launch import scratch_folder
from workbench.measure._quality import checker
from workbench.runtime._examples import shapes_of

PEERS, SPEEDUP, MOST_SCALING = ("onnxsim", "onnxslim"), 0.9, 12
COMPARED = ("Nodes left", "nodes", 1, 0), ("Seconds", "seconds", 1, 1), ("Peak, MB", "peak_bytes", 1e6, 0)
TEXT_MODELS = r"GPT-2|MiniLM, (traced|dynamo|the hub)"


def file_bytes(path):
    return sum(each.stat().st_size for each in path.parent.glob(f"{path.name}*"))


def simplifying(results, pattern, within):
    for export, path in _exports.found(pattern):
        with scratch_folder(within) as folder:
            found, fallbacks = faults(path, [export.feeds(0), export.feeds(1)], folder / "out.onnx", export.tolerance)
            growth = file_bytes(folder / "out.onnx") / file_bytes(path)
        repeats = 5 if file_bytes(path) < 30e6 else 1  # on a small file the tools are close
        runs = wb.measure.compare_pipelines(path, ["lazy"], peers=PEERS, repeats=repeats, folder=within).tables["runs"]
        results.check(not found, f"{export.name}: the round trip has no fault (found: {', '.join(found)})")
        row = {"Export": export.name, "Nodes": f"{sum(1 for _ in wb.load(path)._ir.graph.all_nodes()):,}"}
        for heading, key, scale, digits in COMPARED:
            ours, *theirs = (None if run["reason"] else run[key] for run in runs)
            cell = " / ".join("-" if x is None else f"{x / scale:,.{digits}f}" for x in (ours, *theirs))
            row[heading] = target(cell, ours is not None and all(x is None or x >= ours for x in theirs))
        row |= {"Our file's size": target(f"{growth:.3f}x", growth <= 1), "Fallback nodes": fallbacks}
        results.add(f"Simplifying, as ours / {' / '.join(PEERS)}", row)


def long_graph(nodes):
    """Blocks of ten nodes, with work for the folder, the Transposes' passes, the shapes and the layers."""
    block = """a{n} = Transpose<perm=[0,2,3,1]>(x{n})  b{n} = Relu(a{n})  c{n} = Transpose<perm=[0,3,1,2]>(b{n})
        k{n} = Mul(w, half)  d{n} = Conv(c{n}, k{n})  e{n} = Add(d{n}, bias)  s{n} = Shape(e{n})
        f{n} = Reshape(e{n}, s{n})  g{n} = Identity(f{n})  x{m} = Add(g{n}, x{n})"""
    body = " ".join(block.format(n=n, m=n + 1) for n in range(nodes // 10))
    text = f"long (float[N,4,6,6] x0) => (float[N,4,6,6] x{nodes // 10}) {{ {body} }}"
    return wb.load(parse(text, w=noise(4, 4, 1, 1), half=noise(1), bias=noise(4, 1, 1)))


def scaling(results):
    def timed(model):
        start = time.perf_counter()
        report = wb.optimize(model).report
        assert report.nodes_after <= 0.3 * report.nodes_before
        return time.perf_counter() - start

    small, large = long_graph(5_000), long_graph(50_000)
    # Ten runs of the small graph take as long as one of the large, so both meet the same drift.
    rounds = [(statistics.mean(timed(small) for _ in range(10)), timed(large)) for _ in range(3)]
    short, long = from_runs(dict(enumerate(zip(*rounds, strict=True)))).values()
    growth = speedup(short, long)
    row = {"5,000 nodes, s": seconds(short), "50,000 nodes, s": seconds(long), "Their ratio": ratio(growth)}
    row["Target"] = target(f"At most {MOST_SCALING}x", growth.value <= MOST_SCALING)
    results.add("How the time of `optimize` grows with the graph", row)


def speed(results, pattern):
    for export, path in _exports.found(f"(?={TEXT_MODELS}).*(?:{pattern})"):
        model = wb.load(path)
        feeds = _exports.tokens(0, "token_type_ids" in export.feeds(0), 128)
        late = wb.compile_without_constants(model, shapes_of(feeds))
        late.collect_constants(model)
        right = checker(model, feeds)(late.run(feeds))["agrees"] and not late.fallback_nodes
        results.check(right, f"{export.name}: compiled without constants, it agrees and no node falls back")
        del late
        for length, threads in ((32, 1), (128, 1), (128, 2)):
            shapes = dict.fromkeys(feeds, (1, length))
            record = wb.measure.benchmark(model, shapes, threads=threads, engines=["workbench", "onnxruntime"])
            ours, peer = rows = record.tables["engines"]
            results.check_engine(ours, f"{export.name}, {length} tokens, {on(threads)}")
            row = {"Export": export.name, "Tokens": length, "Threads": threads} | engine_times(rows)
            results.add("Latency of the text models at batch 1", row | against(speedup(ours, peer), SPEEDUP))


def main(pattern, within):
    simplifying(results := Results("exports"), pattern, within)
    speed(results, pattern)
    scaling(results)
    yield results
