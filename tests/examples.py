"""The examples in the manual, and the folder that they run in.

A page's `python` and `sh` blocks run in order, in a folder that has:

- `model.onnx`: the bundled MobileNetV2, whose input is `image`, 1x3x64x64
- `photos/`: 40 pictures for it, and `labels.csv` with their classes

A block that cannot run there follows a comment with the reason, `<!-- Not run: it needs a GPU. -->`.
Its calls and commands are still held against the real signatures.
"""

import ast
import inspect
import re
import shlex
import shutil
import subprocess
from typing import NamedTuple

import numpy as np
from PIL import Image

import workbench as wb
from tests.helpers import ROOT
from workbench.cli import main
from workbench.cli._parser import build_parser

_BLOCK = re.compile(r"^(<!-- Not run: .+? -->\n)?```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
PICTURES = 40


class Example(NamedTuple):
    language: str
    code: str
    runs: bool


def examples_of(page):
    blocks = _BLOCK.findall(page.read_text(encoding="utf-8"))
    return [Example(language, code, not excuse and language in ("python", "sh")) for excuse, language, code in blocks]


def furnish(folder):
    shutil.copyfile(ROOT / "datasets" / "fashion-mobilenetv2.onnx", folder / "model.onnx")
    (folder / "photos").mkdir()
    data, lines = wb.zoo.dataset("fashion-mnist")[:PICTURES], ["file,label"]
    for number, (pixels, label) in enumerate(zip(data.pictures, data.labels, strict=True)):
        Image.fromarray(np.asarray(pixels)).save(folder / f"photos/{number}.png")
        lines.append(f"photos/{number}.png,{label}")
    (folder / "labels.csv").write_text("\n".join(lines))


def run(examples):
    """In the current folder. Gives the names that they define, and what the shell's commands printed."""
    scope, printed = {}, ""
    for example in (each for each in examples if each.runs):
        if example.language == "python":
            exec(example.code, scope)
        elif all(words[0] == "workbench" for words in _commands(example.code)):
            for words in _commands(example.code):
                assert main(words[1:]) == 0, words
        else:
            printed += subprocess.run(["sh", "-ec", example.code], check=True, capture_output=True, text=True).stdout
    return scope, printed


def check_unrun(example):
    if example.language == "sh":
        for words in _commands(example.code):
            if words[0] == "workbench":
                build_parser().parse_args(words[1:])
    elif example.language == "python":
        for call in (node for node in ast.walk(ast.parse(example.code)) if isinstance(node, ast.Call)):
            if re.fullmatch(r"wb(\.\w+)+", name := ast.unparse(call.func)):
                keywords = {each.arg: None for each in call.keywords if each.arg}
                inspect.signature(eval(name, {"wb": wb})).bind_partial(*call.args, **keywords)


def _commands(code):
    return [words for line in code.replace("\\\n", "").splitlines() if (words := shlex.split(line, comments=True))]
