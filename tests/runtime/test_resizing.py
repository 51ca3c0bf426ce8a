"""Other sizes of a symbolic dimension."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import workbench as wb
from tests.helpers import assert_same, noise, parse, reference
from workbench.runtime._weightless import Weightless

POSITIONS = """g (float[N,T,8] x) => (float[N,T,40] y) {
    t = Shape<start=1, end=2>(x)  table = Mul(positions, gain)  cut = Slice(table, zero, t)  a = Add(x, cut)
    turned = Transpose(w)  y = MatMul(a, turned) }"""


def positional(seed):
    return parse(POSITIONS, positions=noise(50, 8, seed=seed), gain=noise(8), zero=[0], w=noise(40, 8, seed=seed))


@pytest.mark.parametrize("backend", ["cpu", "interpreter"])
def test_a_table_that_was_cut_to_one_length_serves_for_others(backend):
    fn = wb.compile_without_constants(wb.load(positional(0)), {"x": (1, 3, 8)}, backend=backend)
    for seed in (0, 1):
        fn.collect_constants(wb.load(positional(seed)))
        gc.collect()
        for shape in [(1, 3, 8), (2, 50, 8), (1, 1, 8), (0, 2, 8)]:
            feeds = {"x": noise(*shape)}
            assert_same(fn.run(feeds), reference(positional(seed), feeds))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fashion-mobilenetv2", "fashion-mobilenetv2-sparse", "fashion-vit"])
def test_another_batch(name):
    model, feeds = wb.load(name), {"image": noise(3, 3, 64, 64)}
    assert_same(wb.compile(model).run(feeds), reference(model, feeds), 1e-4)


def test_sizes_are_remembered_and_share_their_weights():
    fn, resized = wb.compile(wb.load(positional(0)), {"x": (1, 3, 8)}, backend="interpreter"), Weightless.resized
    with (
        mock.patch.object(Weightless, "resized", autospec=True, side_effect=resized) as spy,
        ThreadPoolExecutor(3) as pool,
    ):
        list(pool.map(lambda length: fn.run({"x": noise(1, length, 8)}), [3, 4, 5] * 4))
        assert spy.call_count == 2
        for length in range(6, 20):
            fn.run({"x": noise(1, length, 8)})
    instances = [fn._instance, *fn._resizer._others.values()]
    assert len(instances) == 9
    assert len({max(each.constants.values(), key=len).ctypes.data for each in instances}) == 1


def test_a_static_size_stays_fixed_and_so_does_a_saved_function(tmp_path):
    fn = wb.compile(wb.load(positional(0)), {"x": (1, 3, 8)})
    with pytest.raises(wb.WorkbenchError, match=r"\(1, 3, 9\) does not fit the input 'x'"):
        fn.run({"x": noise(1, 3, 9)})
    with pytest.raises(wb.WorkbenchError, match="has type float64"):
        fn.run({"x": np.zeros((1, 4, 8))})
    fn.save(tmp_path / "f.wbf")
    with pytest.raises(wb.WorkbenchError, match=r"was compiled for \(1, 3, 8\)"):
        wb.runtime.load(tmp_path / "f.wbf").run({"x": noise(1, 4, 8)})
