import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import allocating_less_than, dims, noise, parse, reference
from tests.tiers import portion

S = wb.sparse


def densely(x, weight, bias, strides, pads):
    text = (
        f"g (float[1,{dims(x.shape)}] x) => (y) {{ y = Conv<strides=[{dims(strides)}], pads=[{dims(pads)}]>(x, w, b) }}"
    )
    return reference(parse(text, w=weight, b=bias), {"x": x[None]})["y"][0]


def test_sparseconvnets_example():
    line = S.cloud([[3], [4]], np.ones((2, 1)), [8])
    for submanifold, sites, pairs in ((True, [3, 4], 4), (False, [1, 2, 3, 4], 6)):
        rules = S.rulebook(line, 3, submanifold=submanifold)
        assert sum(map(len, rules.pairs)) == pairs
        assert S.convolve(line, np.ones((1, 1, 3)), rules=rules).coordinates.ravel().tolist() == sites


@given(st.data(), st.integers(1, 3), st.booleans(), st.sampled_from([0, 3, 40]), st.sampled_from([1, 5, 32, 70]))
@settings(max_examples=portion(50))
def test_convolution_is_the_dense_one_at_active_sites(backend, data, rank, submanifold, count, outputs):
    def each(low, high):
        return np.array([data.draw(st.integers(low, high)) for _ in range(rank)])

    shape, taps, strides, pads = each(1, 9), each(1, 4), each(1, 1 if submanifold else 3), each(0, 2)
    assume(submanifold or (shape + 2 * pads >= taps).all())
    cloud = S.cloud(np.random.default_rng(count).integers(shape, size=(count, rank)), noise(count, 3), shape)
    weight, bias = noise(outputs, 3, *taps), noise(outputs)
    options = {} if submanifold else {"submanifold": False, "stride": strides, "padding": pads}
    result = S.convolve(cloud, weight, bias, backend=backend, **options)

    window = strides, [*taps // 2, *(taps - 1) // 2] if submanifold else [*pads, *pads]
    active = cloud.with_features(np.ones((len(cloud), 1), "f")).numpy()
    active = active if submanifold else densely(active, np.ones((1, 1, *taps), "f"), np.zeros(1, "f"), *window)
    assert result.coordinates.tolist() == np.argwhere(active[0]).tolist()
    expected = densely(cloud.numpy(), weight, bias, *window) * (active > 0)
    np.testing.assert_allclose(result.numpy(), expected, atol=1e-4, strict=True)


def test_voxels_average_their_points():
    points = [[0.1, 0.1], [0.4, 0.2], [1.2, 0.6], [9, 9]]
    cloud = S.voxelize(points, 0.5, [[1], [2], [5], [7]], origin=(0, 0), shape=(4, 4))
    assert (cloud.coordinates.tolist(), cloud.features.tolist()) == ([[0, 0], [2, 1]], [[1.5], [5]])
    whole = S.voxelize(points, (1, 2))
    assert (whole.shape, whole.features.ravel().tolist()) == ((9, 5), [1, 1, 1])


def test_an_empty_cloud(backend):
    empty = S.voxelize(np.empty((0, 3)), 1.0)
    assert S.convolve(empty, noise(4, 1, 3, 3, 3), backend=backend).features.shape == (0, 4)


@pytest.mark.parametrize("dimensions", [2, 3])
def test_memory_follows_the_points_and_not_the_grid(dimensions):
    points, weight = wb.zoo.scene(dimensions, 3000), noise(4, 1, *[3] * dimensions)
    S.convolve(S.voxelize(points, 0.1), weight)
    assert 0 <= points.min() < points.max() <= 1
    with allocating_less_than(10**7):
        cloud = S.convolve(S.voxelize(points, 1e-6), weight, submanifold=False)
    assert np.prod(cloud.shape) > 10**11


def test_bad_input():
    cloud, w = S.cloud([[1, 1]], [[1.0]], (4, 4)), np.ones((2, 1, 3, 3))
    for call, cause in [
        (lambda: S.cloud([[1, 4]], [[1]], (4, 4)), r"Site 0 is at \[1, 4\], outside"),
        (lambda: S.cloud([[1, 1, 1]], [[1]], (4, 4)), r"must be \[site, 2\]"),
        (lambda: S.cloud([[1, 1]], [[1], [2]], (4, 4)), r"features must be \[1, channel\]"),
        (lambda: S.voxelize([[np.nan, 1]], 1), "NaN"),
        (lambda: S.voxelize([[0, 0], [1, 1]], 0), "positive"),
        (lambda: S.voxelize([[0, 0], [1, 1]], 1e-30), "cells"),
        (lambda: S.convolve(cloud, w[:, :, 0]), "weight must be"),
        (lambda: S.convolve(cloud, w, [1]), "bias must"),
        (lambda: S.convolve(cloud, w, stride=2), "submanifold=False"),
        (lambda: S.convolve(cloud, w, dilation=2), "no dilation="),
        (lambda: S.convolve(cloud, w, rules=S.rulebook(cloud, 5)), "not for a window"),
        (lambda: S.convolve(cloud, w, rules=S.rulebook(S.cloud([[0, 0]], [[1]], (4, 4)), 3)), "other sites"),
        (lambda: S.rulebook(cloud, 5, submanifold=False), "does not fit"),
        (lambda: S.rulebook(cloud, 1000), "limit"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            call()
