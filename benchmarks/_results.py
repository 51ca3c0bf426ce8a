"""What a part of the benchmarks found: printing it, saving it, and writing it into the pages.

A page has regions that run from `<!-- results: NAME -->` to `<!-- end of results -->`. Each shows the saved results
called NAME or NAME-anything, and is left alone while there are none. `machine` and `headlines` draw on all results.
"""

import json
import re
import statistics
import sys
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

from benchmarks._table import MISSED, markdown, ratio
from tests.helpers import ROOT
from workbench._files import write_bytes
from workbench.measure._machine import describe_machine

FORMAT, VERSION = "onnx-workbench-benchmark", 1
FOLDER, PAGES = ROOT / "benchmarks/results", (ROOT / "docs/benchmarks.md", ROOT / "README.md")
REGION = re.compile(r"(?P<start><!-- results: (?P<name>\w+) -->\n)(?P<body>.*?)(?P<end><!-- end of results -->)", re.S)
_HEADLINE_ORDER = "speed networks integers pruning quantisation encoders decoders accelerating".split()


@dataclass
class Results:
    name: str
    date: str = field(default_factory=lambda: datetime.now(UTC).date().isoformat())
    machine: dict = field(default_factory=describe_machine)
    tables: dict = field(default_factory=dict)  # by caption; a row maps each heading to its cell's text
    notes: list = field(default_factory=list)
    failures: list = field(default_factory=list)
    headlines: list = field(default_factory=list)

    def add(self, caption, row):
        """The row is shown at once, since a part takes minutes."""
        self.tables.setdefault(caption, []).append(row := {heading: str(cell) for heading, cell in row.items()})
        print("; ".join(f"{heading}: {cell}" for heading, cell in row.items()), file=sys.stderr, flush=True)

    def check(self, passed, expectation):
        """A check shows only if it fails."""
        if not passed:
            self.failures.append(expectation)
            print(f"Failed: {expectation}", file=sys.stderr, flush=True)

    def check_engine(self, row, case):
        """`row` is ours, from a record of `wb.measure.benchmark`."""
        self.check(row["agrees"], f"{case}: the outputs agree with the reference")
        self.check(not row["fallback_nodes"], f"{case}: no node falls back")

    def headline(self, model, baseline, speedups, accuracy):
        """A row for the README, of a model that still works. `speedups` are at one thread and, if timed, at two."""
        timed = dict(zip(("Speed-up at one thread", "At two"), [*map(ratio, speedups), "-"], strict=False))
        self.headlines.append({"Model": model, "Compared with": baseline, **timed, "Accuracy": accuracy})

    @property
    def faults(self):
        """The number of missed targets and failed checks."""
        cells = (cell for rows in self.tables.values() for row in rows for cell in row.values())
        return len(self.failures) + sum(MISSED in cell for cell in cells)

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)
        write_bytes(folder / f"{self.name}.json", f"{text}\n".encode())

    def __str__(self):
        return _shown([self])


def load(folder):
    found = []
    for path in sorted(folder.glob("*.json"), key=lambda path: path.stem):
        data = json.loads(path.read_bytes())
        if (data.pop("format", None), data.pop("version", None)) != (FORMAT, VERSION):
            raise SystemExit(f"'{path}' is not a benchmark's result of version {VERSION}. Remove it, or run its part.")
        found.append(Results(**data))
    return found


def write_pages(folder, pages):
    saved = load(folder)
    for page in pages:
        if (new := rewritten(old := page.read_text(encoding="utf-8"), saved)) != old:
            write_bytes(page, new.encode())


def rewritten(text, saved):
    def replaced(region):
        body = saved and _body(region["name"], saved)
        return f"{region['start']}\n{body}\n\n{region['end']}" if body else region[0]

    return REGION.sub(replaced, text)


def _body(name, saved):
    usual = json.loads(statistics.mode(json.dumps(each.machine, sort_keys=True) for each in saved))
    if name == "machine":
        dates = sorted(each.date for each in saved if each.machine == usual)
        when = f"on {dates[0]}" if dates[0] == dates[-1] else f"from {dates[0]} to {dates[-1]}"
        return (
            f"Unless a section names another machine, its figures were measured {when} on {_hardware(usual)}.\n"
            f"The versions were {_versions(usual['versions'])}."
        )
    if name == "headlines":
        return _headlines([each for part in _HEADLINE_ORDER for each in _named(part, saved) if each.headlines])
    own = _named(name, saved)
    elsewhere = {each.name: where for each in own if (where := _difference(each, usual))}
    if len(elsewhere) == len(own) and len(set(elsewhere.values())) == 1:
        elsewhere = {name: elsewhere[own[0].name]}
    return "\n\n".join([*(f"`{part}` was measured {where}." for part, where in elsewhere.items()), _shown(own)])


def _named(name, saved):
    return [each for each in saved if each.name.partition("-")[0] == name]


def _shown(results):
    """Tables with the same caption become one."""
    tables = {}
    for each in results:
        for caption, rows in each.tables.items():
            tables.setdefault(caption, []).extend(rows)
    blocks = [f"{caption}:\n\n{markdown(rows)}" for caption, rows in tables.items()]
    blocks += [note for each in results for note in each.notes]
    blocks += [f"**This check failed:** {failure}." for each in results for failure in each.failures]
    return "\n\n".join(blocks)


def _headlines(results):
    if not results:
        return ""
    models = {}
    for each in results:
        models.setdefault(_hardware(each.machine), []).extend(row["Model"] for row in each.headlines)
    usual, *others = sorted(models, key=lambda machine: -len(models[machine]))
    line = f"Measured on {usual}" + "".join(f"; {' and '.join(models[each])} on {each}" for each in others)
    return f"{markdown([row for each in results for row in each.headlines])}\n\n{line}."


def _difference(results, usual):
    own = results.machine
    versions = {name: version for name, version in own["versions"].items() if usual["versions"].get(name) != version}
    parts = [f"on {_hardware(own)}"] * (_hardware(own) != _hardware(usual))
    parts += [f"with {_versions(versions)}"] * bool(versions)
    return f"{', '.join(parts)}, on {results.date}" if parts else ""


def _hardware(machine):
    return f"{machine['cpu']}, {machine['cores']} cores, {machine['system']}"


def _versions(versions):
    return ", ".join(f"{name} {version}" for name, version in sorted(versions.items()))
