"""The blog post: its notebook run on saved measurements, as Markdown and as one HTML page."""

from __future__ import annotations

import re
import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench._display import escaped
from workbench._errors import WorkbenchError
from workbench._files import bundled, make_folder, write_contents
from workbench.measure._record import Record
from workbench.publish._subjects import DECODER, MOBILENET
from workbench.zoo._models import FASHION_MODEL, SMALL_VIT

NOTEBOOK, MEASUREMENTS = "11-what-did-we-learn.ipynb", "measurements"
# The figures that it reads, and the model that its prose takes each to be of.
ABOUT = {
    "rivals": MOBILENET,
    "decoding": DECODER,
    "accuracy-against-latency": FASHION_MODEL,
    "compiling": FASHION_MODEL,
    "transposes": FASHION_MODEL,
    "int8-and-int4": SMALL_VIT,
    "peak-memory": "gpt2-shaped",
}
_OF_HUB_MODELS = ("rivals", "decoding")  # which a run without --full cannot make
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 18px/1.55 system-ui, sans-serif; color: #222; background: #fff; max-width: 680px; margin: 2em auto; padding: 0 12px }}
h1, h2 {{ line-height: 1.2 }}
img {{ display: block; width: 560px; max-width: 100%; height: auto; margin: 1.5em auto }}
pre {{ background: #f4f4f4; padding: 12px; overflow-x: auto; font-size: 13px }}
</style>
{body}
</html>
"""  # noqa: E501


def write_post(folder: Path, figures: Path | None = None, url: str | None = None) -> list[Path]:
    """`figures` is a folder from `workbench figures`. By default the measurements are the bundled ones.

    `url` is where its readers get the project.
    """
    from nbconvert import HTMLExporter, MarkdownExporter

    if url is not None and not re.fullmatch(r"https?://[\w./:%~+@#?=&-]+", url):
        raise WorkbenchError(f"--url is an http or https address with no spaces or brackets, not {url!r}.")
    notebook = _executed(_records(figures))
    if url:
        notebook.cells[-1].source = notebook.cells[-1].source.replace("its repository", f"[its repository]({url})")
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


def _executed(records: Mapping[str, Record]) -> Any:
    import nbformat
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError

    notebook = nbformat.read(bundled("notebooks") / NOTEBOOK, 4)
    with tempfile.TemporaryDirectory() as scratch:
        (copies := Path(scratch, MEASUREMENTS)).mkdir()
        for name, record in records.items():
            record.save(copies / f"{name}.json")
        try:
            NotebookClient(
                notebook, extra_arguments=["--log-level=ERROR"], resources={"metadata": {"path": scratch}}
            ).execute()
        except CellExecutionError as error:
            raise WorkbenchError(f"A measurement lacks what the post reads. {error.ename}: {error.evalue}") from error
    return notebook


def _records(figures: Path | None) -> dict[str, Record]:
    """A folder that was used twice has figures of both runs, but the prose names the models."""
    ours = {name: Record.load(bundled("notebooks") / MEASUREMENTS / f"{name}.json") for name in ABOUT}
    if figures is None:
        return ours
    again = f"workbench figures -o {shlex.quote(str(figures))} --only"
    files = {name: file for name in ABOUT if (file := figures / f"{name}.json").is_file()}
    if missing := [name for name in ABOUT if name not in (*files, *_OF_HUB_MODELS)]:
        raise WorkbenchError(f"'{figures}' lacks figures that the post uses. Measure them: {again} {','.join(missing)}")
    timed: dict[str, Path] = {}
    for name, file in files.items():
        if (model := str((record := Record.load(file)).settings["model"])).partition(",")[0] == ABOUT[name]:
            ours[name] = record
            if "threads" in record.settings:
                timed.setdefault(record.machine["cpu"], file)
        elif name not in _OF_HUB_MODELS:
            raise WorkbenchError(
                f"'{file}' is of '{model}', and the post is about '{ABOUT[name]}'. Measure it again: {again} {name}"
            )
    if len(timed) > 1:
        raise WorkbenchError(
            " and ".join(f"'{file}' was measured on {cpu}" for cpu, file in timed.items())
            + ". Measure all the figures on one processor."
        )
    return ours
