"""This module reads and fills in the format strings of `squeue` and `sinfo`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from hirsel.slurm_commands.errors import SlurmError, note

T = TypeVar("T")
MAX_WIDTH = 100_000
_LONG_WIDTH = 20


class Field(Generic[T]):
    """A field has a letter for `--format`, names for `--Format`, or both."""

    def __init__(self, spellings: str, header: str, value: T, cut: bool = True) -> None:
        self.spellings, self.header, self.value = spellings.split(), header, value
        self.cut = cut
        """A value that is too wide is cut off. A duration is not, since it would then be another."""


class Cell(NamedTuple, Generic[T]):
    """One field in a format, with the text that follows it."""

    field: Field[T]
    width: int | None
    """It is `None` for a cell that is as wide as its widest value, and 0 for one with no width."""
    right: bool
    suffix: str = ""


class Format(Generic[T]):
    """A format is some text, and then cells."""

    def __init__(self, fields: Iterable[Field[T]], what: str) -> None:
        self._fields = {spelling: field for field in fields for spelling in field.spellings}
        self._what, self.prefix = what, ""
        self.cells: list[Cell[T]] = []

    def read_short(self, text: str) -> Format[T]:
        """Read the value of `--format`, such as `%.18i %j`. A wrong field stays as it is, as in Slurm."""
        if text == "%all":
            text = "|".join(f"%{letter}" for letter in self._fields if len(letter) == 1)
        for match in re.finditer(r"%%|%(\.?)(#|[0-9]*)(.?)|[^%]+", text, re.DOTALL):
            if match[3] and (field := self._fields.get(match[3])):
                self.cells.append(Cell(field, None if match[2] == "#" else _width(match[2]), bool(match[1])))
                continue
            if match[3] is not None:
                note(f"error: Invalid {self._what} format specification: {match[3]}")
            literal = "%" if match[0] == "%%" else match[0]
            if self.cells:
                self.cells[-1] = self.cells[-1]._replace(suffix=self.cells[-1].suffix + literal)
            else:
                self.prefix += literal
        return self

    def read_long(self, text: str) -> Format[T]:
        """Read the value of `--Format`, such as `jobid:.10,name:|`."""
        if text.lower() == "all":
            return self.read_short("%all")
        for item in filter(None, text.split(",")):
            name, colon, rest = item.partition(":")
            if len(name) < 2 or (field := self._fields.get(name.strip().lower())) is None:
                note(f"error: Invalid {self._what} format specification: {name}")
                continue
            right = rest.startswith(".")
            suffix = rest[right:].lstrip("0123456789")
            width = _width(rest[right:].removesuffix(suffix)) if colon else _LONG_WIDTH
            self.cells.append(Cell(field, width, right, suffix))
        return self

    def read_sort(self, text: str) -> list[tuple[Field[T], bool]]:
        """Read the value of `--sort`, such as `P,-t`. Return each field, and whether it descends."""
        keys = []
        for sign, letter in re.findall(r"([-+]?)#?([^,+#-])", text):
            if letter not in self._fields:
                raise SlurmError(f"Invalid sort specification: {letter}")
            keys.append((self._fields[letter], sign == "-"))
        return keys

    def lines(self, columns: Sequence[Sequence[Any]], header: bool) -> list[str]:
        """Return a line for each row. There is one column for each cell."""
        head = body = self.prefix.replace("%", "%%")
        for cell, column in zip(self.cells, columns, strict=True):
            width = cell.width
            if width is None:
                width = max([len(cell.field.header), 9, *(len(str(each)) for each in column)])
            start, end = f"%{'' if cell.right else '-'}{width or ''}", "s" + cell.suffix.replace("%", "%%")
            head += start + f".{width}" * bool(width) + end
            body += start + f".{width}" * bool(width and cell.field.cut) + end
        lines = list(map(body.__mod__, zip(*columns, strict=True)))
        return [head % tuple(cell.field.header for cell in self.cells)] * header + lines


def _width(digits: str) -> int:
    if len(digits) > 9 or int(digits or 0) > MAX_WIDTH:
        raise SlurmError(f"a field can be at most {MAX_WIDTH:,} characters wide")
    return int(digits or 0)
