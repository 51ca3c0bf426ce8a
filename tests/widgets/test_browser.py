"""The first notebook's controls, in JupyterLab as `workbench lab` starts it."""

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


def test_checkboxes_and_slider(lab, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no chromium on PATH")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.urlopen(f"{lab}/api/contents")

    expect.set_options(timeout=180_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 1300, "height": 5000})
        page.goto(f"{lab}/?token={TOKEN}")
        expect(page.get_by_text("| Idle")).to_be_visible()
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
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
