"""Views, against NumPy."""

import numpy as np

from tests.tiers import portion
from workbench.lower._view import View


def offsets(view):
    found = np.array(view.offset)
    for size, stride in view.modes:
        found = np.add.outer(found, np.arange(size) * stride)
    return found.reshape(view.shape)


def factored(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(size := int(rng.choice([n for n in range(1, count + 1) if count % n == 0])))
        count //= size
    return (*shape, count)


def random_views(count):
    """Each with the offsets that NumPy gives for the same changes, or None for a change that no view gives."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        view = View.contiguous(factored(rng, 72))
        array = offsets(view)
        for _ in range(5):
            axis, perm, shape = rng.integers(array.ndim), rng.permutation(array.ndim), factored(rng, array.size)
            kept = range(array.shape[axis])[:: rng.choice([-1, 2, 3])]
            changed, expected = [
                (view.transposed(perm), array.transpose(perm)),
                (view.reshaped(shape), array.reshape(shape)),
                (view.sliced(axis, kept), array.take(kept, axis)),
                (view.broadcast((2, *array.shape)), np.stack([array, array])),
            ][rng.integers(4)]
            view, array = (changed, expected) if changed else (view, array)
            yield changed, expected


def test_a_view_names_the_elements_that_numpy_does():
    cases = list(random_views(portion(500)))
    found = [(view, array) for view, array in cases if view]
    for view, array in found:
        np.testing.assert_array_equal(offsets(view), array, strict=True)
        forward = all(stride > 0 for _, stride in view.modes)
        assert view.covers(72) == (forward and sorted(array.ravel()) == list(range(72)))
    assert len(found) > 0.8 * len(cases)
    assert {view.covers(72) for view, _ in found} == {False, True}


def test_a_view_follows_its_matrix_into_columns():
    cases = [(view, array, columns) for view, array in random_views(portion(300)) if view for columns in (1, 4, 6, 72)]
    found = [(seen, array, columns) for view, array, columns in cases if (seen := view.by_columns(columns, 101))]
    for view, array, columns in found:
        np.testing.assert_array_equal(offsets(view), array % columns * 101 + array // columns, strict=True)
    assert len(found) > 0.6 * len(cases)


def test_merging_two_axes_does_not_stop_that():
    for view, _ in random_views(portion(300)):
        for columns in (1, 4, 6, 72) if view and len(view.axes) > 1 else ():
            if view.by_columns(columns, 101):
                assert view.reshaped((view.shape[0] * view.shape[1], *view.shape[2:])).by_columns(columns, 101)
