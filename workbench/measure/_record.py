"""The one format that measurements are stored in. docs/formats.md describes it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from typing import Any

from workbench._display import Displayed, Table
from workbench._errors import WorkbenchError, check_choice
from workbench._files import StrPath, as_path, write_bytes
from workbench.measure._summary import headline, tables

FORMAT, VERSION = "onnx-workbench-measurement", 1
_MOST_BYTES = 2**28


@dataclass(frozen=True, repr=False)
class Record(Displayed):
    """What was measured, on which machine and how, and the results as named tables: lists of flat dicts."""

    kind: str
    machine: dict[str, Any]
    settings: dict[str, Any]
    tables: dict[str, list[dict[str, Any]]]
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1, allow_nan=False)

    def to_csv(self, table: str | None = None) -> str:
        """One of its tables, by default the first."""
        check_choice("table", table := next(iter(self.tables), "") if table is None else table, self.tables)
        header = list(dict.fromkeys(key for row in self.tables[table] for key in row))
        return Table(table, header, [[row.get(key) for key in header] for row in self.tables[table]]).csv()

    def save(self, path: StrPath) -> None:
        write_bytes(as_path(path), self._as_file())

    @classmethod
    def load(cls, path: StrPath) -> Record:
        path = as_path(path)
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise WorkbenchError(f"'{path}' is past the limit of 256 MiB for a measurement.")
            data = json.loads(path.read_bytes())  # from bytes it detects UTF-16 and byte-order marks
        except OSError as error:
            raise WorkbenchError(f"Cannot read '{path}': {error.strerror}.") from error
        except (ValueError, RecursionError) as error:
            raise WorkbenchError(f"'{path}' is not a measurement: it is not valid JSON ({error}).") from error
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise WorkbenchError(f"'{path}' is not a measurement: its \"format\" is not '{FORMAT}'.")
        if not isinstance(data.get("version"), int | float):
            raise WorkbenchError(f"The measurement '{path}' is damaged: its version is not a number.")
        if data["version"] != VERSION:
            raise WorkbenchError(
                f"'{path}' has format version {data['version']}, and this release reads {VERSION}. "
                "Upgrade onnx-workbench."
            )
        try:
            record = cls(**{each.name: data[each.name] for each in fields(cls)})
            str(record)  # reads every field that its kind must have
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise WorkbenchError(f"The measurement '{path}' is damaged: {error} is missing or wrong.") from error
        return record

    def _as_file(self) -> bytes:
        return f"{self.to_json()}\n".encode()

    def _headline(self) -> str:
        return headline(self.kind, self.machine, self.settings)

    def _tables(self) -> list[Table]:
        return tables(self.settings, self.tables)
