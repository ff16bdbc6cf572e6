"""This command brings a job's port to this machine."""

from __future__ import annotations

import contextlib
import resource
import time
from collections.abc import Callable

import click

from hirsel.cli import job_text
from hirsel.cli.job_names import find_job
from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import say, show_json, show_lines
from hirsel.client.forwarding import Forward

_REPEAT_AFTER = 30.0


@click.command()
@click.argument("id")
@click.argument("local_port", required=False, type=click.IntRange(0, 65535))
@reporting
def forward(id: str, local_port: int | None, as_json: bool) -> int:
    """Bring a job's --port to this machine, and print its URL.

    It goes through the pool's own connection, and runs until it is interrupted or the job ends. ID may also
    be the job's name, or `last`. LOCAL_PORT is by default the job's own number, or else any that is free.
    """
    pool = the_pool()
    job = find_job(pool, id, only=True)
    with contextlib.suppress(ValueError):  # each connection takes three descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Forward(pool.line, job.id, local_port, on_problem=_throttled_say()) as local:
        server = local.server
        if as_json:
            show_json({"id": job.id, "url": local.url, "port": local.port, "server": server})
        else:
            show_lines([local.url])
            say(f"it leads to port {server['port']} of job {job.id} on {server['node']}; Ctrl-C ends it")
        ended = job.wait()
        local.drain()
    say(job_text.ending(ended))
    return int(ended.state == "failed")


def _throttled_say() -> Callable[[str], None]:
    """Return a `say` that seldom repeats a text, since a browser's many connections all fail alike."""
    said_at: dict[str, float] = {}

    def tell(text: str) -> None:
        if time.monotonic() - said_at.get(text, -_REPEAT_AFTER) >= _REPEAT_AFTER:
            said_at[text] = time.monotonic()
            say(text)

    return tell
