import re
from urllib.parse import unquote

import pytest

import workbench as wb
from benchmarks import _results, cuda
from tests import passes_page
from tests.helpers import DATA, ROOT
from workbench.backends.cpu._target import NAMED
from workbench.cli._parser import build_parser
from workbench.publish._figures import FIGURES
from workbench.runtime.export._entry import Status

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


def test_every_target_and_status_is_described():
    names = [*NAMED, *(f"MODEL_{each.name}" for each in list(Status)[1:])]
    assert [name for name in names if f"`{name}`" not in text_of("exporting.md")] == []


def test_the_gpus_pages_show_its_saved_measurement_or_say_that_there_is_none():
    record = wb.measure.Record.load(cuda.SAVED) if cuda.SAVED.exists() else None
    saved = [each for each in _results.load(_results.FOLDER) if each.name == "gpu"]
    assert saved == ([] if record is None else [cuda.results_of(record)])
    assert record is None or "simulated" not in record.settings["target"]
    for page in ("README.md", "docs/cuda.md", "docs/benchmarks.md"):
        assert ("has not been run on a GPU" in (ROOT / page).read_text(encoding="utf-8")) == (record is None), page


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
            if page.suffix == ".ipynb":  # JupyterLab gives a heading another id than GitHub does
                assert f'<a id="{anchor}">' in target.read_text(encoding="utf-8"), link
