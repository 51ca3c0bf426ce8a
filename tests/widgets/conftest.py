from unittest import mock

import pytest

import workbench as wb
from tests.widgets.browser import browsing, chromium, serving


@pytest.fixture
def lab(tmp_path):
    with serving(tmp_path) as address:
        yield address


@pytest.fixture
def page():
    if not chromium():
        pytest.skip("there is no chromium on PATH")
    with browsing() as page:
        yield page


@pytest.fixture
def explore(request, monkeypatch):
    """Only slow tests get a measuring process, which takes seconds to start."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("workbench.measure._measurer.Worker", mock.MagicMock())
    opened = []
    yield lambda *given, **settings: opened.append(wb.explore(*given, **settings)) or opened[-1]
    for each in opened:
        each.close()
