import subprocess

import pytest

import workbench as wb
from tests import examples
from tests.helpers import ROOT, assert_same, reference
from tests.libraries import STRICT, needs_cc

PAGES = [ROOT / "README.md", ROOT / "datasets" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
KERNELS, EXPORTING = ROOT / "docs" / "kernels.md", ROOT / "docs" / "exporting.md"
PLAIN = [x for x in PAGES if x not in (KERNELS, EXPORTING) and any(each.runs for each in examples.examples_of(x))]


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().replace("/", "-").removeprefix("docs-")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.furnish(tmp_path)
    return lambda page: examples.run(examples.examples_of(page))


@pytest.mark.slow
@pytest.mark.parametrize("page", PLAIN, ids=name_of)
def test_a_pages_examples_run(page, run):
    run(page)


@pytest.mark.slow
def test_the_page_on_kernels_makes_a_right_one(run):
    scope, _ = run(KERNELS)
    assert scope["mine"].kernels["classifier"].kind == "my_gemm"
    feeds = wb.measure.example_feeds(scope["model"])
    assert_same(scope["mine"].run(feeds), reference(scope["model"], feeds), 1e-4)


@pytest.mark.slow
@pytest.mark.posix
@needs_cc
def test_the_page_on_exporting_classifies(run, tmp_path):
    _, printed = run(EXPORTING)
    assert printed.endswith("(the largest is number 9)\n")  # an ankle boot
    call = next(each.code for each in examples.examples_of(EXPORTING) if each.language == "c")
    body = f"int f(const void *weights, size_t weights_bytes) {{ {call} return status; }}"
    (tmp_path / "f.c").write_text(f'#include <stdio.h>\n#include "library/model.h"\n{body}\n')
    subprocess.run(["cc", *STRICT, "-c", "f.c"], check=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_examples_name_real_calls_and_options(page):
    for example in examples.examples_of(page):
        assert example.language, "Give the block a language: python, sh, or text for one that is no example."
        examples.check_unrun(example)
