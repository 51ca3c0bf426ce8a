"""The explorer, clicked in JupyterLab."""

import csv
import re

import onnx
import pytest
from playwright.sync_api import expect

from tests.helpers import parse
from tests.widgets.browser import keep_picture, menu, open_cells, run_cell, visit

pytestmark = pytest.mark.slow

NAMES = ["<script>alert(1)</script>", "$x^$", "=1+1"]


@pytest.fixture(autouse=True)
def no_script_fails(page):
    failures = []
    page.on("pageerror", lambda error: failures.append(error) if "blob:" in (error.stack or "") else None)
    page.on("dialog", failures.append)
    yield
    assert failures == []


def card(page, title):
    return page.get_by_role("group", name=title, exact=True)


def settle(page):
    expect(page.locator(".wb-explorer")).to_have_attribute("data-state", "done")


def test_the_notebook(page, lab, tmp_path):
    visit(page, f"{lab}/lab/tree/09-what-did-that-pass-do.ipynb")
    run_cell(page, 0)
    before, after = (page.get_by_role("region", name=side, exact=True) for side in ("Before", "After"))
    expect(after).to_contain_text("After: 100 nodes")
    expect(before.get_by_role("option", name="BatchNormalization").first).to_have_class(re.compile("wb-removed"))
    settle(page)
    expect(card(page, "Error")).to_contain_text("agrees with the original")
    expect(card(page, "Accuracy")).to_contain_text(re.compile(r"9\d\.\d%from 9"))
    expect(card(page, "Peak memory")).to_contain_text(re.compile(r"MBONNX Runtime \d.* MBthe passes \d"))
    page.get_by_role("button", name="Pin", exact=True).click()

    # No number outlives its configuration, not even until Python answers.
    shown = page.get_by_label("fold-batch-norm", exact=True).evaluate(
        "box => (box.click(), document.querySelector('.wb-cards').textContent)"
    )
    assert not re.search(r"\d", shown)
    expect(after).to_contain_text("After: 152 nodes")
    page.get_by_role("button", name="Cancel", exact=True).click()
    expect(page.locator(".wb-status")).to_have_text("Cancelled")
    page.get_by_label("fold-batch-norm", exact=True).evaluate("box => [1, 2, 3, 4, 5, 6, 7].forEach(() => box.click())")
    expect(card(page, "Nodes")).to_contain_text("→ 100")

    page.locator(".wb-explorer").get_by_label("Scope").select_option(label="global")
    page.get_by_role("slider", name="Zeros").fill("0.6")
    settle(page)
    expect(card(page, "Error")).to_contain_text("differs from the original")
    expect(card(page, "Latency")).to_contain_text(re.compile(r"\d msONNX Runtime \d"))
    page.get_by_role("button", name="Pin", exact=True).click()
    expect(page.get_by_role("row", name="60% zeros, global")).to_be_visible()
    expect(page.get_by_alt_text("The fastest is")).to_be_visible()

    after.get_by_role("option", name="Conv").nth(2).click()
    node = page.get_by_role("tabpanel", name="Node")
    expect(node).to_contain_text("float32[N, 16, 32, 32]")
    expect(node.get_by_alt_text("is zero")).to_have_count(2)
    expect(node.locator("pre")).to_contain_text(re.compile("fmadd|mulps|fmla"))
    keep_picture(page.locator(".wb-explorer"), "explorer")

    page.get_by_role("tab", name="Take away").click()
    expect(page.get_by_text("wb.prune(model, sparsity=0.6, scope='global')")).to_be_visible()
    page.get_by_role("button", name="Export").click()
    expect(page.get_by_text("Exported to exported.")).to_be_visible()
    assert (tmp_path / "my notebooks" / "exported" / "model.onnx").is_file()

    page.get_by_role("tab", name="Pinned").click()
    page.get_by_role("button", name="Show default").click()
    expect(page.get_by_role("slider", name="Zeros")).to_have_value("0")
    expect(card(page, "Nodes")).to_contain_text("→ 100")
    page.get_by_role("button", name="Next step").click()
    expect(page.get_by_text(re.compile(r"Step 1 of \d+: identities, at the Dropout"))).to_be_visible()
    expect(before.get_by_role("option", selected=True)).to_have_accessible_name(re.compile("Dropout.*removed"))


def test_a_pass_of_ones_own_in_the_dark_and_by_keyboard(page, lab):
    visit(page, f"{lab}/lab/tree/10-can-i-write-my-own-pass.ipynb")
    menu(page, "Settings", "Theme", "JupyterLab Dark")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    run_cell(page, 0)
    run_cell(page, 1)
    after = page.get_by_role("region", name="After", exact=True)
    settle(page)
    expect(page.locator(".wb-explorer")).to_have_css("background-color", "rgb(33, 33, 33)")

    boxes = after.get_by_role("option").count()
    expect(after.get_by_role("option", name="more of the").first).to_be_attached()
    page.get_by_label("Find a node").fill("layers.3/mlp/activation_fn/Div")
    page.keyboard.press("Enter")
    expect(after.get_by_role("option", selected=True)).to_have_accessible_name(re.compile("^Mul.*Div"))
    assert after.get_by_role("option").count() > boxes  # it was folded away
    expect(page.get_by_role("tabpanel", name="Node")).to_contain_text("It runs in the kernel 'product, float32'")
    keep_picture(page.locator(".wb-explorer"), "own-pass")

    after.get_by_role("listbox").focus()
    scene = after.locator("svg > g")
    for key in ("+", "ArrowLeft", "Home"):
        place = scene.get_attribute("transform")
        page.keyboard.press(key)
        expect(scene).not_to_have_attribute("transform", place)
    page.keyboard.press("Enter")
    expect(page.get_by_role("tabpanel", name="Node")).to_contain_text("float32[N, 3, 64, 64]")

    page.get_by_label("exact of divide-to-multiply").focus()
    page.keyboard.press("Space")
    page.get_by_role("tab", name="Node").press("ArrowRight")
    expect(page.get_by_role("cell", name="only a power of two")).to_have_count(4)

    run_cell(page, 3)  # a new pass shows up in the explorer that is open
    page.get_by_label("careless", exact=True).check()
    expect(page.locator(".wb-note")).to_contain_text(
        re.compile("The pass 'careless' goes wrong at rewrite 1.*Div_output_0")
    )


def test_a_pass_that_raises_and_hostile_names(page, lab, tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) { a = Neg(x) b = Identity(a) y = Abs(b) }")
    for node, name in zip(proto.graph.node, NAMES, strict=True):
        node.name = name
    onnx.save(proto, tmp_path / "my notebooks" / "m.onnx")
    cell = """import workbench as wb
wb.passes.define("raises")(lambda node, edit: 1 / 0)
wb.passes.define("declines")(lambda node, edit: edit.decline(node.name))
wb.explore(wb.load("m.onnx"), passes=["declines", "identities"])"""
    open_cells(page, lab, tmp_path, cell)
    run_cell(page, 0)
    settle(page)
    page.get_by_role("tab", name="Declined").click()
    for name in NAMES:
        expect(page.locator(".wb-name").get_by_text(name, exact=True).first).to_be_visible()
    expect(page.get_by_role("cell", name=NAMES[0], exact=True)).to_have_count(2)

    page.get_by_label("raises", exact=True).check()
    expect(page.locator(".wb-alert")).to_contain_text(
        f"'raises' failed at the Neg node '{NAMES[0]}'. ZeroDivisionError"
    )
    expect(page.get_by_text("After: 2 nodes")).to_be_visible()
    expect(card(page, "Nodes")).not_to_contain_text("2")
    page.get_by_label("raises", exact=True).uncheck()
    for _ in range(4):
        page.get_by_label("Move identities up").press("Enter")
    page.get_by_role("tab", name="Take away").click()
    expect(page.get_by_text("passes=['identities', 'declines']")).to_be_visible()
    expect(page.locator(".wb-alert")).to_be_hidden()

    page.get_by_role("button", name="Export").click()
    expect(page.get_by_text("Exported to")).to_be_visible()
    with open(tmp_path / "my notebooks" / "exported" / "declined.csv", encoding="utf-8-sig") as file:
        assert [row["Node"] for row in csv.DictReader(file)] == [NAMES[0], "'=1+1"]
    assert "&lt;script&gt;" in (picture := (tmp_path / "my notebooks" / "exported" / "graph.svg").read_text())
    assert "<script>" not in picture
