import pytest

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
