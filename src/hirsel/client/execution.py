"""This module runs a command inside a running job, for the Python API."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from subprocess import CompletedProcess
from typing import Any

from hirsel.client.channels import Channel
from hirsel.client.line import Line
from hirsel.home.threads import in_background
from hirsel.model.errors import BadRequest, HirselError


def run_in_job(
    line: Line,
    job: str,
    command: Sequence[str | os.PathLike[str]],
    rank: int,
    input: str | bytes | None,
    env: Mapping[str, str],
    text: bool,
    timeout: float | None,
) -> CompletedProcess[Any]:
    if isinstance(command, str | bytes):
        raise BadRequest("the command must be a list of words; for a line of shell, use ['sh', '-c', LINE]")
    words = [os.fsdecode(word) if isinstance(word, bytes | os.PathLike) else str(word) for word in command]
    channel = Channel.open(line, job, "exec", {"command": words, "rank": rank, "env": dict(env)})
    streams, status = {1: bytearray(), 2: bytearray()}, []
    failures: list[HirselError] = []

    def feed() -> None:
        with contextlib.suppress(HirselError):  # the reader meets the same failure
            channel.write(input.encode() if isinstance(input, str) else input or b"", last=True)

    def collect() -> None:
        try:
            for event in channel.events():
                streams[event.stream] += event.data
                streams[2] += f"hirsel: {event.problem}\n".encode() if event.problem else b""
                status.extend([] if event.exit_code is None else [event.exit_code])
        except HirselError as error:
            failures.append(error)

    with contextlib.closing(channel):
        in_background(feed)
        reader = in_background(collect)
        reader.join(timeout)
        if reader.is_alive():
            raise TimeoutError(f"the command had not ended after {timeout:g} s, and was stopped")
    if failures:
        raise failures[0]
    return CompletedProcess(
        words, status[0], *(x.decode(errors="replace") if text else bytes(x) for x in streams.values())
    )
