"""Building small models, and the reference that results are held to."""

import contextlib
import io
import os
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper

import workbench as wb
from workbench.constants import _storage, _stream, _tiler

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
HOSTILE = '<script>$x^$="\x1b[2J'


def shared_data(name):
    root = os.environ.get("WORKBENCH_TEST_DATA")
    return Path(root, name) if root and Path(root, name).is_dir() else None


def noise(*shape, seed=0, zeros=0.0):
    rng = np.random.default_rng([seed, *shape])
    return np.where(rng.random(shape) < zeros, 0, rng.standard_normal(shape)).astype(np.float32)


def parse(text, opset=17, **weights):
    """A model from the text of its graph. Each node is named after its first output."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    proto.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), name) for name, a in weights.items())
    for node in proto.graph.node:
        node.name = node.output[0]
    return proto


def dims(shape):
    return ",".join(map(str, shape))


def session(model):
    """ONNX Runtime with its optimisations off, opened without any of the workbench's help."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    model = model.to_onnx() if isinstance(model, wb.Model) else model
    return ort.InferenceSession(str(model) if isinstance(model, Path) else model.SerializeToString(), options)


def reference(model, feeds):
    opened = session(model)
    return dict(zip([output.name for output in opened.get_outputs()], opened.run(None, feeds), strict=True))


def feeds_for(proto, size=2, seed=0):
    optional = {tensor.name for tensor in proto.graph.initializer}
    return {
        value.name: noise(*(d.dim_value or size for d in value.type.tensor_type.shape.dim), seed=seed + index)
        for index, value in enumerate(proto.graph.input)
        if value.name not in optional
    }


def assert_same(outputs, expected, tolerance=1e-5):
    """Names, order, types and shapes are equal, and values within `tolerance` of the largest."""
    assert list(outputs) == list(expected)
    for name, want in expected.items():
        largest = np.abs(want[np.isfinite(want)].astype(float)).max(initial=0)
        np.testing.assert_allclose(outputs[name], want, rtol=0, atol=tolerance * largest, err_msg=name, strict=True)


def op_types(model):
    return [node.op_type for node in model.to_onnx().graph.node]


def opsets(proto):
    return [(each.domain, each.version) for each in proto.opset_import]


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.to_onnx().graph.initializer}


def optimized(proto, feeds=None, **options):
    """Optimise, and check what every pass must keep."""
    result = wb.optimize(wb.load(proto), **options)
    after = result.model.to_onnx()
    onnx.checker.check_model(after, full_check=True)
    assert list(after.graph.input) == list(proto.graph.input)
    assert list(after.graph.output) == list(proto.graph.output)
    assert opsets(after) == opsets(proto)
    feeds = feeds_for(proto) if feeds is None else feeds
    assert_same(reference(after, feeds), reference(proto, feeds))
    return result


def refusals(result):
    return "\n".join(event.detail for event in result.report.refusals)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def saved(model, folder, **options):
    """The bytes of each file that saving gives."""
    folder.mkdir()
    wb.save(model, folder / "m.onnx", **options)
    return contents(folder)


@contextlib.contextmanager
def tiny_chunks(tile=256):
    """Small constants are then cut as large ones are."""
    with (
        mock.patch.multiple(_tiler, TILE_BYTES=tile),
        mock.patch.multiple(_stream, SLAB_BYTES=4 * tile, JOB_BYTES=tile // 8),
        mock.patch.multiple(_storage, GAP_BYTES=min(tile // 16, 64), WINDOW_BYTES=tile // 2),
    ):
        yield


@contextlib.contextmanager
def allocating_less_than(limit):
    """Counts NumPy's arrays, and the pages that the workbench maps for itself."""
    mapped, allocate = [], _stream._allocate

    def counting(*arguments):
        mapped.append((array := allocate(*arguments)).nbytes)
        return array

    tracemalloc.start()
    try:
        with mock.patch.object(_stream, "_allocate", counting):
            yield
        assert tracemalloc.get_traced_memory()[1] + sum(mapped) < limit
    finally:
        tracemalloc.stop()


def small_network():
    """A stem, one inverted residual block and a classifier."""
    return parse(
        """net (float[N,3,12,12] x) => (float[N,5] y) {
            stem = Conv<strides=[2,2], pads=[0,0,1,1]>(x, w0)
            expand = Conv(stem, w1)
            relu = Relu(expand)
            depthwise = Conv<group=24, pads=[1,1,1,1]>(relu, w2)
            project = Conv(depthwise, w3)
            sum = Add(project, stem)
            pool = GlobalAveragePool(sum)
            flat = Flatten(pool)
            y = Gemm<transB=1>(flat, w4)
        }""",
        w0=noise(8, 3, 3, 3),
        w1=noise(24, 8, 1, 1),
        w2=noise(24, 1, 3, 3),
        w3=10 * noise(8, 24, 1, 1),
        w4=noise(5, 8),
    )


def irregular_graph(count):
    """With no block that repeats, and edges that skip."""
    rng, lines = np.random.default_rng(0), []
    for at in range(1, count + 1):
        op = rng.choice(["Abs", "Add", "Identity", "Mul", "Neg", "Relu", "Sub", "Tanh"])
        other = f", v{max(at - rng.integers(2, 12), 0)}" if op in ("Add", "Mul", "Sub") else ""
        lines.append(f"v{at} = {op}(v{at - 1}{other})")
    return parse(f"irregular (float[1,8] v0) => (float[1,8] v{count}) {{ {' '.join(lines)} }}")


def small_png(png):
    """In 256 colours. The default way to choose them would lose one that only a few markers have."""
    from PIL import Image

    image = (
        Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    )
    image.save(file := io.BytesIO(), "png", optimize=True)
    return file.getvalue()
