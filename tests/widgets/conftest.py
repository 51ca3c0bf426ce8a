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
def explore():
    opened = []
    yield lambda *given, **settings: opened.append(wb.explore(*given, **settings)) or opened[-1]
    for each in opened:
        each.close()
