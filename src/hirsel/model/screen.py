"""This module works out what a terminal would be left showing of a job's last lines."""

from __future__ import annotations

import re

_TOKEN = re.compile(
    r"\x1b\[(?P<number>[0-9]{0,4})[0-?]*[ -/]*(?P<command>[@-~])"
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)?"  # a link's address, or a title
    r"|\x1b[ -/]*[0-~]"
    r"|(?P<control>[\x00-\x1f\x7f])"
    r"|(?P<text>[^\x00-\x1f\x7f]+)"
)
_RANK = re.compile(r"^\[rank[0-9]+\]: ?")
_ASIDE = re.compile(
    r"(?m)^Exception ignored .*\n(?:Traceback .*\n(?: .*\n)*)?(?:.*\n)?"  # as Python exits
    r"|^(?:\S+:[0-9]+: \w*Warning: |\[W[0-9 ]).*\n(?: .*\n)?"  # Python's warnings, and PyTorch's
)
_ERROR = re.compile(
    r'(?m)^ +File ".*", line [0-9].*\n(?: .*\n)*[\w.<>]+(?=: |$)'  # what a traceback ends with
    r"|\w(?:Error|Exception):"
    r"|(?i:error|exception|fatal|failed)[:!](?!\s*(?:[0-9]*\.[0-9]|0\b))"  # and not `test error: 0.2`
)
_FURTHEST = 200
"""The cursor moves no further than this at once, so that a few bytes cannot make a long text."""


def screen_lines(output: str) -> list[str]:
    """Return the lines that are not blank, with no colours and only the last state of a progress bar."""
    lines: dict[int, str] = {}
    row = column = 0
    for token in _TOKEN.finditer(output):
        action, number = token["command"] or token["control"], min(int(token["number"] or 0), _FURTHEST)
        line, count = lines.get(row, "").ljust(column), number or 1
        if text := token["text"]:
            lines[row] = line[:column] + text + line[column + len(text) :]
            column += len(text)
        elif action == "K":
            lines[row] = {0: line[:column], 1: " " * (column + 1) + line[column + 1 :]}.get(number, "")
        elif action == "J" and not number:  # to clear the whole screen would hide why the job failed
            lines = {at: x for at, x in lines.items() if at < row} | {row: line[:column]}
        elif action:
            row += {"\n": 1, "A": -count, "F": -count, "B": count, "E": count}.get(action, 0)
            column += {"\b": -1, "\t": 8 - column % 8, "D": -count, "C": count}.get(action, 0)
            column = 0 if action in "\r\nEFH" else count - 1 if action == "G" else max(column, 0)
    return [line.rstrip() for _, line in sorted(lines.items()) if line.strip()]


def last_error(output: str) -> str | None:
    """Return the last line that names an error, since advice and warnings often follow, or else the last."""
    text = "".join(f"{_RANK.sub('', line)}\n" for line in screen_lines(output) if any(map(str.isalnum, line)))
    text = _ASIDE.sub("", text) or text
    if not (ends := [match.end() for match in _ERROR.finditer(text)]):
        return text.split("\n")[-2].strip() if text else None
    line, following, *_ = text[text.rfind("\n", 0, ends[-1]) + 1 :].split("\n")
    return f"{line.strip()} {following.strip()}".rstrip() if line.endswith(":") else line.strip()
