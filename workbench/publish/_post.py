"""The blog post: its notebook run on saved measurements, as Markdown and as one HTML page."""

from __future__ import annotations

import re
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

from workbench._display import escaped
from workbench._errors import WorkbenchError
from workbench._files import bundled, make_folder, write_contents
from workbench.measure._record import Record

NOTEBOOK, MEASUREMENTS = "11-what-did-we-learn.ipynb", "measurements"
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 18px/1.55 system-ui, sans-serif; color: #222; background: #fff; max-width: 768px; margin: 3em auto; padding: 0 1em }}
h1, h2 {{ line-height: 1.2 }}
img {{ max-width: 100%; height: auto; margin: 1em 0 }}
pre {{ background: #f4f4f4; padding: 1em; overflow-x: auto; font-size: 15px }}
</style>
{body}
</html>
"""  # noqa: E501


def write_post(folder: Path, figures: Path | None = None) -> list[Path]:
    """`figures` is a folder from `workbench figures`. By default the measurements are the bundled ones."""
    from nbconvert import HTMLExporter, MarkdownExporter

    notebook = _executed(figures or bundled("notebooks") / MEASUREMENTS, check=figures is not None)
    prose_only = {"exclude_input": True, "exclude_output_prompt": True, "exclude_anchor_links": True}
    resources = {"unique_key": "post", "output_files_dir": ""}
    text, extracted = MarkdownExporter(exclude_input=True).from_notebook_node(notebook, resources)
    body, _ = HTMLExporter(template_name="basic", **prose_only).from_notebook_node(notebook)

    shown = (output.get("metadata", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
    alts = (re.sub(r"[^\w ,.:;%'-]", "", each["image/png"]["alt"]) for each in shown if "image/png" in each)
    text = re.sub(r"!\[png]", lambda _: f"![{next(alts)}]", text)  # nbconvert gives each the same
    title = notebook.cells[0].source.partition("\n")[0].lstrip("# ")
    contents = {
        "post.md": re.sub(r"\n\s*\n", "\n\n", text).strip().encode() + b"\n",
        "post.html": _PAGE.format(title=escaped(title), body=body).encode(),
        **extracted["outputs"],
    }
    make_folder(folder)
    write_contents({folder / name: content for name, content in contents.items()})
    return [folder / name for name in contents]


def _executed(measurements: Path, check: bool) -> Any:
    import nbformat
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError

    if not (files := list(measurements.glob("*.json"))):
        raise WorkbenchError(f"'{measurements}' has no measurements. `workbench figures -o FOLDER` makes them.")
    notebook = nbformat.read(bundled("notebooks") / NOTEBOOK, 4)
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    files = [file for file in sorted(files) if f'"{file.stem}"' in code]  # those that it reads
    if check:
        _check_belong_together(files)
    with tempfile.TemporaryDirectory() as scratch:
        (copies := Path(scratch, MEASUREMENTS)).mkdir()
        for file in files:
            shutil.copyfile(file, copies / file.name)
        try:
            NotebookClient(
                notebook, extra_arguments=["--log-level=ERROR"], resources={"metadata": {"path": scratch}}
            ).execute()
        except CellExecutionError as error:
            raise WorkbenchError(
                f"The post is about the bundled models, and '{measurements}' lacks some of their figures. "
                f"{error.ename}: {error.evalue.replace(scratch, '')}"
            ) from error
    return notebook


def _check_belong_together(files: list[Path]) -> None:
    """A folder that was used twice has figures of both runs. The prose names the models, and one processor."""
    timed: dict[str, Path] = {}
    for file in (file for file in files if (bundled("notebooks") / MEASUREMENTS / file.name).is_file()):
        record, ours = Record.load(file), Record.load(bundled("notebooks") / MEASUREMENTS / file.name)
        again = f"Measure it again: workbench figures -o {shlex.quote(str(file.parent))} --only {file.stem}"
        if (model := record.settings["model"]) != ours.settings["model"]:
            raise WorkbenchError(f"'{file}' is of '{model}', and the post is about '{ours.settings['model']}'. {again}")
        if "threads" in record.settings:
            timed.setdefault(record.machine["cpu"], file)
    if len(timed) > 1:
        raise WorkbenchError(
            " and ".join(f"'{file}' was measured on {cpu}" for cpu, file in timed.items())
            + ", but the post names one processor. Measure all the figures on one."
        )
