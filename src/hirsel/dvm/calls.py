"""A task or a client calls these functions, on a cluster that has a `DvmPlugin`."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from distributed import Client, get_client

from hirsel.dvm.prrte import DvmError
from hirsel.model.errors import BadRequest
from hirsel.model.launcher_env import STEP_VARIABLES
from hirsel.model.limits import MAX_RANKS
from hirsel.model.units import parse_duration, parse_integer

URI, RUN = "hirsel_dvm_uri", "hirsel_dvm_run"
Word = str | bytes | os.PathLike[str] | int | float


@dataclass(frozen=True)
class MpiResult:
    returncode: int
    """The code given to `MPI_Abort`, or else the status of the rank that failed first, or 0."""
    stdout: str
    stderr: str


def dvm_uri(client: Client | None = None) -> str:
    """Return the URI for `prun --dvm-uri`. Ask before each use, as a dead or idle DVM is replaced."""
    return str(_ask(client, URI, {}))


def run_mpi(
    command: Iterable[Word],
    ranks: int,
    *,
    nodes: int | None = None,
    cwd: Word | None = None,
    env: Mapping[str, Word] | None = None,
    timeout: str | float | None = None,
    client: Client | None = None,
) -> MpiResult:
    """Run an MPI program once `ranks` slots are free, spread over exactly `nodes` hosts if that is given.

    `cwd` and `env` are the caller's by default. `timeout` counts from the start, and raises `TimeoutError`.
    """
    if isinstance(command, str | bytes) or not (argv := [_bytes(word) for word in command]):
        raise BadRequest('the command must be a list of words, as in ["./solver", "input.dat"]')
    ranks = parse_integer(ranks, "ranks", 1, MAX_RANKS)
    variables = {_bytes(name): _bytes(value) for name, value in (os.environ if env is None else env).items()}
    request = {
        "python": sys.executable,
        "argv": argv,
        "ranks": ranks,
        "nodes": None if nodes is None else parse_integer(nodes, "nodes", 1, ranks),
        "cwd": os.path.abspath(_bytes(cwd or ".")),
        "env": [b"%s=%s" % pair for pair in variables.items() if not STEP_VARIABLES.fullmatch(pair[0])],
        "timeout": None if timeout is None else parse_duration(timeout, "timeout"),
    }
    answer = _ask(client, RUN, request)
    stdout, stderr = (bytes(answer[name]).decode(errors="replace") for name in ("stdout", "stderr"))
    if answer["returncode"] is None:
        raise TimeoutError(
            f"{os.fsdecode(argv[0])} was ended after {request['timeout']:g} s\n{stderr[-2000:]}"
        )
    return MpiResult(answer["returncode"], stdout, stderr)


def _bytes(word: Word) -> bytes:
    data = os.fsencode(word if isinstance(word, str | bytes | os.PathLike) else str(word))
    if b"\0" in data:
        raise BadRequest(f"{data[:80]!r} holds a NUL character, which no program can be given")
    return data


def _ask(client: Client | None, operation: str, request: dict[str, Any]) -> Any:
    client = client or get_client()
    if (answer := client.sync(getattr(client.scheduler, operation), **request)) is None:
        raise DvmError("this cluster has no DVM; call client.register_plugin(DvmPlugin()) first")
    return answer
