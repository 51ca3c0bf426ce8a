import os
import re
import subprocess
import sys
import tomllib
import zipfile

import workbench as wb
from tests.helpers import ROOT


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_importing_loads_no_heavy_library():
    loaded = set(python("import sys, workbench; print(*sys.modules)").split())
    assert not loaded & {"ipywidgets", "llvmlite", "matplotlib", "onnxruntime", "openvino", "scipy", "torch"}


def test_the_reference_lists_every_public_name():
    page = (ROOT / "docs" / "reference.md").read_text()
    for module in (wb, wb.measure, wb.passes, wb.plots, wb.runtime, wb.sparse, wb.widgets, wb.zoo):
        for name in module.__all__:
            assert f"`{module.__name__.replace('workbench', 'wb')}.{name}" in page


def test_the_conda_environment_has_every_dependency():
    environment = (ROOT / "environment.yml").read_text()
    for requirement in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        assert re.match(r"[\w-]+", requirement)[0] in environment


def test_the_wheel_works_away_from_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("onnx_workbench-*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    code = """if True:
        import sys
        sys.modules["torch"] = None
        import workbench as wb
        from workbench._lab import notebook_folder
        assert "site" in wb.__file__.split("/")
        notebook = min(notebook_folder(None).glob("*.ipynb"))
        notebook.write_text("my edit")
        notebook_folder(None)
        data = wb.zoo.dataset("fashion-mnist")
        logits = wb.compile(wb.load("fashion-mobilenetv2")).run(next(iter(data)))["logits"]
        print(notebook.parent.name, notebook.read_text(), data.classes[logits.argmax()], sep="|")"""
    out = python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert out.strip() == "workbench-notebooks|my edit|Ankle boot"


def test_the_readme_example_runs(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "our kernels" in python(example, cwd=tmp_path)
    assert (tmp_path / "pruned.onnx").exists()
