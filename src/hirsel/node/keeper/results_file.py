"""This module reads a rank's results, which are lines of JSON, with a bound on the work of each reading."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat

import msgspec

from hirsel.model.jobs.results import take_values
from hirsel.model.limits import MAX_RESULTS_RATE
from hirsel.model.messages import Results
from hirsel.model.records import Value
from hirsel.model.text import quoted, readable
from hirsel.model.units import format_size

_SMALL = 2**16
"""A file no larger is read from its start whenever it has changed, so a program may also rewrite it."""
_MOST_BAD_LINES = 1000
"""After this many a reading skips to its last lines, as each costs far more than a good one."""
_MOST_LOOSE = 2**18
"""A longer line must be strict JSON, as anything else takes far longer to read."""
_decode = msgspec.json.Decoder(dict[str, object]).decode
_decode_first = json.JSONDecoder().raw_decode
_LINE = re.compile(rb"\{\r?\n(?:[ \t].*+\n)*+\}|[^\r\n]+")
"""An object that is indented over several lines, as jq prints one, counts as one line."""
_ODD_NUMBER = re.compile(r'"(?:[^"\\]|\\.)*+"?|(-?nan\b)|(inf(?:inity)?\b)|(?<![0-9])(\.)', re.IGNORECASE)
"""This finds numbers as printf, awk and bc write them, and texts so that those are passed over."""


class ResultsFile:
    """This holds the last value of each name in one file, and how far the file has been read."""

    def __init__(self, path: bytes) -> None:
        self._path = path
        self._values: dict[str, Value] = {}
        self._problem: str | None = None
        self._offset = 0
        self._seen = 0, 0, 0
        """These are the file's inode, size and time of change at the last reading."""

    def snapshot(self) -> Results:
        return Results(dict(self._values), self._problem)

    def read(self, final: bool) -> bool:
        """Take in what is new, and say whether that changed anything. Half a line is left for later."""
        before = self.snapshot()
        try:
            descriptor = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                self._read(descriptor, final)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            self._seen = 0, 0, 0
        except OSError as error:
            self._note(f"$HIRSEL_RESULTS cannot be read: {error.strerror}")
        return self.snapshot() != before

    def _read(self, descriptor: int, final: bool) -> None:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            self._note("$HIRSEL_RESULTS is not a plain file")
            return
        size, seen = status.st_size, self._seen
        self._seen = status.st_ino, size, status.st_mtime_ns
        if self._seen == seen and not final:
            return
        if size <= _SMALL or size < self._offset or status.st_ino != seen[0]:
            self._offset, self._problem = 0, None
        if size - self._offset > MAX_RESULTS_RATE:
            half = MAX_RESULTS_RATE // 2
            self._take(os.pread(descriptor, half, self._offset).rpartition(b"\n")[0])
            self._offset = size - len(os.pread(descriptor, half, size - half).partition(b"\n")[2])
            self._note(
                f"it reported more than the limit of {format_size(MAX_RESULTS_RATE)} in a second, "
                "so only the first and the last of those lines were read"
            )
        data = os.pread(descriptor, size - self._offset, self._offset)
        # A file that is one object is not passed, since the next may be written over it.
        if self._offset == 0 and b"}\n{" not in data and len(whole := _parse(data)) == 1:
            self._note(take_values(self._values, whole[0].items()))
            return
        if not final and not _parse(data[(end := data.rfind(b"\n") + 1) :]):
            data = data[:end]
        self._offset += len(data)
        self._take(data)

    def _take(self, data: bytes) -> None:
        latest: dict[str, object] = {}
        lines = list(filter(None, map(bytes.strip, _LINE.findall(data))))
        if not self._gather(lines, latest):
            self._gather(lines[-_MOST_BAD_LINES:], latest)
        self._note(take_values(self._values, latest.items()))

    def _gather(self, lines: list[bytes], latest: dict[str, object]) -> bool:
        """Merge the lines into `latest`, and say whether few enough were bad that all were read."""
        bad = 0
        for line in lines:
            if objects := _parse(line):
                for values in objects:
                    _merge(latest, values)
            elif (bad := bad + 1) == 1:
                self._note(
                    "a line of $HIRSEL_RESULTS was skipped, as it is not one JSON object in UTF-8: "
                    + quoted(readable(line[:100]))
                )
            elif bad > _MOST_BAD_LINES:
                return False
        return True

    def _note(self, problem: str | None) -> None:
        self._problem = self._problem or problem


def _merge(latest: dict[str, object], values: dict[str, object], depth: int = 0) -> None:
    """Update `latest`, so that an inner object keeps the names which a later line does not repeat."""
    for name, value in values.items():
        if type(value) is dict and depth < 64 and isinstance(earlier := latest.get(name), dict):
            _merge(earlier, value, depth + 1)
        else:
            latest[name] = value


def _parse(line: bytes) -> list[dict[str, object]]:
    """Return a line's objects, or none if it holds anything else. `json.dump` puts nothing between two."""
    try:
        return [_decode(line)]
    except (ValueError, RecursionError):
        return _parse_loosely(line) if len(line) <= _MOST_LOOSE else []


def _parse_loosely(line: bytes) -> list[dict[str, object]]:
    objects: list[dict[str, object]] = []
    at = 0
    with contextlib.suppress(ValueError, RecursionError):
        text = _ODD_NUMBER.sub(_respelt, line.decode("utf-8-sig")).strip()
        while text.startswith("{", at):
            values, at = _decode_first(text, at)
            objects.append(values)
            while text[at : at + 1].isspace():
                at += 1
        if at == len(text):
            return objects
    return []


def _respelt(found: re.Match[str]) -> str:
    return (found[0], "NaN", "Infinity", "0.")[found.lastindex or 0]
