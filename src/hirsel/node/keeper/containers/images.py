"""This module has each job's image fetched before its tasks start, without the keeper ever waiting."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from hirsel.home.layout import Home
from hirsel.model import messages as m
from hirsel.model.images import HOW_TO_GET_A_RUNTIME
from hirsel.node.images import protocol
from hirsel.node.images.runtimes import APPTAINER
from hirsel.node.keeper import processes
from hirsel.node.keeper.containers.commands import runtime_environment
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.programs import CannotStart, shown
from hirsel.node.keeper.sessions import Duplicate, start_session
from hirsel.node.launch.protocol import Launch, clock

_KEPT_FOR = 600.0
"""After so long with no task of the job, its image is looked for again, as it may have been removed."""
_FAILURE_KEPT_FOR = 10.0
"""The tasks of an array fail at once for this long, and do not each ask the registry."""
_decode = msgspec.json.Decoder(protocol.Answer).decode


@dataclass(slots=True)
class _Fetch:
    """This is the state of one job's image on this node."""

    pipes: tuple[int, int] | None
    """These lead to and from the helper, while it works."""
    received: bytes = b""
    found: str | None = None
    """The tag has this digest here, and the helper waits to hear the job's."""
    doing: str = ""
    source: bytes | None = None
    problem: str | None = None
    expires_at: float = 0.0
    told: dict[int, m.Report] = field(default_factory=dict)
    """This holds what was last reported for each ticket that waits."""


class Images:
    """This class owns the helpers that fetch images, and remembers what they found."""

    def __init__(self, home: Home, poller: Poller, report: Callable[[m.Report], None]) -> None:
        self._cache, self._poller, self._report = home.images, poller, report
        self._fetches: dict[tuple[int, str], _Fetch] = {}

    def is_ready(self, launch: Launch, ticket: int, in_use: Iterable[bytes]) -> bool:
        """Say whether the task can start, and if so tell its ranks their image. Or raise `CannotStart`."""
        start = launch.start
        assert start.command is not None
        if (fetch := self._fetches.get(key := (start.job, start.command.tag))) is None:
            fetch = self._fetches[key] = self._begin(launch, in_use)
        if fetch.problem:
            raise CannotStart(125, fetch.problem)
        if fetch.source:
            fetch.expires_at = clock() + _KEPT_FOR
            for setup in launch.setups.values():
                assert setup.container is not None
                setup.container.source = fetch.source
                setup.container.folders = tuple(filter(None, (launch.tree, launch.origin)))
            return True
        news = m.Resolved(ticket, fetch.found) if fetch.found else m.Pulling(ticket, fetch.doing)
        if (fetch.found or fetch.doing) and fetch.told.get(ticket) != news:
            fetch.told[ticket] = news
            self._report(news)
        return False

    def pin(self, order: m.Pin) -> None:
        for fetch in self._fetches.values():
            if order.ticket in fetch.told and fetch.found and fetch.pipes:
                fetch.found = None
                with contextlib.suppress(OSError):  # its end is heard on the other pipe
                    os.write(fetch.pipes[0], order.digest.encode() + b"\n")

    def report_again(self) -> None:
        for fetch in self._fetches.values():
            fetch.told.clear()

    def step(self, waiting: Iterable[m.Start]) -> None:
        """Cancel the fetches that no task waits for, and forget old answers."""
        if self._fetches:
            wanted, now = {(start.job, start.command and start.command.tag) for start in waiting}, clock()
            for key, fetch in list(self._fetches.items()):
                if key not in wanted and fetch.expires_at <= now:
                    self._hang_up(self._fetches.pop(key))

    def _begin(self, launch: Launch, in_use: Iterable[bytes]) -> _Fetch:
        setup, image = next(iter(launch.setups.values())), _image_of(launch)
        assert setup.container is not None
        runtime, program = setup.container.runtime, setup.container.program
        if not runtime:
            raise CannotStart(125, f"the node has no container runtime; {HOW_TO_GET_A_RUNTIME}")
        if image.startswith(b"/"):
            if not os.access(image, os.R_OK):
                raise CannotStart(125, f"there is no image {shown(image)} that the job's user can read")
            if runtime == APPTAINER:
                return _Fetch(None, source=image)
        kept = [*map(os.fsdecode, set(in_use))]
        request = protocol.Request(
            os.fsdecode(image), launch.start.image_digest, runtime, program, self._cache, kept
        )
        env = runtime_environment(os.fsencode(program), os.environb, setup.env, pull=True)
        env |= {name: value for name, value in os.environb.items() if name.startswith(b"PYTHON")}
        env[processes.MARK_VARIABLE] = b"%d" % processes.NOBODYS_MARK
        argv = [os.fsencode(sys.executable), b"-P", b"-m", b"hirsel.node.images.fetcher"]
        (their_input, to), (source, their_output) = os.pipe(), os.pipe()
        fetch = _Fetch((to, source))
        try:
            with processes.marked(processes.NOBODYS_MARK):
                start_session(argv[0], argv, env, [Duplicate(0, their_input), Duplicate(1, their_output)])
            os.write(to, msgspec.json.encode(request) + b"\n")
        except OSError:
            self._hang_up(fetch)
            raise
        finally:
            os.close(their_input)
            os.close(their_output)
        os.set_blocking(source, False)
        self._poller.set(source, partial(self._hear, fetch))
        return fetch

    def _hear(self, fetch: _Fetch) -> None:
        if fetch.pipes is None:
            return
        try:
            data = os.read(fetch.pipes[1], 2**16)
        except BlockingIOError:
            return
        *lines, fetch.received = (fetch.received + data).split(b"\n")
        for answer in map(_decode, lines) if data else [protocol.Failed("the helper for its image died")]:
            match answer:
                case protocol.Found():
                    fetch.found = answer.digest
                case protocol.Working():
                    fetch.doing = answer.text
                case protocol.Fetched():
                    fetch.source = os.fsencode(answer.source)
                case protocol.Failed():
                    fetch.problem, fetch.expires_at = answer.problem, clock() + _FAILURE_KEPT_FOR
        if fetch.source or fetch.problem:
            self._hang_up(fetch)

    def _hang_up(self, fetch: _Fetch) -> None:
        if fetch.pipes:
            self._poller.forget(fetch.pipes[1])
            for descriptor in fetch.pipes:
                os.close(descriptor)
        fetch.pipes = None
        fetch.told.clear()


def _image_of(launch: Launch) -> bytes:
    """Return the image's name. A file that the job's snapshot holds is taken from there."""
    command = launch.start.command
    assert command is not None and command.container is not None
    image = command.container.image
    if command.snapshot and launch.tree and image.startswith(command.snapshot.root + b"/"):
        copy = launch.tree + image.removeprefix(command.snapshot.root)
        return copy if os.path.exists(copy) else image
    return image
