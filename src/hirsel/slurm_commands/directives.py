"""This module reads a batch script, and the flags in its `#SBATCH` lines."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hirsel.model.limits import MAX_SCRIPT_BYTES
from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError, UsageError, note
from hirsel.slurm_commands.flags import Flags, Given

_PIECE = re.compile(r"""(\s+)|(#.*)|\\(.?)|"((?:\\.|[^"\\])*)"|'([^']*)'|([^\s#\\"']+)|(["'])""", re.ASCII)
_NOT_A_SCRIPT = "This does not look like a batch script.  The first line must start with #!"


def checked_script(data: bytes) -> str:
    """Return a script's text, or say why it could not be run."""
    if len(data) > MAX_SCRIPT_BYTES:
        raise SlurmError(f"Batch script is larger than the limit of {MAX_SCRIPT_BYTES >> 20} MiB")
    if not data.strip():
        raise SlurmError("Batch script is empty!")
    if data.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise SlurmError(f"{_NOT_A_SCRIPT}, and it starts with a byte order mark; save it as plain UTF-8")
    if not re.match(rb"#![ \t]*\S", data):
        raise SlurmError(f"{_NOT_A_SCRIPT} followed by the path to an interpreter, as in #!/bin/sh")
    if b"\0" in data:
        raise SlurmError("The Slurm controller does not allow scripts that contain a NULL character '\\0'.")
    if b"\r\n" in data or b"\r" in data.partition(b"\n")[0]:
        raise SlurmError(
            "Batch script contains DOS line breaks (\\r\\n) instead of expected UNIX line breaks (\\n)."
        )
    return data.decode("utf-8", "surrogateescape")


def read_directives(script: str, flags: Flags) -> Given:
    """Return the flags of the `#SBATCH` lines, which count only before the first command."""
    words = [word for number, text in header_lines(script, "#SBATCH") for word in split_words(text, number)]
    given, stray = flags.parse(words)
    if stray and stray[0].lower() in ("hetjob", "packjob"):
        raise SlurmError(f"#SBATCH {stray[0]} is not supported: submit each part as a job of its own")
    if stray:
        raise UsageError(f"Invalid directive found in batch script: {quoted(stray[0])}")
    return given


def note_late_directive(script: str) -> None:
    """Say so if all the `#SBATCH` lines come too late. In a here-document they are another script's."""
    if "\n#SBATCH" in script and "<<" not in script and not any(header_lines(script, "#SBATCH")):
        note("its #SBATCH lines come after its first command, so they are ignored, as in Slurm")


def header_lines(script: str, prefix: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the rest of each line with that prefix, up to the first command."""
    for number, line in enumerate(script.split("\n"), 1):
        if line.startswith(prefix):
            yield number, line.removeprefix(prefix)
        elif line.strip()[:1] not in ("", "#"):
            return


def split_words(text: str, number: int) -> list[str]:
    """Split a directive. Quotes and backslashes work, `#` begins a comment anywhere, and nothing expands."""
    words: list[list[str]] = [[]]
    for match in _PIECE.finditer(text):
        space, comment, escaped, doubly, singly, plain, unmatched = match.groups()
        if unmatched:
            raise SlurmError(f"line {number}: Unmatched `{unmatched}` in [{text.strip()[:200]}]")
        if space or comment:
            words.append([])
        else:
            words[-1].append(escaped or re.sub(r"\\(.)", r"\1", doubly or "") or singly or plain or "")
    return ["".join(pieces) for pieces in words if pieces]
