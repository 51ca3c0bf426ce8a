import re
from urllib.parse import unquote

import pytest

import workbench as wb
from tests import passes_page
from tests.helpers import DATA, ROOT, assert_same, reference
from workbench.cli._parser import build_parser
from workbench.publish._figures import FIGURES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "datasets" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def text_of(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_the_reference_lists_every_public_name():
    for module in (wb, wb.kernels, wb.measure, wb.passes, wb.plots, wb.runtime, wb.sparse, wb.widgets, wb.zoo):
        for name in module.__all__:
            assert f"`{module.__name__.replace('workbench', 'wb')}.{name}" in text_of("reference.md")


def test_the_reference_lists_every_command_and_flag():
    (commands,) = build_parser()._subparsers._group_actions
    page = text_of("reference.md").replace("[no-]", "")
    for name, command in commands.choices.items():
        assert f"workbench {name} " in page
        for action in command._actions[1:]:
            assert not action.option_strings or any(flag in page for flag in action.option_strings), action


def test_every_figure_and_kind_of_record_is_described():
    assert [name for name in FIGURES if f"`{name}`" not in text_of("figures.md")] == []
    kinds = {path.stem.rpartition("-")[0] for path in DATA.glob("records/*.json")}
    assert kinds == set(re.findall(r'`"(\w+)"`', re.search(r"\| `kind` \|.*", text_of("formats.md"))[0]))


@pytest.mark.slow
def test_the_page_on_kernels_runs():
    exec("\n".join(re.findall(r"```python\n(.*?)```", text_of("kernels.md"), re.DOTALL)), scope := {})
    assert scope["mine"].kernels["classifier"].kind == "my_gemm"
    feeds = wb.measure.example_feeds(scope["model"])
    assert_same(scope["mine"].run(feeds), reference(scope["model"], feeds), 1e-4)


def test_the_page_of_passes_is_up_to_date():
    assert passes_page.page() == text_of("passes.md"), "Run `python -m tests.passes_page`."


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda path: path.stem)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = unquote(link).partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], link
