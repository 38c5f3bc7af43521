"""A section's findings. Each is printed as Markdown and appended to the results file as it comes."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
Cell = str | int | float | None


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 1000 else f"{cell:.1f}" if cell >= 100 else f"{cell:.2f}"
    return "" if cell is None else str(cell)


class Table:
    """Prints rows, with a heading wherever the columns change."""

    def __init__(self) -> None:
        self._columns: list[str] = []

    def print(self, cells: dict[str, Cell]) -> None:
        if list(cells) != self._columns:
            self._columns = list(cells)
            headings = " | ".join(column.replace("_", " ") for column in cells)
            print(f"\n| {headings} |\n|{'---|' * len(cells)}")
        print(f"| {' | '.join(map(_text, cells.values()))} |", flush=True)


@dataclass
class Report:
    """Writes a section's findings.

    The file has one JSON object a line, and keeps earlier runs. `run` names this one.
    """

    path: Path
    run: str
    section: str
    has_failed: bool = False
    _table: Table = field(default_factory=Table)

    def row(self, **cells: Cell) -> None:
        self._append({"row": cells})
        self._table.print(cells)

    def note(self, text: str) -> None:
        self._append({"note": text})
        self._paragraph(text)

    def fail(self, text: str, details: str = "") -> None:
        self.has_failed = True
        self._append({"failure": text, "details": details})
        self._paragraph(f"**FAILED:** {text}" + (f"\n\n```\n{details.rstrip()}\n```" if details else ""))

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """An error inside is a failure, and the section goes on."""
        try:
            yield
        except Exception:
            self.fail(name, traceback.format_exc())

    def rows_of(self, section: str) -> list[dict[str, Any]]:
        """In this run. An earlier one may have been cut off inside a line."""
        start = json.dumps(self._heading(section))[:-1] + ', "row"'
        lines = self.path.read_text().splitlines()
        return [json.loads(line)["row"] for line in lines if line.startswith(start)]

    def _heading(self, section: str) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "run": self.run, "section": section}

    def _append(self, finding: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(self._heading(self.section) | finding) + "\n")

    def _paragraph(self, text: str) -> None:
        self._table = Table()
        print(f"\n{text}", flush=True)
