"""The notebooks' controls, in JupyterLab as `workbench lab` starts it."""

import re
import urllib.error
import urllib.request

import nbformat
import pytest
from playwright.sync_api import expect

from tests.widgets.browser import NOTEBOOKS, keep_picture, run_all

pytestmark = pytest.mark.slow


def keep_pictures(page, *names):
    for index, name in enumerate(names):
        keep_picture(page.locator(".wb-panel").nth(index), name)


def add_link(folder, name):
    """To a page of its own. JupyterLab's heading ids keep their capitals, so GitHub's form needs an explicit anchor."""
    docs = folder / NOTEBOOKS.parent / "docs"
    picture = f"![A copied picture](images/{min(docs.glob('images/*.png')).name})"
    (docs / "own.md").write_text("Text\n\n" * 300 + f'<a id="far-down"></a>\n\n## Far down\n\n{picture}\n')
    notebook = nbformat.read(path := folder / NOTEBOOKS / name, 4)
    notebook.cells.append(nbformat.v4.new_markdown_cell("[Our own page](../docs/own.md#far-down)"))
    nbformat.write(notebook, path)
    return "Our own page"


@pytest.mark.photographs
def test_checkboxes_and_slider(page, lab):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{lab}/api/contents")

    run_all(page, f"{lab}/")
    expect(page.get_by_text("Running the compiled function gives")).to_have_count(2)  # the cell, and its output

    expect(page.get_by_text("-> 100 nodes").first).to_be_attached()
    page.get_by_label("fold-batch-norm").uncheck()
    expect(page.get_by_text("-> 152 nodes")).to_be_attached()

    expect(page.get_by_alt_text("80% of the")).to_be_attached()
    for typed in ("half", "130", "-5%", "30%"):
        page.get_by_label("Zeros, typed").fill(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_text("Type a share")).to_have_count(int(typed != "30%"))
        expect(page.get_by_label("Zeros, typed")).to_have_value("30%" if typed == "30%" else "80%")
    expect(page.get_by_alt_text("30% of the")).to_be_attached()
    expect(page.get_by_alt_text(re.compile("Our kernels run .* ONNX Runtime"))).to_be_attached()
    keep_pictures(page, "pass-switches", "pruning-slider")


@pytest.mark.photographs
def test_permutations_layout_steps_and_a_link_to_the_docs(page, lab, tmp_path):
    link = add_link(tmp_path, "04-where-do-the-transposes-go.ipynb")
    run_all(page, f"{lab}/lab/tree/notebooks/04-where-do-the-transposes-go.ipynb")
    expect(page.get_by_text("The same answer, with 0 Transposes")).to_be_attached()

    page.get_by_label("then", exact=True).select_option(label="(0, 3, 1, 2)")
    expect(page.get_by_alt_text("NCHW, the strides are (24, 8, 4, 1)")).to_be_attached()

    expect(page.get_by_alt_text("Step 0, as given")).to_be_attached()
    page.get_by_label("Step, typed").fill("2")
    page.keyboard.press("Enter")
    expect(page.get_by_alt_text("Step 2, after move-transposes: 1 Transpose")).to_be_attached()
    keep_pictures(page, "permutations", "layout-steps")

    page.get_by_role("link", name=link).click()
    expect(page.locator(".jp-MarkdownViewer").get_by_role("heading", name="Far down")).to_be_in_viewport()
    expect(page.get_by_alt_text("A copied picture")).not_to_have_js_property("naturalWidth", 0)
