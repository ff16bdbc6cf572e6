"""These commands show the pool: `status` once, and `top` live."""

from __future__ import annotations

import contextlib
import os
import re
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator

import click

from hirsel.cli import overview
from hirsel.cli.job_text import View
from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import Line, fitted, show_json, show_styled, styled, wants_colour
from hirsel.client.pool import Pool
from hirsel.home.files import write_all
from hirsel.home.threads import in_background
from hirsel.model.errors import HirselError
from hirsel.model.units import parse_duration

_NODES_PER_PAGE = 16
"""One page of `top` shows this many nodes."""
_REQUEST_TIMEOUT = 5.0
_KEY = re.compile(rb"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)
_LINES = {b"j": 1, b"\x1b[B": 1, b"k": -1, b"\x1b[A": -1, b"g": -(10**9), b"G": 10**9}
_SCREENS = {b" ": 1, b"\x1b[6~": 1, b"b": -1, b"\x1b[5~": -1}
_PAGES = {b"n": 1, b"\x1b[C": 1, b"p": -1, b"\x1b[D": -1}


@click.command()
@reporting
def status(as_json: bool) -> None:
    """Show nodes, cards, and who uses them."""
    _show_status(the_pool(), as_json)


def _show_status(pool: Pool, as_json: bool) -> None:
    whole = pool.status()
    if as_json:
        show_json(whole)
        return
    sums, width = (
        pool.request("GET", "/v1/overview", {"limit": 0}),
        shutil.get_terminal_size((100, 0)).columns,
    )
    legend: list[Line] = [[], [(overview.LEGEND, "dim")]] if sums["totals"]["cards"] else []
    show_styled(
        [
            *overview.summary(sums, width),
            *overview.attention(sums, len(sums["alerts"]) + len(sums["waiting"])),
            *overview.nodes(whole["nodes"], width),
            *legend,
            *overview.processes(whole["nodes"]),
        ]
    )


@click.command()
@click.argument("find", required=False)
@click.option("--every", metavar="DURATION", default="1s", help="The time between updates. [default: 1s]")
@reporting
def top(find: str | None, every: str, as_json: bool) -> None:
    """Watch the pool live. q quits.

    FIND keeps to the nodes with that in a name, model, holder or user. With no terminal, this is `status`.
    """
    pool, pause = the_pool(), max(0.1, parse_duration(every, "--every"))
    if as_json or not (os.isatty(0) and os.isatty(1)) or os.environ.get("TERM") == "dumb":
        _show_status(pool, as_json)
        return
    watch = _LiveView(pool, find, pause)
    with _alternate_screen(), contextlib.suppress(KeyboardInterrupt):
        watch.run()


@contextlib.contextmanager
def _alternate_screen() -> Iterator[None]:
    import termios
    import tty

    before = termios.tcgetattr(0)

    def enter() -> None:
        tty.setcbreak(0)
        write_all(1, b"\x1b[?1049h\x1b[?25l\x1b[?7l")

    def leave() -> None:
        with contextlib.suppress(OSError, termios.error):  # the terminal may have gone
            write_all(1, b"\x1b[?7h\x1b[?25h\x1b[?1049l")
            termios.tcsetattr(0, termios.TCSADRAIN, before)

    def suspend(*_: object) -> None:
        leave()
        os.kill(os.getpid(), signal.SIGSTOP)
        enter()

    signal.signal(signal.SIGTSTP, suspend)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    enter()
    try:
        yield
    finally:
        leave()


class _LiveView:
    """This is the screen of `top`. It asks the pool on a thread, so keys work while that does not answer."""

    def __init__(self, pool: Pool, find: str | None, pause: float) -> None:
        self._pool, self._find, self._pause = pool, find, pause
        self._page = self._scrolled = 0
        self._problem: str | None = None
        self._due = threading.Event()
        self._fetch()

    def _fetch(self) -> None:
        fields = {"find": self._find, "offset": self._page * _NODES_PER_PAGE, "limit": _NODES_PER_PAGE}
        self._seen: View = self._pool.request("GET", "/v1/overview", fields, _REQUEST_TIMEOUT)
        self._seen_at, self._problem = time.strftime("%H:%M:%S"), None

    def _keep_fetching(self, wake_write: int) -> None:
        while True:
            self._due.wait(self._pause)
            self._due.clear()
            try:
                self._fetch()
            except HirselError as error:
                self._problem = str(error).partition("\n")[0]
            os.write(wake_write, b".")

    def run(self) -> None:
        wake_read, wake_write = os.pipe()
        os.set_blocking(wake_write, False)
        signal.set_wakeup_fd(wake_write)
        signal.signal(signal.SIGWINCH, lambda *_: None)
        in_background(self._keep_fetching, wake_write)
        while True:
            page_height = self._draw()
            ready = select.select([0, wake_read], [], [])[0]
            if wake_read in ready:
                os.read(wake_read, 1024)
            for key in _KEY.findall(os.read(0, 1024) or b"q") if 0 in ready else ():
                if key in (b"q", b"Q", b"\x04"):
                    return
                self._press(key.replace(b"\x1bO", b"\x1b["), page_height)

    def _press(self, key: bytes, page_height: int) -> None:
        self._scrolled += _LINES.get(key, 0) + _SCREENS.get(key, 0) * page_height
        if key in _PAGES:
            last = max(0, self._seen["nodes_found"] - 1) // _NODES_PER_PAGE
            self._page, self._scrolled = min(max(0, self._page + _PAGES[key]), last), 0
            self._due.set()

    def _draw(self) -> int:
        """Draw one frame, and return the height of the part that scrolls."""
        pool, (width, height) = self._seen, os.get_terminal_size(1)
        width, height = width or 80, height or 24
        summary, fixed = list(overview.summary(pool, width)), max(2, height // 4)
        head = summary[:fixed]
        if self._problem:
            head.insert(0, [(f"connection lost, trying again: {self._problem}", "red")])
        body = [
            *summary[fixed:],
            *overview.attention(pool, max(2, height // 8)),
            *overview.nodes(pool["nodes"], width),
        ]
        if self._find and not pool["nodes_found"]:
            body.append([("no node matches", "dim")])
        page_height = max(0, height - len(head) - 1)
        self._scrolled = min(max(0, self._scrolled), max(0, len(body) - page_height))
        shown = body[self._scrolled : self._scrolled + page_height]
        pages = -(-pool["nodes_found"] // _NODES_PER_PAGE)
        keys = [
            "q quit",
            *["j/k scroll"] * (len(body) > page_height),
            *[f"n/p page {self._page + 1}/{pages}"] * (pages > 1),
        ]
        foot: Line = [("  ".join(keys), "bold"), (f"  {overview.LEGEND}  {self._seen_at}", "dim")]
        lines, colour = [*head, *shown, *[[]] * (page_height - len(shown)), foot][:height], wants_colour()
        text = "\r\n".join("\x1b[2K" + styled(fitted(line, width), colour) for line in lines)
        write_all(1, b"\x1b[H" + text.encode(sys.getfilesystemencoding(), "replace"))
        return page_height
