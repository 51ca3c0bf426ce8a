"""The notebooks' controls, in JupyterLab as `workbench lab` starts it."""

import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright

TOKEN = "for-this-test"


@pytest.fixture
def lab(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    private = {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    offline = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    offline += ["--LabApp.extension_manager=readonly"]
    command = [sys.executable, "-m", "workbench", "lab", "--dir", tmp_path / "my notebooks", "--no-browser"]
    server = subprocess.Popen(
        [*command, f"--port={port}", *offline], env=os.environ | private | {"JUPYTER_TOKEN": TOKEN}
    )
    try:
        for _ in range(600):
            assert server.poll() is None
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=180_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1300, "height": 5000})


def run_all(page, address):
    page.goto(f"{address}?token={TOKEN}")
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()


def test_checkboxes_and_slider(page, lab, tmp_path):
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{lab}/api/contents")

    run_all(page, f"{lab}/")
    expect(page.get_by_text("Running the compiled function gives")).to_have_count(2)  # the cell, and its output

    expect(page.get_by_text("-> 100 nodes").first).to_be_attached()
    page.get_by_label("fold-batch-norm").uncheck()
    expect(page.get_by_text("-> 152 nodes")).to_be_attached()

    expect(page.get_by_alt_text("80% of the")).to_be_attached()
    page.locator(".widget-readout").fill("0.5")
    page.keyboard.press("Enter")
    expect(page.get_by_alt_text("50% of the")).to_be_attached()
    expect(page.get_by_alt_text("the speed of ONNX Runtime")).to_be_attached()
    page.screenshot(path=tmp_path / "notebook.png")


def test_permutations_and_layout_steps(page, lab, tmp_path):
    run_all(page, f"{lab}/lab/tree/04-where-do-the-transposes-go.ipynb")
    expect(page.get_by_text("The same answer, with 0 Transposes")).to_be_attached()

    page.get_by_label("then", exact=True).select_option(label="(0, 3, 1, 2)")
    expect(page.get_by_alt_text("NCHW, the strides are (24, 8, 4, 1)")).to_be_attached()

    expect(page.get_by_alt_text("Step 0, as given")).to_be_attached()
    page.locator(".widget-readout").fill("2")
    page.keyboard.press("Enter")
    expect(page.get_by_alt_text("Step 2, after move-transposes: 1 Transpose")).to_be_attached()
    page.screenshot(path=tmp_path / "notebook.png")
