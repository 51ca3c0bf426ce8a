"""The sparse operators beside scipy.sparse, and clouds beside dense convolution, on one thread."""

import functools
import math
import tracemalloc

import numpy as np
import onnx
import scipy.sparse as sp

import workbench as wb
from benchmarks._results import Results
from benchmarks._table import against, ms, target
from tests.helpers import dims, noise, parse, weights_of
from workbench._timing import interleave, speedup
from workbench.measure._engines import open_engine


def race(ours, theirs, peer, least, seconds=2):
    times = interleave({"ours": ours, "theirs": theirs}, seconds)
    cells = {"Ours, ms": ms(times["ours"]), f"{peer}, ms": ms(times["theirs"])}
    return cells | against(speedup(times["ours"], times["theirs"]), least)


def products(results, mobilenet):
    """Its 34 pointwise layers in turn, each on a map of its own size."""
    proto = onnx.load(mobilenet)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    shapes = {v.name: v.type.tensor_type.shape.dim for v in onnx.shape_inference.infer_shapes(proto).graph.value_info}
    for zeros in (0.5, 0.8, 0.9):
        weights, layers = weights_of(wb.prune(wb.load(proto), zeros, layers="pointwise", scope="layer").model), []
        for node in proto.graph.node:
            if node.op_type == "Conv" and (w := weights[node.input[1]]).shape[2:] == (1, 1):
                x = noise(w.shape[1], math.prod(dim.dim_value for dim in shapes[node.input[0]][2:]))
                layers.append((wb.sparse.csr(w[:, :, 0, 0]), sp.csr_array(w[:, :, 0, 0]), x))
                np.testing.assert_allclose(wb.sparse.csrmm(layers[-1][0], x), layers[-1][1] @ x, atol=1e-3)

        def ours(layers=layers):
            for a, _, x in layers:
                wb.sparse.csrmm(a, x)

        def theirs(layers=layers):
            for _, a, x in layers:
                a @ x

        row = {"Sparsity": f"{zeros:.0%}"} | race(ours, theirs, "SciPy", 4)
        results.add(f"`csrmm`, summed over MobileNetV2's {len(layers)} pointwise layers", row)


def sparse_results(results):
    peers = {"add": lambda a, b: a + b, "multiply": lambda a, b: a.multiply(b), "matmul": lambda a, b: a @ b}
    for side, density in ((500, 0.1), (5000, 0.005), (100_000, 0.00005)):
        theirs = [sp.random_array((side, side), density=density, dtype="f", rng=seed).tocsr() for seed in (0, 1)]
        ours = [wb.sparse.csr(each) for each in theirs]
        for name, peer in peers.items():
            calls = functools.partial(getattr(wb.sparse, name), *ours), functools.partial(peer, *theirs)
            again = functools.partial(wb.sparse.assemble(name, *ours).compute, *ours)
            for call in (calls[0], again):
                assert abs(call().scipy() - calls[1]()).max() < 1e-4
            case = {"Operator": f"`{name}`", "Rows": f"{side:,}", "Entries in a row": f"{side * density:.0f}"}
            for pattern, call in (("Computed", calls[0]), ("Known", again)):
                row = case | {"Result's pattern": pattern} | race(call, calls[1], "SciPy", 1, 1)
                results.add("Two random square matrices", row)


def clouds(results, channels=32):
    """Sites at random, with the rulebook made in each call. A cloud on surfaces has more pairs, so it is here too."""
    for shape in ((512, 512), (96, 96, 96)):
        count, weight = math.prod(shape) // 100, noise(channels, channels, *[3] * len(shape))
        sites = np.unravel_index(np.random.default_rng(0).choice(math.prod(shape), count, replace=False), shape)
        scattered = wb.sparse.cloud(np.stack(sites, 1), noise(count, channels), shape)
        surfaces = wb.sparse.voxelize(wb.zoo.scene(len(shape), 10**6), 1 / shape[0], origin=0, shape=shape)
        surfaces = wb.sparse.cloud(surfaces.coordinates[:count], noise(min(count, len(surfaces)), channels), shape)
        text = (
            f"g (float[1,{channels},{dims(shape)}] x) => (y) {{ y = Conv<pads=[{dims([1] * 2 * len(shape))}]>(x, w) }}"
        )
        dense = open_engine("onnxruntime", wb.load(parse(text, w=weight)), {}, 1, None)
        for kind, cloud, options in (
            ("Submanifold", scattered, {}),
            ("Submanifold on surfaces", surfaces, {}),
            ("Regular", scattered, {"submanifold": False, "padding": 1}),
        ):
            ours = functools.partial(wb.sparse.convolve, cloud, weight, **options)
            theirs, result = functools.partial(dense.run, {"x": cloud.numpy()[None]}), ours()
            np.testing.assert_allclose(result.features, theirs()["y"][0][:, *result.coordinates.T].T, atol=1e-3)
            row = {"Convolution": kind, "Grid": "x".join(map(str, shape)), "Occupied": f"{cloud.occupancy:.1%}"}
            results.add("Point clouds", row | race(ours, theirs, "ONNX Runtime's dense Conv", 10, 1))

    peaks = []
    for side in (96, 96_000):
        tracemalloc.start()
        wb.sparse.convolve(wb.sparse.cloud(scattered.coordinates, scattered.features, [side] * 3), weight)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    row = {"On 96x96x96": f"{peaks[0] / 1e6:.1f} MB", "On 10⁹ times the cells": f"{peaks[1] / 1e6:.1f} MB"}
    row["Target"] = target("At most 1.1x", peaks[1] <= 1.1 * peaks[0])
    results.add("Peak memory of convolving the same points", row)


def main(mobilenet):
    products(results := Results("sparse"), mobilenet)
    sparse_results(results)
    clouds(results)
    yield results
