"""The explorer, clicked in JupyterLab."""

import csv
import re

import onnx
import pytest
from playwright.sync_api import expect

from tests.graph.test_drawing import NESTED
from tests.helpers import parse
from tests.widgets.browser import NOTEBOOKS, keep_picture, menu, open_cells, run_cell, visit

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


def tab(page, title):
    page.get_by_role("tab", name=title, exact=True).click()
    return page.get_by_role("tabpanel", name=title, exact=True)


def find(page, text):
    page.get_by_label("Find a node or a value").fill(text)
    page.keyboard.press("Enter")


def lit(page, level):
    return page.get_by_role("listbox", name=level, exact=True).get_by_role("option", selected=True)


# What is wider than the widget, or than a part of it that should not scroll sideways.
CUT_OFF = """widget => {
  const frame = widget.getBoundingClientRect(), scrolls = (x) => x.closest("svg, .wb-code, .wb-timeline");
  const sticksOut = (x) => x.getBoundingClientRect().right > frame.right + 1;
  const overflows = (x) => x.clientWidth && x.scrollWidth > x.clientWidth + 1 && !x.matches("input");
  const shown = [...widget.querySelectorAll("*")].filter((x) => !scrolls(x) && x.checkVisibility());
  return shown.filter((x) => sticksOut(x) || overflows(x)).map((x) => x.outerHTML.slice(0, 120));
}"""


def assert_it_fits(page):
    was = page.viewport_size
    for width in (1024, 1500):
        page.set_viewport_size(was | {"width": width})
        page.wait_for_function(
            "most => Math.abs(document.querySelector('.wb-explorer').clientWidth - most) < 60", arg=width - 432
        )
        for title in ("Node", "Declined", "Pinned", "Take away", "Kernel"):
            tab(page, title)
            assert page.locator(".wb-explorer").evaluate(CUT_OFF) == [], (width, title)
        assert page.get_by_role("region", name="After", exact=True).bounding_box()["width"] > 500
    page.set_viewport_size(was)


@pytest.mark.photographs
def test_the_notebook(page, lab, tmp_path):
    visit(page, f"{lab}/lab/tree/notebooks/09-what-did-that-pass-do.ipynb")
    run_cell(page, 0)
    before, after = (page.get_by_role("region", name=side, exact=True) for side in ("Before", "After"))
    expect(after).to_contain_text("After: 100 nodes")
    expect(before.get_by_role("option", name="BatchNormalization").first).to_have_class(re.compile("wb-removed"))
    expect(after.locator(".wb-shape").first).to_have_text(
        "1\N{MULTIPLICATION SIGN}3\N{MULTIPLICATION SIGN}64\N{MULTIPLICATION SIGN}64"
    )
    expect(page.get_by_text("Symbolic sizes are taken as N = 1.")).to_be_visible()
    expect(page.get_by_label("fold-batch-norm", exact=True)).to_be_visible()
    expect(page.get_by_label("inline-branches", exact=True)).to_be_hidden()
    assert after.bounding_box()["y"] - page.locator(".wb-explorer").bounding_box()["y"] < 340
    settle(page)
    expect(card(page, "Error")).to_contain_text("agrees with the original")
    expect(card(page, "Accuracy")).to_contain_text(re.compile(r"9\d\.\d%from 9"))
    expect(card(page, "Peak memory")).to_contain_text(re.compile(r"MBpeer: \d.* MBpasses: \d"))
    page.get_by_role("button", name="Pin", exact=True).click()

    # No number outlives its configuration, not even until Python answers.
    shown = page.get_by_label("fold-batch-norm", exact=True).evaluate(
        "box => (box.click(), [...document.querySelectorAll('.wb-cards, .wb-timeline')].map(x => x.innerText) + '')"
    )
    assert not re.search(r"\d", shown)
    expect(after).to_contain_text("After: 152 nodes")
    page.get_by_role("button", name="Cancel", exact=True).click()
    expect(page.locator(".wb-status")).to_have_text("Cancelled")
    page.get_by_label("fold-batch-norm", exact=True).evaluate("box => [1, 2, 3, 4, 5, 6, 7].forEach(() => box.click())")
    expect(after).to_contain_text("After: 100 nodes")

    page.get_by_label("Zeros, typed").fill("60")
    expect(page.locator(".wb-summary-cards")).to_have_css("opacity", "0.35")
    page.keyboard.press("Enter")
    page.locator(".wb-explorer").get_by_label("Scope").select_option(label="global")
    tab(page, "Node")
    find(page, "block2.project.weight.folded")  # a value
    node = page.get_by_role("tabpanel", name="Node")
    expect(node).to_contain_text("float32[1, 24, 16, 16]")
    expect(node.get_by_alt_text("is zero")).to_have_count(2)
    chosen = after.get_by_role("option", selected=True)
    for by, value in {"zeros": r"\d%", "memory": "kB", "error": r"e-\d", "time": "µs"}.items():
        page.get_by_label("Colour by").select_option(label=by)
        expect(chosen).to_have_accessible_name(re.compile(f"^Conv, block2.project, .*{value}$"))

    kernel = tab(page, "Kernel")
    expect(card(page, "Arithmetic")).to_contain_text("% of the peak")
    expect(kernel).to_contain_text("Not fused with block3.expand after it, since that is a contraction")
    expect(after.locator(".wb-fused")).to_have_count(2)
    expect(lit(page, "Assembly").filter(has_text=re.compile("fmadd|mulps|fmla")).first).to_be_attached()
    kernel.get_by_role("option", name="'block2.residual.out' =").click()
    expect(lit(page, "Loops").filter(has_text="bias").first).to_be_attached()
    expect(lit(page, "Assembly").filter(has_text=re.compile("fmadd|mulps|fmla"))).to_have_count(0)
    kernel.get_by_role("button", name="block3.expand").click()
    expect(chosen).to_have_accessible_name(re.compile("^Conv, block3.expand"))
    expect(kernel).to_contain_text("block3.expand is the kernel")
    kernel.get_by_label("Tile").select_option(index=0)
    expect(card(page, "Kernel time")).to_contain_text(re.compile("(slower|faster) than the .* without your schedules"))
    settle(page)
    expect(card(page, "Error")).to_contain_text("differs from the original")
    expect(card(page, "Latency")).to_contain_text(re.compile(r"\d mspeer: \d"))
    keep_picture(page.locator(".wb-explorer"), "explorer")
    page.get_by_role("button", name="Pin", exact=True).click()
    expect(page.get_by_role("row", name="60% zeros, global, block3.expand with tile")).to_be_visible()
    assert_it_fits(page)

    page.get_by_role("tab", name="Take away").click()
    expect(page.get_by_text("wb.prune(model, sparsity=0.6, scope='global')")).to_be_visible()
    page.get_by_role("button", name="Export").click()
    expect(page.get_by_text("Exported to exported.")).to_be_visible()
    assert (tmp_path / NOTEBOOKS / "exported" / "model.onnx").is_file()

    page.get_by_role("tab", name="Pinned").click()
    page.get_by_role("button", name="Show default").click()
    expect(page.get_by_role("slider", name="Zeros")).to_have_value("0")
    pinned = page.get_by_role("row", name="default").get_by_role("cell").first.inner_text().strip()
    expect(card(page, "Latency").locator("b")).to_have_text(pinned)
    page.get_by_role("button", name="Next step").click()
    expect(page.get_by_text(re.compile(r"^1 of \d+: identities, at the Dropout"))).to_be_visible()
    expect(before.get_by_role("option", selected=True)).to_have_accessible_name(re.compile("Dropout.*removed"))


@pytest.mark.photographs
def test_a_pass_of_ones_own_in_the_dark_and_by_keyboard(page, lab):
    visit(page, f"{lab}/lab/tree/notebooks/10-can-i-write-my-own-pass.ipynb")
    menu(page, "Settings", "Theme", "JupyterLab Dark")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    run_cell(page, 0)
    run_cell(page, 1)
    after = page.get_by_role("region", name="After", exact=True)
    settle(page)
    expect(page.locator(".wb-explorer")).to_have_css("background-color", "rgb(17, 17, 17)")

    boxes = after.get_by_role("option").count()
    expect(after.get_by_role("option", name="more of the").first).to_be_attached()
    find(page, "layers.3/mlp/activation_fn/Div")
    expect(after.get_by_role("option", selected=True)).to_have_accessible_name(re.compile("^Mul.*Div"))
    assert after.get_by_role("option").count() > boxes  # it was folded away
    expect(page.get_by_role("tabpanel", name="Kernel")).to_contain_text("is the kernel 'product, float32'")
    keep_picture(page.locator(".wb-explorer"), "own-pass")

    tab(page, "Node")
    after.get_by_role("listbox").focus()
    scene = after.locator("svg > g")
    for key in ("+", "ArrowLeft", "Home"):
        place = scene.get_attribute("transform")
        page.keyboard.press(key)
        expect(scene).not_to_have_attribute("transform", place)
    page.keyboard.press("Enter")
    expect(page.get_by_role("tabpanel", name="Node")).to_contain_text("float32[1, 3, 64, 64]")

    page.get_by_label("exact of divide-to-multiply").focus()
    page.keyboard.press("Space")
    page.get_by_role("tab", name="Node").press("ArrowRight")
    expect(page.get_by_role("cell", name="only a power of two")).to_have_count(4)
    tab(page, "Node")
    find(page, "layers.3/mlp/activation_fn/Div")
    expect(page.get_by_role("row", name="divide-to-multiply declined only a power of two")).to_be_visible()
    page.get_by_role("button", name="Show all passes").click()
    assert_it_fits(page)

    run_cell(page, 3)  # a new pass shows up in the explorer that is open
    page.get_by_label("careless", exact=True).check()
    expect(page.locator(".wb-note")).to_contain_text(
        re.compile("The pass 'careless' goes wrong at rewrite 1.*Div_output_0")
    )


def test_a_pass_that_raises_and_hostile_names(page, lab, tmp_path):
    proto = parse("g (float[2] x) => (float[2] y) { a = Neg(x) b = Identity(a) y = Abs(b) }")
    for node, name in zip(proto.graph.node, NAMES, strict=True):
        node.name = name
    onnx.save(proto, tmp_path / NOTEBOOKS / "m.onnx")
    cell = """import workbench as wb
wb.passes.define("raises")(lambda node, edit: 1 / 0)
wb.passes.define("declines")(lambda node, edit: edit.decline(node.name))
wb.explore(wb.load("m.onnx"), passes=["declines", "identities"])"""
    open_cells(page, lab, tmp_path, cell)
    run_cell(page, 0)
    settle(page)
    find(page, NAMES[0])
    expect(page.get_by_role("tabpanel", name="Kernel")).to_contain_text(f"{NAMES[0]} is the kernel")
    tab(page, "Declined")
    for name in NAMES:
        expect(page.locator(".wb-name").get_by_text(name, exact=True).first).to_be_visible()
    expect(page.get_by_role("cell", name=NAMES[0], exact=True)).to_have_count(2)

    page.get_by_label("raises", exact=True).check()
    expect(page.locator(".wb-alert")).to_contain_text(
        f"'raises' failed at the Neg node '{NAMES[0]}'. ZeroDivisionError"
    )
    expect(page.get_by_text("After: 2 nodes")).to_be_visible()
    expect(card(page, "Weights")).to_have_text("Weights\N{EN DASH}")
    page.get_by_label("raises", exact=True).uncheck()
    page.get_by_role("button", name="Show all passes").click()
    for _ in range(4):
        page.get_by_label("Move identities up").press("Enter")
    page.get_by_role("tab", name="Take away").click()
    expect(page.get_by_text("passes=['identities', 'declines']")).to_be_visible()
    expect(page.locator(".wb-alert")).to_be_hidden()

    page.get_by_role("button", name="Export").click()
    expect(page.get_by_text("Exported to")).to_be_visible()
    with open(tmp_path / NOTEBOOKS / "exported" / "declined.csv", encoding="utf-8-sig") as file:
        assert [row["Node"] for row in csv.DictReader(file)] == [NAMES[0], "'=1+1"]
    assert "&lt;script&gt;" in (picture := (tmp_path / NOTEBOOKS / "exported" / "graph.svg").read_text())
    assert "<script>" not in picture


@pytest.mark.posix
def test_subgraphs_open_and_nothing_outlives_a_busy_or_restarted_kernel(page, lab, tmp_path):
    onnx.save(parse(NESTED), tmp_path / NOTEBOOKS / "m.onnx")
    first = """import workbench as wb
model = wb.load("m.onnx")
explorer = wb.explore(model)
display(explorer, wb.widgets.pass_switches(model))"""
    # It keeps the GIL, since JupyterLab may give widgets a thread of their own.
    busy = """import ctypes
ctypes.PyDLL(None).system(b'touch busy; until [ -e go ]; do sleep 0.1; done')"""
    open_cells(page, lab, tmp_path, first, busy, "explorer")
    run_cell(page, 0)
    explorer, panel = widgets = page.locator(".wb-explorer").first, page.locator(".wb-panel")
    after = page.get_by_role("region", name="After", exact=True)
    after.get_by_role("option", name="else_branch of If").click()
    expect(after.get_by_role("option", name="Abs")).to_be_visible()
    expect(after.get_by_role("option", name="Add")).to_have_count(0)
    find(page, "Add")
    expect(after.get_by_role("option", selected=True)).to_have_accessible_name(re.compile("^Add"))
    settle(page)

    run_cell(page, 1)
    while not (tmp_path / NOTEBOOKS / "busy").exists():
        expect(page.get_by_text("Error:")).to_have_count(0)
        page.wait_for_timeout(100)
    for widget in widgets:
        widget.get_by_label("identities", exact=True).uncheck()
        expect(widget.locator(".wb-status")).to_have_text("Waiting for the kernel…")
    expect(explorer.locator(".wb-stale .wb-panes")).to_be_visible()
    expect(panel.locator(".wb-view")).to_have_class(re.compile("wb-stale"))
    assert not re.search(r"\d", explorer.locator(".wb-summary-cards").inner_text())
    (tmp_path / NOTEBOOKS / "go").touch()
    expect(panel.locator(".wb-view:not(.wb-stale)")).to_contain_text("7 -> 7 nodes")
    expect(after).to_contain_text("After: 7 nodes")

    run_cell(page, 2)  # a second view
    expect(page.get_by_role("tabpanel", name="Kernel").filter(has_text="It runs in ONNX Runtime")).to_have_count(2)
    page.get_by_label("Colour by").last.select_option(label="memory")
    expect(page.get_by_text("Results and weights")).to_have_count(2)

    menu(page, "Kernel", "Restart Kernel…")
    page.get_by_role("button", name="Confirm Kernel Restart").click()
    for widget in widgets:
        expect(widget.locator(".wb-alert")).to_contain_text("Run the cell again")
        box = widget.locator("[aria-label=identities]")
        box.click(force=True)
        expect(box).not_to_be_checked()
    expect(explorer.locator(".wb-summary-cards")).to_have_class(re.compile("wb-stale"))
    expect(panel.locator(".wb-view")).to_have_class(re.compile("wb-stale"))
    expect(page.get_by_text("| Idle")).to_be_visible()  # the server does not stop while a kernel starts
