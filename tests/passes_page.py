"""Writes the tables of docs/passes.md from the passes' docstrings."""

import inspect

from tests.helpers import ROOT
from workbench.passes import _pipeline
from workbench.passes._purposes import COMPILING
from workbench.passes._registry import BY_NAME

PAGE = ROOT / "docs" / "passes.md"
START, END = "from the passes' docstrings. -->\n", "<!-- End of the tables. -->"


def row(each):
    does, _, declines = " ".join(inspect.getdoc(each.rule or each.finish).split()).partition(" Declines ")
    options = ", ".join(f"`{name}={value}`" for name, value in each.options.items())
    return (
        f"| `{each.name}` | {does}{f' Options: {options}.' * bool(options)} | {declines[:1].upper()}{declines[1:]} |\n"
    )


def page():
    groups = {"Default": _pipeline._DEFAULT, "Layouts": _pipeline.LAYOUT_PASSES, "Sticks": _pipeline.STICK_PASSES}
    groups["Others"] = [each for each in BY_NAME.values() if not any(each in own for own in groups.values())]
    head = "| Pass | Does | Declines |\n|---|---|---|\n"
    tables = "".join(f"\n## {title}\n\n{head}{''.join(map(row, own))}" for title, own in groups.items())
    tables += "\n## Required for compiling\n\n| Pass | Does | Why it cannot be left out |\n|---|---|---|\n" + "".join(
        f"| `{each.name}` | {each.summary} | {each.required} |\n" for each in COMPILING.required
    )
    text = PAGE.read_text(encoding="utf-8")
    return f"{text.partition(START)[0]}{START}{tables}\n{END}{text.partition(END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
