import gc
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if not os.path.exists("/dev/nvidiactl"):  # without a GPU, the CUDA kernels run in Triton's interpreter
    os.environ.setdefault("TRITON_INTERPRET", "1")

from unittest import mock

import pytest
from hypothesis import settings

import workbench as wb
from tests.helpers import shared_data
from tests.processors import NOT_RUN
from tests.tiers import FULL
from workbench.backends.cpu._own import _DEFINED
from workbench.passes._registry import BY_NAME

settings.register_profile("full", FULL)
settings.register_profile("quick", FULL, max_examples=10)
settings.load_profile("full")


def pytest_collection_finish():
    """Otherwise up to a quarter of the time goes on looking for garbage in PyTorch's modules and in live graphs."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("it needs Linux or macOS")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI") and NOT_RUN not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"In CI no test may skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def own_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("WORKBENCH_CACHE_MB", raising=False)
        yield


@pytest.fixture(autouse=True)
def own_passes_and_kernels_are_forgotten():
    with mock.patch.dict(BY_NAME), mock.patch.dict(_DEFINED):
        yield


@pytest.fixture(scope="session")
def fashion():
    return wb.load("fashion-mobilenetv2")


@pytest.fixture(scope="session")
def imagenet():
    if (folder := shared_data("imagenet")) is None:
        pytest.skip("WORKBENCH_TEST_DATA does not name a folder with imagenet/ in it")
    return folder
