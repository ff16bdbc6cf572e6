"""This command runs a command or a shell inside a running job."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable
from typing import Any

import click

from hirsel.cli.job_names import find_job
from hirsel.cli.options import pool_option, the_pool
from hirsel.cli.printing import say
from hirsel.client import console
from hirsel.client.channels import Channel
from hirsel.home.files import write_all
from hirsel.home.threads import in_background
from hirsel.model.errors import HirselError, Unavailable

_SHELL = (
    "/bin/sh",
    "-c",
    'for s in "$SHELL" bash; do command -v "$s" >/dev/null && exec "$s"; done; exec sh',
)
"""This runs the job's own shell, or another where its node or its image lacks that."""


class _OptionsAroundId(click.Command):
    """Options may stand before and after the job's id, and the command begins at the next other word."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at, words = 0, 0
        while at < len(args) and args[at] != "--":
            words += not args[at].startswith("-")
            if words == 2:
                return super().parse_args(ctx, [*args[:at], "--", *args[at:]])
            at += 2 if args[at] in ("--rank", "--pool") else 1
        return super().parse_args(ctx, args)


@click.command(cls=_OptionsAroundId)
@click.argument("id")
@click.option(
    "--rank", type=click.IntRange(0), default=0, metavar="N", help="The rank to enter. The default is 0."
)
@click.option(
    "--tty/--no-tty",
    default=None,
    help="Give the command a terminal, or none. It has one if yours is both input and output.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[--] [COMMAND]...")
@pool_option
def exec(id: str, rank: int, tty: bool | None, command: tuple[str, ...]) -> int:
    """Run a command or a shell inside a running job.

    It has the rank's node, folder, variables, cards, limits and container, and it ends with the job.

    \b
    hirsel exec 12 nvidia-smi
    hirsel exec 12 --rank 3
    """
    pool, terminal = the_pool(), all(map(os.isatty, (0, 1, 2))) if tty is None else tty
    job = find_job(pool, id, only=True)
    fields: dict[str, Any] = {"command": command or _SHELL, "rank": rank}
    if terminal:
        fields |= {"terminal": console.terminal_size(), "env": {"TERM": os.environ.get("TERM", "xterm")}}
        pool.line.on_notice = lambda text: write_all(2, f"\r\nhirsel: {text}\r\n".encode())
    with contextlib.closing(Channel.open(pool.line, job.id, "exec", fields)) as channel:
        with console.raw_terminal(channel) if terminal else contextlib.nullcontext():
            status, problem = _follow(channel, terminal)
        if problem:
            say(problem)
        return status


def _follow(channel: Channel, terminal: bool) -> tuple[int, str | None]:
    """Carry the command's streams until it ends. With a terminal, a signal ends this command instead."""
    if terminal:
        for number in (signal.SIGHUP, signal.SIGTERM):
            signal.signal(number, _hang_up)
    else:
        console.on_signals(console.PASSED_ON, _passing_on(channel))
    in_background(console.feed, [channel], terminal)
    try:
        for event in channel.events():
            if event.exit_code is not None:
                return event.exit_code, event.problem
            write_all(event.stream, event.data)
    except _HungUp as hung_up:
        return 128 + hung_up.args[0], None
    raise HirselError("the command's exit status was lost")


class _HungUp(Exception):
    """This command got the signal that is the argument."""


def _hang_up(number: int, _: object) -> None:
    raise _HungUp(number)


def _passing_on(channel: Channel) -> Callable[[int], None]:
    def pass_on(number: int) -> None:
        try:
            channel.signal(number, passed_on=True)
        except Unavailable as error:
            say(f"the signal did not reach the command: {error}")
            if number not in (signal.SIGUSR1, signal.SIGUSR2):
                os._exit(128 + number)

    return pass_on
