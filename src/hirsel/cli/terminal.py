"""This command opens an interactive terminal on a slice."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import termios
import tty
from typing import Any, NoReturn

import click

from hirsel.cli.attach import Attachment
from hirsel.cli.job_text import View
from hirsel.cli.log_output import Transcript
from hirsel.cli.options import changeable_options, code_options, given, image_options, pool_option, the_pool
from hirsel.cli.printing import say
from hirsel.cli.stdin import StdinForwarder
from hirsel.cli.submit import OPTIONS_END_AT_COMMAND, reach
from hirsel.client.console import END_OF_INPUT, END_REPEATS_AFTER
from hirsel.client.http import Connection
from hirsel.client.jobs import path_of
from hirsel.client.line import Line
from hirsel.client.submission import submission, submitters_environment
from hirsel.home.threads import in_background
from hirsel.model.errors import HirselError, Unavailable

_ALONE = {"ranks": 1, "no_requeue": True, "retries": 0, "launcher": False, "mpi": False, "own_dvm": False}


@click.command(context_settings=OPTIONS_END_AT_COMMAND)
@changeable_options
@image_options
@code_options
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[--] [COMMAND]...")
@pool_option
def shell(command: tuple[str, ...], **options: Any) -> int:
    """Open a terminal on a slice, on any node.

    It runs your shell, or COMMAND. The slice is given back when that exits, or this command does.
    """
    pool, own = the_pool(), {"name": "shell", "grace": "2s"} | given(options) | _ALONE
    body = submission(command or [os.environ.get("SHELL") or "/bin/sh"], None, submitters_environment(), own)
    if not command and body["options"].get("image") not in (None, "none"):
        from hirsel.client.containers import IMAGES_SHELL

        body["command"] = IMAGES_SHELL
    body["options"] = {
        name: value for name, value in body["options"].items() if name not in ("output", "error")
    }
    body |= {"attached": True, "stdin": True, "tied": True, "terminal": _size()}
    reach(pool.line, body)
    screen = _Screen(pool.line)
    pool.line.on_notice = screen.on_notice
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, _: screen.leave(128 + number))
    attachment = Attachment(pool.line, screen, owns=True)
    screen.id, _ = pool.line.submit(body)
    try:
        return attachment.follow(pool.job(screen.id), feeds=False, tied=True)
    finally:
        screen.restore()


def _size() -> tuple[int, int]:
    columns, rows = shutil.get_terminal_size()
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(0)
    return rows or 24, columns or 80


class _Keyboard(StdinForwarder):
    """This forwards keystrokes. After the end of input it repeats Ctrl-D, and leaves the terminal open."""

    _hung_up = False

    def _read(self, connection: Connection) -> None:
        if not self._hung_up:
            super()._read(connection)
        elif select.select([connection.socket], [], [], END_REPEATS_AFTER)[0]:
            raise Unavailable("the controller hung up")
        if self._ended or self._hung_up:
            self._unsent, self._ended, self._hung_up = END_OF_INPUT, False, True


class _Screen(Transcript):
    """This shows the job's terminal. Raw mode begins only once the job runs, so Ctrl-C cancels the wait."""

    id: str

    def __init__(self, line: Line) -> None:
        super().__init__(None, narrate=True)
        self._line = line
        self._cooked = termios.tcgetattr(0) if os.isatty(0) else None
        self._open = self._away = False

    def add(self, answer: dict[str, Any]) -> None:
        if not self._open and answer["attempt"] and answer["attempt"]["started_at"] is not None:
            self._open = True
            self._make_raw()
            signal.signal(signal.SIGWINCH, lambda *_: in_background(self._resize))
            in_background(self._resize)
            in_background(_Keyboard(self._line.location, self.id).run)
        super().add(answer)

    def finish(self, job: View) -> None:
        self._open = False
        self.restore()
        if not (job["reason"] or "").startswith("exited with"):  # a shell's status is its last command's
            super().finish(job)

    def on_notice(self, text: str) -> None:
        """Leave raw mode while the controller is away, so that Ctrl-C reaches this command."""
        self.restore()
        say(text)
        self._away = not self._away
        self._make_raw()

    def leave(self, status: int) -> NoReturn:
        self.restore()
        os._exit(status)

    def restore(self) -> None:
        if self._cooked:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSADRAIN, self._cooked)

    def _say(self, text: str) -> None:
        self.restore()
        super()._say(text)
        self._make_raw()

    def _make_raw(self) -> None:
        if self._cooked and self._open and not self._away:
            tty.setraw(0, termios.TCSADRAIN)

    def _resize(self) -> None:
        with contextlib.suppress(HirselError):
            self._line.request("POST", path_of(self.id) + "/stdin", {"size": _size()})
