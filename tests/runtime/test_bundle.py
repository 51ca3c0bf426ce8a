import dataclasses
import itertools
import math
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import HOSTILE, parse, small_network
from tests.runtime.networks import BACKENDS, NETWORKS, block, mixed
from workbench.backends._stage import Lifetime
from workbench.runtime._planner import place


def region(bundle, name):
    return [symbol for symbol in bundle.symbols if symbol.region == name]


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 8), st.integers(0, 4)), max_size=12))
def test_buffers_alive_together_never_overlap(drawn):
    buffers = [Lifetime("", size, first, first + length) for size, first, length in drawn]
    offsets, total = place(buffers)
    for step in range(13):
        taken = np.zeros(total, int)
        for buffer, offset in zip(buffers, offsets, strict=True):
            assert offset % 64 == 0
            assert offset + buffer.size <= total
            taken[offset : offset + buffer.size] += buffer.first <= step <= buffer.last
        assert taken.max(initial=0) <= 1


@pytest.mark.parametrize(("sizes", "peak"), [([1] * 10, 2), ([4, 3, 3, 4], 7)])
def test_a_chain_takes_no_more_than_its_peak(sizes, peak):
    """With the second, placing the largest first takes 10."""
    assert place([Lifetime("", 64 * size, step, step + 1) for step, size in enumerate(sizes)])[1] == 64 * peak


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("network", NETWORKS)
def test_symbols_are_aligned_and_apart(network, backend):
    bundle = wb.compile(wb.load(network(0)), backend=backend, sparse=True).bundle
    sizes = {"constants": bundle.constant_bytes, "io": bundle.io_bytes, "activations": bundle.activation_bytes}
    for name, size in sizes.items():
        assert all(s.offset % 64 == 0 and s.offset + s.size <= size for s in region(bundle, name))
        for a, b in itertools.combinations(region(bundle, name), 2):
            apart = a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
            assert apart or a.last < b.first or b.last < a.first


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("zeros", [0, 0.9])
def test_constants_lie_where_the_table_says(backend, zeros):
    fn = wb.compile(wb.load(block(0, zeros)), backend=backend)
    arrays = list(fn._instance.constants.values())
    base = arrays[0].ctypes.data
    assert base % 64 == 0
    assert [(s.offset, s.size) for s in region(fn.bundle, "constants")] == [
        (array.ctypes.data - base, array.nbytes) for array in arrays
    ]
    planned = wb.compile_without_constants(wb.load(block(1)), backend=backend, plan=fn.report.layers).bundle
    assert fn.bundle.constant_bytes <= planned.constant_bytes <= fn.bundle.constant_bytes + 512


def test_what_the_regions_hold():
    bundle = wb.compile_without_constants(wb.load(mixed(0))).bundle
    assert [(s.name, s.kind) for s in region(bundle, "constants")] == [
        ("table", "plain"),
        ("w", "dense"),
        ("gain", "plain"),
    ]
    assert [(s.name, s.kind, s.size) for s in region(bundle, "io")] == [("x", "input", 320), ("y", "output", 320)]
    assert {(s.name, s.kind) for s in region(bundle, "activations")} == {
        *itertools.product("ab", ["between stages"]),
        ("c", "ONNX Runtime"),
    }


def test_a_value_of_unknown_size_is_owned_up_to():
    model = wb.load(parse("g (float[4] x) => (int64 y) { n = NonZero(x)  y = ReduceSum<keepdims=0>(n) }"))
    assert wb.compile(model).bundle.unsized == ("n",)


def test_the_view_is_read_only_and_escaped():
    proto = small_network()
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = HOSTILE
    bundle = wb.compile(wb.load(proto)).bundle
    for thing, field in ((bundle, "symbols"), (bundle.symbols[0], "offset")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(thing, field, 0)
    assert "&lt;script&gt;" in bundle._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_mobilenets_arena_is_within_a_tenth_of_its_live_bytes(imagenet, threads):
    """The live bytes come from ONNX's shapes. A Conv that ends in a Clip writes only the Clip's result."""
    proto = onnx.load(imagenet / "mobilenetv2.onnx")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    del proto.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(proto).graph
    size = {v.name: 4 * math.prod(d.dim_value for d in v.type.tensor_type.shape.dim) for v in graph.value_info}
    last = {name: step for step, node in enumerate(graph.node) for name in node.input}
    born = {node.output[0]: step for step, node in enumerate(graph.node)}
    convolutions = [step for step, node in enumerate(graph.node) if node.op_type == "Conv"]
    peak = max(sum(n for name, n in size.items() if born[name] <= step <= last[name]) for step in convolutions)
    with mock.patch("workbench.backends.cpu._steps.is_block", return_value=False):
        assert peak <= wb.compile_without_constants(wb.load(proto), threads=threads).bundle.arena_bytes <= 1.1 * peak
    isa = dataclasses.replace(wb.kernels.target(), l2=2**20)  # bands that fit in less would repeat too much work
    in_bands = wb.compile_without_constants(wb.load(proto), threads=threads, isa=isa).bundle
    assert in_bands.arena_bytes <= min(1.1 * in_bands.peak_live_bytes, 0.6 * peak)
