"""This module keeps typed values in JSON files that carry a format number."""

from __future__ import annotations

from typing import Generic, TypeVar

import msgspec

from hirsel.home.files import read_json, write_file
from hirsel.model.errors import HirselError

T = TypeVar("T", bound=msgspec.Struct)


class VersionedFile(Generic[T]):
    """This file holds one typed value and its format's number, and is written only when that changes."""

    def __init__(self, path: str, kind: type[T], format: int, if_damaged: str) -> None:
        """Every field of `kind` has a default, and one is `format`. `if_damaged` is advice for the user."""
        self._path = path
        fields = read_json(path) or {}
        if fields.get("format", format) != format:
            raise HirselError(f"{path} is from a newer release; upgrade Hirsel")
        try:
            self.found = msgspec.convert(fields, kind, str_keys=True)
        except msgspec.ValidationError:
            raise HirselError(f"{path} is damaged; {if_damaged}") from None
        self._saved = msgspec.json.encode(self.found)

    def save(self, value: T) -> None:
        """Write the value if it has changed, so that it outlasts a power cut."""
        if (data := msgspec.json.encode(value)) != self._saved:
            write_file(self._path, data, lasting=True)
            self._saved = data
