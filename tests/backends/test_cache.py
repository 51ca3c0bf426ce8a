import dataclasses
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest

import workbench as wb
from tests.helpers import ROOT, small_network
from tests.runtime.networks import check
from workbench.backends.cpu import _objects
from workbench.backends.cpu._target import host_target

SCRIPT = """if True:
    import workbench as wb
    from tests.helpers import small_network
    from tests.runtime.networks import check
    from workbench.backends.cpu import _objects
    built, build = [], _objects.object_code
    _objects.object_code = lambda *arguments: built.append(1) or build(*arguments)
    for batch in range(1, 4):
        check(wb.compile(wb.load(small_network()), {"x": (batch, 3, 12, 12)}, threads=5).run, small_network(), batch)
    print(len(built))"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    wb.compile(wb.load(small_network()))  # the threads' own code, which a process loads once
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    return wb.runtime.kernel_cache()


def built(batch=1, **options):
    """How many kernels a process that has only the cache would build."""
    _objects._remembered.clear()
    with mock.patch.object(_objects, "object_code", wraps=_objects.object_code) as build:
        fn = wb.compile(wb.load(small_network()), {"x": (batch, 3, 12, 12)}, **options)
    check(fn.run, small_network(), batch)
    return build.call_count


def entries(cache):
    return sorted(cache.folder.iterdir())


def test_the_key_is_shapes_host_and_compiler(cache, monkeypatch):
    assert [built(), built(), built(batch=2), built(threads=2), built(batch=2)] == [6, 0, 6, 0, 0]
    with mock.patch("workbench.backends.cpu._backend.host_target") as target:
        target.return_value = dataclasses.replace(host_target(), cpu="generic", features=("sse2",))
        assert built() == 8  # with the threads' own code
    monkeypatch.setattr(_objects, "compiler_version", lambda: "next")
    monkeypatch.setattr(_objects, "_IMPORTED_VERSION", "next")
    assert [built(), built()] == [6, 0]


def test_source_that_changed_since_the_import_is_not_cached(cache, monkeypatch):
    monkeypatch.setattr(_objects, "compiler_version", lambda: "edited")
    assert [built(), built(), cache.size] == [6, 6, 0]


def test_the_version_covers_every_kernel(monkeypatch, tmp_path):
    shutil.copytree(ROOT / "workbench", copy := tmp_path / "copy")
    monkeypatch.setattr(_objects, "_PACKAGE", copy)
    assert _objects.compiler_version() == _objects._IMPORTED_VERSION
    (copy / "backends/cpu/kernels/product.py").write_text("# mine")
    assert _objects.compiler_version() != _objects._IMPORTED_VERSION


@pytest.mark.posix
def test_a_damaged_entry_is_rebuilt(cache):
    built()
    empty, cut, flipped, swapped, open_to_all, intact, *_ = entries(cache)
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-1])
    code = bytearray(flipped.read_bytes())
    code[len(code) // 2] ^= 1
    flipped.write_bytes(code)
    swapped.write_bytes(intact.read_bytes())
    open_to_all.chmod(0o666)
    assert [built(), built()] == [5, 0]


@pytest.mark.posix
def test_it_is_private(cache):
    built()
    assert {path.stat().st_mode & 0o077 for path in (cache.folder, *entries(cache))} == {0}
    cache.folder.chmod(0o777)
    with pytest.warns(UserWarning, match="others can write"):
        assert built() == 6


def test_compiling_works_without_it(tmp_path, monkeypatch):
    (tmp_path / "kernels").touch()
    with pytest.warns(UserWarning, match="not cached"):
        assert built() == 6
    monkeypatch.setenv("WORKBENCH_CACHE_MB", "0")
    assert built() == 6
    monkeypatch.setenv("WORKBENCH_CACHE_MB", "1 GB")
    with pytest.raises(wb.WorkbenchError, match="WORKBENCH_CACHE_MB"):
        built()


def test_a_full_disk_leaves_nothing_behind(cache):
    with mock.patch("os.replace", side_effect=OSError(28, "No space left on device")):
        assert built() == 6
    assert entries(cache) == []


def test_the_limit_drops_what_was_used_longest_ago(cache, monkeypatch):
    built(1), built(2)
    for path in entries(cache):
        os.utime(path, (1, 1))
    (cache.folder / "mine.txt").write_text("kept")
    monkeypatch.setenv("WORKBENCH_CACHE_MB", f"{(limit := int(1.3 * cache.size)) / 1e6:f}")
    assert [built(1), built(3), built(1), built(3)] == [0, 6, 0, 0]
    assert cache.size <= limit
    assert built(2) > 0
    cache.clear()
    assert [path.name for path in entries(cache)] == ["mine.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", ["256", "0.02"])
def test_processes_share_it(cache, megabytes):
    def start():
        environment = os.environ | {"WORKBENCH_CACHE_MB": megabytes}
        return subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=ROOT, env=environment, stdout=subprocess.PIPE)

    counts = [int(process.communicate()[0]) for process in [start() for _ in range(4)]]
    assert max(counts) > 0
    assert cache.size <= float(megabytes) * 1e6
    assert (int(start().communicate()[0]) == 0) == (megabytes == "256")
