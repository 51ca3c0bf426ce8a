import ctypes
import mmap
import os
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from tests import emulation
from tests.processors import ISAS, NOT_RUN
from workbench._arithmetic import ceil_div
from workbench.backends import _memory
from workbench.backends.cpu import _backend
from workbench.backends.cpu._target import NAMED, host_target
from workbench.runtime import _collector


def guarded(size, at_end=True):
    """Bytes between two pages that crash the process when touched, flush with one of them."""
    pages = ceil_div(size, mmap.PAGESIZE) + 2
    block = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1) if os.name == "posix" else ():  # Windows has no mprotect, and goes unguarded
        address = ctypes.c_void_p(block.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    inside = block[mmap.PAGESIZE : -mmap.PAGESIZE]
    return inside[len(inside) - size :] if at_end else inside[:size]


def guarded_copy(array, at_end=True, last=False):
    if last:
        return np.moveaxis(guarded_copy(np.moveaxis(array, 1, -1), at_end), -1, 1)
    copy = guarded(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.fixture(autouse=True, scope="package")
def hostile_memory():
    """Arenas and constants lie against a guard page, at either end in turn, and start out full of NaN."""
    rng = np.random.default_rng(0)

    def allocate(size):
        block = guarded(size, at_end=rng.random() < 0.5)
        block[:] = 255
        return block

    with pytest.MonkeyPatch.context() as patch:
        for module in (_collector, _memory):
            patch.setattr(module, "allocate", allocate)
        yield


@pytest.fixture(autouse=True, scope="package")
def arm_in_qemu():
    with emulation.taking_arm_targets():
        yield


def pytest_collection_modifyitems(items):
    """Emulation is slow, so a test with many cases deals them out between the two cores."""
    cases = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("isa") in emulation.NAMES:
            cases[item.function, emulation.NAMES.index(item.callspec.params["isa"])].append(item)
    dropped = set()
    for (function, core), own in cases.items():
        if len(own) > 12 or function.__module__.endswith("test_symbolic"):  # there, each size is another export
            dropped.update(own[core::2])
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(params=["VNNI", "narrow VNNI", *ISAS, *emulation.CORES])
def isa(request, monkeypatch):
    """Narrow VNNI is AVX-VNNI's instruction, in the encoding that the host has."""
    host = host_target()
    if request.param in NAMED:
        target = NAMED[request.param]
    elif "VNNI" not in request.param:
        target = host_target(request.param)
        target = replace(target, vnni=False, features=tuple(x for x in target.features if "vnni" not in x))
    elif not host.vnni:
        pytest.skip(f"{NOT_RUN} VNNI")
    else:
        target = replace(host, isa="avx2", lanes=8, registers=16) if "narrow" in request.param else host
    monkeypatch.setattr(_backend, "host_target", lambda _: target)
    return target
