import ctypes

import numpy as np
import pytest

from tests.backends.conftest import guarded_copy
from tests.processors import ISAS
from workbench.backends.cpu._target import host_target
from workbench.sparse import _operators
from workbench.sparse.native import _dense_results, _engine, _merge, _product, _unary

ROUTINES = {
    _dense_results: "multiply scatter",
    _merge: "merge fill",
    _product: "product count_terms fill_product",
    _unary: "relu scale flatten count_columns transpose",
}


@pytest.fixture(scope="module", params=[*ISAS, "interpreter"])
def backend(request):
    """Native code gets each of its arrays against a guard page, at either end in turn."""
    rng = np.random.default_rng(0)

    def guarding(routine):
        def call(target, *arguments, **static):
            copies = [guarded_copy(x, rng.random() < 0.7) if isinstance(x, np.ndarray) else x for x in arguments]
            routine(target, *copies, **static)
            for array, copy in zip(arguments, copies, strict=True):
                if isinstance(array, np.ndarray):
                    ctypes.memmove(array.ctypes.data, copy.ctypes.data, array.nbytes)

        return call

    with pytest.MonkeyPatch.context() as patch:
        if request.param != "interpreter":
            patch.setattr(_operators, "native_engine", lambda: _engine.NativeEngine(host_target(request.param)))
        for module, names in ROUTINES.items():
            for name in names.split():
                patch.setattr(module, name, guarding(getattr(module, name)))
        yield "interpreter" if request.param == "interpreter" else "cpu"
