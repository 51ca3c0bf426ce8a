import contextlib
import http.client
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import psutil
import pytest

from tests.helpers import ROOT
from tests.widgets.browser import TOKEN, serving
from workbench._lab import lab_folder


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_importing_loads_no_heavy_library():
    loaded = set(python("import sys, workbench; print(*sys.modules)").split())
    assert not loaded & {"ipywidgets", "llvmlite", "matplotlib", "onnxruntime", "openvino", "scipy", "torch"}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_away_from_the_checkout(source, tmp_path):
    site, work, project = (tmp_path / name for name in ("site é", "my wörk", "project"))
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
        (wanted,) = tmp_path.glob("onnx_workbench-*.whl")
    else:  # of the files as they are, committed or not
        for name in ("workbench", "datasets", "docs", "notebooks"):
            shutil.copytree(ROOT / name, project / name)
        for name in ("pyproject.toml", "README.md", "CHANGELOG.md", ".gitignore"):
            shutil.copy(ROOT / name, project)
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
            subprocess.run(["git", *command], cwd=project, check=True, capture_output=True)
        wanted = f"git+{project.as_uri()}"
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, wanted], check=True)

    code = """if True:
        import sys
        import nbclient, nbformat
        sys.modules["torch"] = None
        import workbench as wb
        from workbench._lab import lab_folder
        assert "site é" in wb.__file__
        (first,), (post,) = (lab_folder(None).glob(f"notebooks/{number}-*.ipynb") for number in ("01", "11"))
        first.write_text("my edit")
        lab_folder(None)
        nbclient.execute(nbformat.read(post, 4), cwd=first.parent)
        data = wb.zoo.dataset("fashion-mnist")
        wb.save(wb.load("fashion-mobilenetv2"), "modèle 1.onnx", side_file=True)
        logits = wb.compile(wb.load("modèle 1.onnx")).run(next(iter(data)))["logits"]
        print(first.parents[1].name, first.read_text(), data.classes[logits.argmax()], sep="|")"""
    work.mkdir()
    out = python(code, cwd=work, env=os.environ | {"PYTHONPATH": str(site)})
    assert out.strip() == "workbench-notebooks|my edit|Ankle boot"
    assert files_in(work / "workbench-notebooks") >= files_in(lab_folder(tmp_path / "from the checkout"))


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_a_checkout_is_served_in_place():
    assert lab_folder(None) == ROOT


def test_a_copy_has_what_its_pages_link_to_and_keeps_the_users_files(tmp_path):
    first = min(ROOT.glob("notebooks/*.ipynb")).name
    for name in (own := (first, "README.md")):
        (tmp_path / name).write_text("mine")
    copied = files_in(lab_folder(tmp_path))
    assert [(tmp_path / name).read_text() for name in own] == ["mine", "mine"]
    assert copied >= {f"notebooks/{first}", "docs/reference.md", "CHANGELOG.md", "datasets/README.md"}
    for page in (name for name in copied - {first} if name.endswith((".md", ".ipynb"))):
        for link in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb|png|svg|txt))[#)]", (ROOT / page).read_text("utf-8")):
            assert ((tmp_path / page).parent / link).is_file(), (page, link)


@pytest.mark.slow
def test_the_lab_listens_on_loopback_and_wants_its_token(tmp_path):
    with serving(tmp_path) as address:
        port = int(address.rpartition(":")[2])
        sockets = [s for child in psutil.Process().children(recursive=True) for s in child.net_connections()]
        listening = {s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port}
        assert listening - {"::1"} == {"127.0.0.1"}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert b".ipynb" in direct.open(f"{address}/api/contents/notebooks?token={TOKEN}").read()
        with pytest.raises(urllib.error.HTTPError, match="403"):
            direct.open(f"{address}/api/contents")


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda each: each.name)
@pytest.mark.posix
def test_the_lab_stops_while_a_page_is_still_asking_for_files(stop, tmp_path):
    answered = threading.Event()

    def keep_asking(host):
        connection = http.client.HTTPConnection(host, timeout=60)
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                connection.request("GET", f"/api/contents/notebooks?token={TOKEN}")
                if b".ipynb" in connection.getresponse().read():
                    answered.set()

    with serving(tmp_path, stop) as address:  # which checks that the server ends, with status 0
        for _ in range(3):
            threading.Thread(target=keep_asking, args=[address.removeprefix("http://")], daemon=True).start()
        assert answered.wait(60)
    assert not list(tmp_path.glob("RUNTIME/jpserver-*"))  # it has tidied up


@pytest.mark.posix
def test_killing_the_launcher_stops_what_it_started():
    server = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
print("serving", flush=True)
for _ in range(600):  # a signal that comes just before a sleep is not handled until it ends
    time.sleep(0.1)
"""
    # It says so once it waits, by when it must be ready for the signal.
    launcher = f"""
import subprocess, sys, start
wait = subprocess.Popen.wait
subprocess.Popen.wait = lambda self: print("waiting", flush=True) or wait(self)
start.PYTHON = sys.executable
start.python("-c", {server!r})
"""
    with subprocess.Popen([sys.executable, "-c", launcher], cwd=ROOT, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 7


@pytest.mark.slow
def test_the_readme_example_runs(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert "our kernels" in python(example, cwd=tmp_path)
    assert (tmp_path / "pruned.onnx").exists()
