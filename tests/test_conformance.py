"""A share of ONNX's node test cases. `python start.py bench --only conformance` runs them all."""

from unittest import mock

import numpy as np
import pytest

from tests import conformance

pytestmark = pytest.mark.slow


def test_every_tenth_case():
    results = {name: conformance.verdicts(name) for name in sorted(conformance.cases())[::10]}
    bad = (conformance.WRONG, conformance.CRASHED)
    assert {name: own for name, own in results.items() if set(own.values()) & set(bad)} == {}
    for way in conformance.WAYS:
        assert sum(own[way] == conformance.OURS for own in results.values()) >= 10


def test_a_wrong_result_is_caught():
    with mock.patch("workbench.runtime._instance.Instance.run", return_value={"y": np.zeros((3, 4, 5), np.float32)}):
        assert conformance.verdicts("test_abs", ["cpu"]) == {"cpu": conformance.WRONG}
