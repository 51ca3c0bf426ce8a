import pytest

from tests.helpers import tiny_chunks


@pytest.fixture
def tiny():
    with tiny_chunks():
        yield
