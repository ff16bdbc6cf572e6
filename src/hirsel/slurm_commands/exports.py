"""This module decides which of the submitter's variables a job gets."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from hirsel.client.submission import submitters_environment
from hirsel.model.limits import MAX_COMMAND_BYTES
from hirsel.model.text import quoted_path
from hirsel.slurm_commands.errors import SlurmError

_ALWAYS = (b"SLURM_", b"HIRSEL_HOME", b"HIRSEL_POOL")


class Exports(NamedTuple):
    variables: dict[bytes, bytes]
    onto_login: bool = False
    """They are added to the environment that the user has on logging in to the node."""


def exports(options: Mapping[str, str | None]) -> Exports:
    own = submitters_environment()
    login = "get-user-env" in options
    if path := options.get("export-file"):
        return Exports(_read_file(path), login)
    quoted_or_plain = r"""(?:"[^"]*"|'[^']*'|[^,])+"""
    entries = re.findall(quoted_or_plain, options.get("export") or "ALL")
    modes = {entry.upper() for entry in entries} & {"ALL", "NONE", "NIL"}
    variables = {name: value for name, value in own.items() if "ALL" in modes or name.startswith(_ALWAYS)}
    for entry in entries:
        name, equals, value = os.fsencode(entry).partition(b"=")
        if equals:
            variables[name] = value[1:-1] if re.fullmatch(rb"(?s)([\"']).*\1", value) else value
        elif entry.upper() not in modes and name in own:
            variables[name] = own[name]
    return Exports(variables, login or not modes & {"ALL", "NIL"})


def _read_file(path: str) -> dict[bytes, bytes]:
    """Read `NAME=VALUE` entries with NUL between them, from a file or a descriptor's number."""
    try:
        with open(int(path) if re.fullmatch("[0-9]{1,9}", path) else path, "rb") as file:
            data = file.read(MAX_COMMAND_BYTES + 1)
    except OSError as error:
        raise SlurmError(f"cannot read --export-file {quoted_path(path)}: {error.strerror}") from None
    entries = [entry.partition(b"=") for entry in data.split(b"\0") if entry]
    if len(data) > MAX_COMMAND_BYTES or not all(name and equals for name, equals, _ in entries):
        raise SlurmError(
            f"--export-file {quoted_path(path)} must hold NAME=VALUE entries with NUL between them, "
            f"of {MAX_COMMAND_BYTES >> 20} MiB at most"
        )
    return {name: value for name, _, value in entries}
