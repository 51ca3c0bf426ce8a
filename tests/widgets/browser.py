"""JupyterLab as `workbench lab` starts it, and Chromium on it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.helpers import small_png

TOKEN = "for-this-test"
NOTEBOOKS = Path("my lab", "notebooks")
PATIENCE = 120_000  # milliseconds


def chromium():
    return shutil.which("chromium") or shutil.which("google-chrome")


@contextlib.contextmanager
def serving(folder, stop=signal.SIGTERM):
    """Its notebooks are in `folder / NOTEBOOKS`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    private = {f"JUPYTER_{kind}_DIR": str(folder / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    offline = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    offline += ["--LabApp.extension_manager=readonly", "--ServerApp.log_level=WARN"]
    command = [sys.executable, "-m", "workbench", "lab", "--dir", folder / NOTEBOOKS.parent, "--no-browser"]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    server = subprocess.Popen(
        [*command, f"--port={port}", *offline],
        env=os.environ | private | {"JUPYTER_TOKEN": TOKEN},
        stdin=subprocess.DEVNULL,
    )
    signal.signal(signal.SIGINT, previous)
    try:
        for _ in range(600):
            assert server.poll() is None
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.send_signal(stop)
        try:
            assert server.wait(60) == 0 or os.name == "nt"  # where SIGTERM cannot be caught
        finally:
            server.kill()


@contextlib.contextmanager
def browsing(height=5000):
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium()).new_page(
            viewport={"width": 1560, "height": height}
        )
        page.set_default_timeout(PATIENCE)
        yield page


def menu(page, *path):
    page.get_by_role("menuitem", name=path[0], exact=True).click()
    for item in path[1:]:
        page.locator(".lm-Menu").get_by_text(item, exact=True).click()


def visit(page, address):
    page.goto(f"{address}?token={TOKEN}")
    expect(page.get_by_text("| Idle")).to_be_visible()
    menu(page, "Edit", "Clear Outputs of All Cells")  # or the saved ones would pass for new


def run_all(page, address):
    visit(page, address)
    menu(page, "Run", "Run All Cells")


def open_cells(page, lab, folder, *cells):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / NOTEBOOKS / "own.ipynb")
    visit(page, f"{lab}/lab/tree/notebooks/own.ipynb")


def run_cell(page, index):
    page.locator(".jp-CodeCell .cm-content").nth(index).click()
    page.keyboard.press("Control+Enter")


def keep_picture(locator, name):
    """With WORKBENCH_SCREENSHOTS naming a folder, the tests take the pictures that the notebooks show."""
    if folder := os.environ.get("WORKBENCH_SCREENSHOTS"):
        Path(folder, f"{name}.png").write_bytes(small_png(locator.screenshot()))
