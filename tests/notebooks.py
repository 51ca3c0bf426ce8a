"""Runs the notebooks and saves them with their outputs, as `python start.py notebooks`. Use a quiet machine."""

import argparse
import base64
import hashlib
import os
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat.v4 import new_output

from tests.helpers import ROOT, small_png
from workbench._files import write_bytes

FOLDER = ROOT / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
_NOT_LIVE = "*This is a picture of the widget in use. Run the notebook to work it yourself.*"
MODEL_LINE = re.compile(r"^MODEL(, images)? = .*", re.MULTILINE)
# Not every path, since exporters name nodes like paths.
_PRIVATE = re.compile(
    r"(?<![\w./])/(?:home|Users|root|tmp|var|private|usr|opt|mnt|srv|work\w*)/[^\s\"'<]*"
    r"|\b[A-Z]:\\\w[^\s\"'<]*|\b\w+://[\w.:@-]+"
)


def execute(notebook, folder):
    """From a fresh kernel, in a folder that takes whatever files it writes."""
    shutil.copytree(FOLDER / "measurements", Path(folder, "measurements"), dirs_exist_ok=True)
    options = {"timeout": 3600, "record_timing": False, "coalesce_streams": True}
    NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()
    return notebook


def with_model(path, source, images="None"):
    """With the one line changed that a reader would change. `images` is code."""
    notebook = nbformat.read(path, 4)
    (cell,) = (cell for cell in code_cells(notebook) if MODEL_LINE.search(cell.source))
    cell.source = MODEL_LINE.sub(lambda x: f"MODEL{x[1] or ''} = {source!r}" + f", {images}" * bool(x[1]), cell.source)
    return notebook


def takes_a_file(path):
    lines = (MODEL_LINE.search(cell.source) for cell in code_cells(nbformat.read(path, 4)))
    return any(line and "/" not in line[0] for line in lines)


def needs_labels(path):
    return "seen, unseen" in path.read_text(encoding="utf-8")


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def digest(notebook):
    """Of the code that its outputs came from."""
    return hashlib.sha256(repr([cell.source for cell in code_cells(notebook)]).encode()).hexdigest()[:16]


def tidy(notebook):
    """A widget gives way to its picture, since it is dead without a kernel."""
    notebook.metadata = {key: notebook.metadata[key] for key in ("kernelspec", "language_info")}
    notebook.metadata |= {"language_info": {"name": "python"}, "outputs_of": digest(notebook)}
    for cell in code_cells(notebook):
        cell.outputs = [output for output in cell.outputs if output.get("data") != {}]  # where progress was shown
        for output in (each for each in cell.outputs if "data" in each):
            if WIDGET in output.data and "picture" in cell.metadata:
                output.data = {
                    "image/png": base64.b64encode(
                        (FOLDER / "images" / f"{cell.metadata.picture}.png").read_bytes()
                    ).decode()
                }
                output.metadata = {"image/png": {"alt": "The widget in use"}}
                cell.outputs = [*cell.outputs, new_output("display_data", {"text/markdown": _NOT_LIVE})]
            elif "image/png" in output.data:
                output.data = {
                    "image/png": base64.b64encode(small_png(base64.b64decode(output.data["image/png"]))).decode()
                }
    return notebook


def faults(notebook):
    """What its outputs have that is not for publishing."""
    sources = "\n".join(cell.source for cell in notebook.cells)
    own = [str(ROOT), sys.prefix, f"{Path.home()}/", socket.gethostname()]
    for output in (each for cell in code_cells(notebook) for each in cell.outputs):
        if output.output_type == "error" or output.get("name") == "stderr":
            yield f"an error or a warning: {output.get('text') or output.evalue}"
        if WIDGET in (data := output.get("data", {})):
            yield "a widget with no picture"
        text = "\n".join([output.get("text", ""), *(str(x) for kind, x in data.items() if kind != "image/png")])
        found = [*_PRIVATE.findall(text), *(x for x in own if re.search(rf"(?<!\w){re.escape(x)}(?!\w)", text))]
        yield from (f"the path or host '{each}'" for each in found if each not in sources)


def save(path):
    with tempfile.TemporaryDirectory() as folder:
        notebook = tidy(execute(nbformat.read(path, 4), folder))
    if found := list(faults(notebook)):
        sys.exit(f"{path.name} was not saved, since its outputs have {'; '.join(found)}")
    write_bytes(path, f"{nbformat.writes(nbformat.from_dict(notebook))}\n".encode())


def run_on_large_models(path, mobilenet):
    """On those of the hub that it names, or else on an ImageNet MobileNetV2 as a reader's own. Nothing is saved."""
    notebooks, labels, text = [], str(mobilenet.with_name("labels.csv")), path.read_text(encoding="utf-8")
    if "hf://" in text:
        notebooks.append(nbformat.read(path, 4))
    for name in re.findall(r'name := \\"([\w./-]+)', text):
        notebooks.append(with_model(path, name, f"wb.zoo.pictures({labels!r}, **wb.zoo.preprocessing({name!r}))[:64]"))
    if takes_a_file(path) and not notebooks:
        images = f"wb.zoo.pictures({labels!r}, size=224, resize=256, mean=0.5, std=0.5, classes=1000)[:64]"
        notebooks.append(with_model(path, str(mobilenet), images))
    for notebook in notebooks:
        with tempfile.TemporaryDirectory() as folder:
            execute(notebook, folder)
        assert "hf://" not in text or "int4: " in str(notebook.cells), "It fell back on the saved measurement."


def main():
    from tests import illustrations

    parser = argparse.ArgumentParser("python start.py notebooks", description=__doc__)
    parser.add_argument("numbers", nargs="*", type=int, help="by default all")
    parser.add_argument("--measure", action="store_true", help="first measure notebooks/measurements again")
    parser.add_argument("--widgets", action="store_true", help="first take the widgets' pictures again")
    parser.add_argument("--hub", type=Path, metavar="MOBILENET", help="only check that they run on large models")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"  # a first download would leave its own
    if arguments.measure:
        illustrations.measure()
    if arguments.widgets:
        illustrations.photograph_widgets()
    for path in (x for x in NOTEBOOKS if not arguments.numbers or int(x.name[:2]) in arguments.numbers):
        print(path.name, flush=True)
        if arguments.hub:
            run_on_large_models(path, arguments.hub.absolute())
        else:
            save(path)
    if not arguments.hub:
        illustrations.draw_for_the_readme()


if __name__ == "__main__":
    main()
