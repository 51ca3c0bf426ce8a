import numpy as np
import onnx
import pytest

import workbench as wb
from tests.helpers import allocating_less_than, reference, saved, tiny_chunks


@pytest.mark.parametrize(("family", "parameters"), [(wb.zoo.gpt2, 774_030_080), (wb.zoo.mistral, 7_241_732_096)])
def test_the_default_has_the_published_size_and_takes_no_memory(family, parameters):
    with allocating_less_than(30e6):
        model = family()
    sizes = [
        c.nbytes // 4 for name, c in model.constants.items() if not name.startswith("literal") and "scale" not in name
    ]
    assert sum(sizes) == parameters
    assert "random weights" in repr(model)


@pytest.mark.parametrize("family", [wb.zoo.gpt2, wb.zoo.mistral])
def test_it_is_a_valid_causal_model(family):
    model = family(2, 64, heads=8, vocabulary=50)
    onnx.checker.check_model(proto := model.to_onnx(), full_check=True)
    assert "random weights" in proto.doc_string
    first, second = reference(model, {"tokens": np.array([[1, 2, 3, 4], [1, 2, 3, 9]])})["logits"]
    np.testing.assert_allclose(first[:3], second[:3], atol=1e-5)
    assert 0.1 < np.abs(first[3] - second[3]).mean() < 10


def test_the_weights_depend_on_the_seed_alone(tmp_path):
    first = saved(wb.zoo.gpt2(1, 16, vocabulary=50), tmp_path / "a")
    with tiny_chunks():
        assert saved(wb.zoo.gpt2(1, 16, vocabulary=50), tmp_path / "b") == first
    assert saved(wb.zoo.gpt2(1, 16, vocabulary=50, seed=1), tmp_path / "c") != first


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"layers": 0}, "layers"), ({"layers": 10**9}, "limit"), ({"heads": 7}, "7 heads"), ({"seed": -1}, "seed")],
)
def test_bad_sizes(options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.zoo.gpt2(**options)
