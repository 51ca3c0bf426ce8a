"""A forked child has none of its parent's other threads, and must not wait for them."""

import contextlib
import functools
import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import pytest
from tqdm import tqdm

import workbench as wb
from tests.forking import in_a_child
from tests.helpers import ROOT, assert_same, noise, parse, reference, small_network, weights_of
from tests.tiers import portion
from workbench.backends.cpu import _objects, _team
from workbench.backends.reference._interpreter import Interpreted
from workbench.measure._measurer import Measurer
from workbench.runtime._bundle import Bundle

pytestmark = pytest.mark.posix
X = {"x": noise(1, 3, 12, 12)}


def with_a_fallback():
    return wb.load(parse("g (float[N,8,8] x) => (float[N] y) { a = Relu(x)  y = Det(a) }"))


@contextlib.contextmanager
def another_thread(action):
    """It repeats the action, which is given an event that says when to stop."""
    stop = threading.Event()

    def repeat():
        while not stop.is_set():
            action(stop)

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_child_runs_without_the_helpers():
    function = wb.compile(wb.load(small_network()), threads=2)
    expected = function.run(X)
    assert in_a_child(lambda: assert_same(function.run(X), expected)) == 0


@pytest.mark.parametrize("where", ["function", "device", "provisioner"])
def test_while_another_thread_is_in_a_call(where, monkeypatch):
    model, host = wb.load(small_network()), wb.runtime.Device("board", 1e7)
    function, expected = wb.compile(model, threads=2), reference(model, X)
    if where == "device":
        host.add("net", function)
    elif where == "provisioner":
        (host := wb.runtime.Provisioner([host])).add("net", model)
    run = function.run if where == "function" else functools.partial(host.run, "net")
    inside, done, real, parent = threading.Event(), threading.Event(), _team.Team.run, os.getpid()

    def stalled(*arguments):
        if os.getpid() == parent:
            inside.set()
            done.wait()
        real(*arguments)

    monkeypatch.setattr(_team.Team, "run", stalled)
    with another_thread(lambda _: run(X)):
        inside.wait()
        code = in_a_child(lambda: assert_same(run(X), expected, 1e-4))
        done.set()
    assert code == 0


def test_while_another_thread_holds_what_compiling_needs():
    function, inside = wb.compile(model := with_a_fallback()), threading.Event()
    feeds = {"x": noise(3, 8, 8)}
    cached = [each.lock for each in vars(Bundle).values() if hasattr(each, "lock")]
    forked = multiprocessing.get_context("fork").Event()

    def hold(stop):
        with contextlib.ExitStack() as held:
            for lock in (function._resizer._lock, _objects._lock, tqdm.get_lock().th_lock, *cached):
                held.enter_context(lock)
            inside.set()
            forked.wait(30)  # no longer: tqdm's monitor waits for that lock, holding one that the processes share
        stop.wait()

    def child():
        forked.set()
        assert_same(function.run(feeds), reference(model, feeds), 1e-4)

    with another_thread(hold):
        inside.wait()
        assert in_a_child(child) == 0


def test_a_fork_waits_for_numpy(monkeypatch):
    function, inside, ended = wb.compile(wb.load(small_network()), backend="interpreter"), threading.Event(), []
    real = Interpreted._run

    def slowly(*arguments):
        inside.set()
        time.sleep(0.2)
        ended.append(result := real(*arguments))
        return result

    monkeypatch.setattr(Interpreted, "_run", slowly)
    with another_thread(lambda _: function.run(X)):
        inside.wait()
        assert in_a_child(lambda: (ended[0], function.run(X))) == 0


@pytest.mark.parametrize("runs", [False, True])
def test_a_child_drops_a_function_with_a_fallback(runs):
    feeds = {"x": noise(1, 8, 8)}
    held = [wb.compile(with_a_fallback(), threads=2)]
    expected = held[0].run(feeds)
    assert held[0].fallback_nodes == ["y"]

    def child():
        if runs:
            assert_same(held[0].run(feeds), expected)
        held.clear()
        gc.collect()

    assert in_a_child(child) == 0
    assert_same(held[0].run(feeds), expected)


@pytest.mark.slow
def test_a_child_exits_as_a_program_does():
    script = """
import os, signal, sys
from tests.runtime.test_forks import wb, with_a_fallback
function = wb.compile(with_a_fallback(), threads=2)
if os.fork():
    sys.exit(os.wait()[1] != 0)
signal.alarm(30)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.slow
def test_at_any_moment_of_compiling_and_running(monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE_MB", "0")
    function, sizes = wb.compile(model := with_a_fallback(), threads=2), iter(range(3, 10**6))
    expected = reference(model, feeds := {"x": noise(2, 8, 8)})
    function.run({"x": noise(next(sizes), 8, 8)})
    with another_thread(lambda _: function.run({"x": noise(next(sizes), 8, 8)})):
        for _ in range(portion(10)):
            assert in_a_child(lambda: assert_same(function.run(feeds), expected, 1e-4)) == 0


def test_a_child_leaves_its_parents_temporary_files():
    measurer = Measurer(with_a_fallback(), None)
    assert in_a_child(measurer.close) == 0
    assert measurer._folder.is_dir()
    measurer.close()
    assert not measurer._folder.exists()


def test_reading_leaves_the_position_that_parent_and_child_share(tmp_path):
    wb.save(wb.zoo.gpt2(1, 32, vocabulary=40), path := tmp_path / "m.onnx")
    wb.save(model := wb.load(path), path)
    held = model.constants["embedding"]._recipe.stored.file._held
    held.seek(7)
    assert in_a_child(lambda: assert_same(weights_of(model), weights_of(wb.load(path)), 0)) == 0
    assert held.tell() == 7
