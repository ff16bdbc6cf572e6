"""This module puts its time before each line of a job's output."""

from __future__ import annotations

from datetime import datetime
from typing import Any

_UNKNOWN = b"- "


class Timestamps:
    """This class stamps the chunks of successive answers. A line has the time of its first byte."""

    def __init__(self) -> None:
        self.unknown = False
        """Some line had no time, because it was written by a release that kept none."""
        self._unfinished: set[tuple[str, int, int, str]] = set()

    def stamp(self, answer: dict[str, Any]) -> dict[str, Any]:
        for chunk in answer["chunks"]:
            key = answer["id"], answer["attempt"]["attempt"], chunk["rank"], chunk["stream"]
            data, at = chunk["data"], chunk.get("at")
            prefix = _UNKNOWN if at is None else _format(at)
            self.unknown |= at is None and not chunk.get("dropped")
            first = b"" if key in self._unfinished else prefix
            chunk["data"] = first + data[:-1].replace(b"\n", b"\n" + prefix) + data[-1:]
            (self._unfinished.discard if data.endswith(b"\n") else self._unfinished.add)(key)
        return answer


def _format(at: float) -> bytes:
    return datetime.fromtimestamp(at).astimezone().isoformat(timespec="milliseconds").encode() + b" "
