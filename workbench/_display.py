"""Tables that show as text in a terminal and as HTML in a notebook. Every cell is untrusted, and escaped here."""

from __future__ import annotations

import csv
import html
import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_CODE_STYLE = "font:90%/1.35 monospace;max-height:40em;overflow:auto;white-space:pre;margin-left:1em"


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    folded: bool = False  # long, so a notebook shows only the title until it is clicked

    def text(self) -> str:
        cells = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        columns = [(max(len(row[i]) for row in cells), self._is_numeric(i)) for i in range(len(self.header))]
        lines = [
            "  ".join(c.rjust(w) if numeric else c.ljust(w) for c, (w, numeric) in zip(row, columns, strict=True))
            for row in cells
        ]
        return "\n".join([printable(self.title), *(f"  {line}".rstrip() for line in lines)])

    def html(self) -> str:
        sides = ["right" if self._is_numeric(i) else "left" for i in range(len(self.header))]

        def line(tag: str, row: Sequence[object]) -> str:
            cells = (f'<{tag} style="text-align:{s}">{escaped(c)}</{tag}>' for c, s in zip(row, sides, strict=True))
            return f"<tr>{''.join(cells)}</tr>"

        body = "".join(line("td", row) for row in self.rows)
        return (
            f"<details{'' if self.folded else ' open'}><summary>{escaped(self.title)}</summary>"
            f'<table style="margin-left:1em"><thead>{line("th", self.header)}</thead><tbody>{body}</tbody></table>'
            "</details>"
        )

    def plain(self) -> dict[str, object]:
        """For a script that puts each cell on a page as text."""
        rows = [[printable(cell) for cell in row] for row in self.rows]
        return {"title": printable(self.title), "header": list(self.header), "rows": rows, "folded": self.folded}

    def csv(self) -> str:
        """Text that a spreadsheet would take for a formula gets an apostrophe, which marks it as text."""

        def cell(value: object) -> object:
            text = printable(value) if isinstance(value, str) else None
            return value if text is None else "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text

        csv.writer(file := io.StringIO()).writerows([cell(each) for each in row] for row in (self.header, *self.rows))
        return file.getvalue()

    def _is_numeric(self, column: int) -> bool:
        return all(str(row[column])[:1] in "-0123456789" for row in self.rows)


class Source(str):
    """Code. A notebook shows it as it would print."""

    def _repr_html_(self) -> str:
        lines = "\n".join(map(escaped, self.split("\n")))
        return f'<pre class="tex2jax_ignore mathjax_ignore" style="{_CODE_STYLE}">{lines}</pre>'

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(self)


@dataclass(frozen=True)
class Listing:
    """Lines of code, among tables."""

    title: str
    rows: str
    folded: bool = False

    def text(self) -> str:
        lines = ["..."] if self.folded else self.rows.split("\n")
        return "\n".join([self.title, *(f"  {printable(line)}" for line in lines)])

    def html(self) -> str:
        opening = f"<details{'' if self.folded else ' open'}><summary>{escaped(self.title)}</summary>"
        return f"{opening}{Source(self.rows)._repr_html_()}</details>"


class Displayed(ABC):
    """Something that shows itself as a headline and a few tables."""

    @abstractmethod
    def _headline(self) -> str: ...

    @abstractmethod
    def _tables(self) -> Sequence[Table | Listing]: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {printable(self._headline())}>"

    def __str__(self) -> str:
        return "\n\n".join([printable(self._headline()), *(t.text() for t in self._tables() if t.rows)])

    def _repr_html_(self) -> str:
        tables = "".join(table.html() for table in self._tables() if table.rows)
        # The classes keep MathJax away from names with dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{escaped(self._headline())}</b></p>{tables}</div>'


def printable(value: object) -> str:
    """Control characters spelled out, so that a name cannot drive the terminal."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escaped(value: object) -> str:
    return html.escape(printable(value))


def in_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
