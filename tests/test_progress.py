"""The one bar, on a real terminal, in a pipe and in a real kernel."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import nbclient
import nbformat
import pytest

from workbench import _progress
from workbench._progress import OutOfTime, progress, time_limit, watched_by

PRELUDE = """
import sys, threading, time
from workbench import _progress
from workbench._progress import progress
_progress._DELAY = _progress._INTERVAL = 0

def nested(step=lambda: None):
    for _ in progress("Outer", range(2)):
        for _ in progress("Inner", range(4)):
            step()

def failing():
    steps = iter(progress("Failing", [1, 0]))  # the traceback keeps it open
    return [1 / each for each in steps]
"""
NESTED = re.compile(r"Outer:  50%\|.{10}\| 1/2 \[.*\] > Inner 75%")


def on_a_terminal(code, interrupt_at=None):
    """All that was written, and the lines that are left on the screen."""
    ours, theirs = os.openpty()
    command = [sys.executable, "-X", "utf8", "-c", PRELUDE + code]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process, open(ours, "rb", 0) as terminal:
        os.close(theirs)
        written = b""
        with contextlib.suppress(OSError):  # how Linux ends it
            while more := terminal.read(4096):
                written += more
                if interrupt_at and interrupt_at in written:
                    process.send_signal(signal.SIGINT)
                    interrupt_at = None
    lines = []
    for row in written.decode().split("\n"):
        line = ""
        for piece in row.split("\r"):
            line = piece + line[len(piece) :]
        lines.append(line.rstrip())
    return written.decode(), lines


@pytest.mark.posix
def test_nested_work_and_threads_share_a_line_that_is_erased():
    written, lines = on_a_terminal("""
nested()
threads = [threading.Thread(target=nested, args=[lambda: time.sleep(0.001)]) for _ in range(4)]
[each.start() for each in threads], [each.join() for each in threads]
assert sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__
nested(lambda: print("printed"))
list(progress("long " * 40, range(2)))
""")
    assert NESTED.search(written)
    assert max(map(len, written.split("\r"))) < 80
    assert lines == ["printed"] * 8 + [""]


@pytest.mark.posix
def test_an_error_erases_it_and_later_work_starts_afresh():
    written, lines = on_a_terminal("""
try:
    failing()
except ZeroDivisionError:
    nested()
    failing()
""")
    assert NESTED.search(written)
    assert lines[0] == "Traceback (most recent call last):"
    assert not any("%|" in line for line in lines)


@pytest.mark.posix
def test_ctrl_c_erases_it():
    code = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
try:
    nested(lambda: [time.sleep(0.05) for _ in range(100)])
except KeyboardInterrupt:
    pass
"""
    written, lines = on_a_terminal(code, interrupt_at=b"Inner")
    assert "Inner 25%" not in written
    assert lines == [""]


def test_a_pipe_gets_nothing():
    run = subprocess.run([sys.executable, "-c", PRELUDE + "nested()"], capture_output=True, check=True)
    assert run.stdout == run.stderr == b""


def test_short_work_shows_nothing(monkeypatch):
    monkeypatch.setattr(_progress, "_INTERVAL", 0)
    monkeypatch.setattr(_progress, "current_screen", pytest.fail)
    assert list(progress("Short", range(3))) == [0, 1, 2]


@pytest.mark.slow
def test_a_cell_keeps_its_own_outputs_and_at_most_one_empty_one():
    shown = []

    class Client(nbclient.NotebookClient):
        def process_message(self, msg, cell, cell_index):
            shown.append(msg["content"].get("data", {}).get("text/plain", ""))
            return super().process_message(msg, cell, cell_index)

    sources = [PRELUDE, "nested()", "print('before'); nested(); display(1); nested(); print('after')", "failing()"]
    cells = [nbformat.v4.new_code_cell(source) for source in [*sources, "nested()"]]
    client = Client(notebook := nbformat.v4.new_notebook(cells=cells), allow_errors=True)
    with client.setup_kernel():
        for index, cell in enumerate(cells):
            client.kc.allow_stdin = index > 1  # as JupyterLab does, and nbclient does not
            shown.clear()
            client.execute_cell(cell, index)
    nbformat.validate(notebook)

    _, unattended, printing, failed, later = (cell.outputs for cell in notebook.cells)
    empty = {"output_type": "display_data", "data": {}, "metadata": {}}
    assert unattended == []
    assert [each.get("text") or each.data for each in printing] == ["before\n", {}, {"text/plain": "1"}, "after\n"]
    assert (failed[0], [each.ename for each in failed[1:]]) == (empty, ["ZeroDivisionError"])
    assert later == [empty]
    assert any(map(NESTED.match, shown))


def test_a_watcher_hears_of_each_step():
    heard = []
    with watched_by(lambda *step: heard.append(step)):
        list(progress("Counted", "ab"))
        with progress("Open") as bar:
            bar.update()
    assert heard == [("Counted", 0), ("Counted", 0.5), ("Counted", 1), ("Open", None)]


def test_a_time_limit_stops_the_next_step():
    with time_limit(-1), pytest.raises(OutOfTime):
        list(progress("Late", range(2)))
