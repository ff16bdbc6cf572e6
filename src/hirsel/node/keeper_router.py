"""A node's keepers as one: the agent's own, and in a shared pool one for each user who has ranks here."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import itertools
import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hirsel.home.files import lock_holder, remove_file
from hirsel.home.layout import KEEPER_SOCKET, Home
from hirsel.home.users import UserHome, account_of
from hirsel.model import messages as m
from hirsel.model.errors import HirselError
from hirsel.model.gpus.cards import Finding
from hirsel.model.records import Exit
from hirsel.model.revisions import KEEPER_REVISION
from hirsel.node.inheritance import restrictions_of
from hirsel.node.keeper_client import KeeperLink
from hirsel.node.launch import protocol

Word = m.News | protocol.Contested

_PATIENCE = 3.0
"""A user can stop their own keeper, which must not hold up the node."""
_TIDY_EVERY = 10.0
_IDLE_POLL_INTERVAL = 0.5
"""An outdated keeper is asked this often whether it is idle, and so can be replaced."""


@dataclass(eq=False)
class _Line:
    link: KeeperLink
    user: str | None = None
    unsent: list[protocol.ToKeeper] | None = None
    """What waits for the link to open."""
    tickets: set[int] = field(default_factory=set)
    daemons: set[str] = field(default_factory=set)
    launches: int = 0
    pump: asyncio.Task[None] | None = None
    asked: dict[int, asyncio.Future[protocol.Identified]] = field(default_factory=dict)

    def send(self, messages: list[protocol.ToKeeper]) -> None:
        self.link.send(messages) if self.unsent is None else self.unsent.extend(messages)


class Keepers:
    def __init__(self, home: Home) -> None:
        self.findings: tuple[Finding, ...] = ()
        """What `hirsel doctor` is to say of the limits under which ranks start here."""
        self._home = home
        self._own = _Line(KeeperLink(home))
        self._users: dict[str, _Line] = {}
        self._news: asyncio.Queue[Sequence[Word] | Exception] = asyncio.Queue()
        self._calls = itertools.count(1)
        self._pulse: list[protocol.ToKeeper] = []

    @property
    def older(self) -> dict[str, int]:
        """The revision of each keeper of an earlier release, by its user. The agent's own has none."""
        lines = (self._own, *self._users.values())
        return {line.user or "": line.link.revision for line in lines if line.link.revision < KEEPER_REVISION}

    def warm_up(self) -> None:
        self._own.link.warm_up()

    async def open(self) -> protocol.Greeting:
        """All their greetings in one. Its epoch changes if any of theirs does."""
        self._news = asyncio.Queue()
        greetings = [await self._open_own()]
        self._own.unsent = None
        self._own.pump = asyncio.create_task(self._pump_own())
        for user in self._known():
            line = self._users[user] = _Line(KeeperLink(UserHome(self._home, user)), user)
            try:
                greetings.append(await self._greet(line))
            except HirselError:  # as when the account has been deleted
                if lock_holder(line.link.home.keeper_lock):
                    raise OSError(f"the keeper of {user} does not answer") from None
                del self._users[user]
            else:
                line.pump = asyncio.create_task(self._pump(line))
        epochs = " ".join(greeting.epoch for greeting in greetings)
        return protocol.Greeting(
            protocol.VERSION,
            hashlib.blake2s(epochs.encode()).hexdigest()[:8] if greetings[1:] else epochs,
            [ticket for greeting in greetings for ticket in greeting.tickets],
            [report for greeting in greetings for report in greeting.reports],
            tuple(daemon for greeting in greetings for daemon in greeting.daemons),
            same_boot=greetings[0].same_boot,
        )

    async def receive(self) -> Sequence[Word]:
        """Raises once the link to any of them has broken."""
        news = await self._news.get()
        if isinstance(news, Exception):
            raise news
        return news

    def send(self, messages: Sequence[protocol.ToKeeper]) -> None:
        batches: dict[_Line, list[protocol.ToKeeper]] = {}
        for message in messages:
            for line in self._route(message):
                batches.setdefault(line, []).append(message)
        for line, batch in batches.items():
            line.send(batch)

    async def identify(self, pids: list[int]) -> tuple[dict[int, tuple[int, int]], list[int]]:
        """The ticket and rank of each pid that belongs to one, and every job that has a rank running."""
        lines = [self._own, *self._users.values()]
        answers = [each for each in await asyncio.gather(*(self._ask(x, pids) for x in lines)) if each]
        ranks = {pid: rank for answer in answers for pid, rank in answer.ranks.items()}
        return ranks, sorted({job for answer in answers for job in answer.jobs})

    def close(self) -> None:
        for line in (self._own, *self._users.values()):
            _hang_up(line)
        self._users = {}

    async def keep_alive(self) -> None:
        """Replace keepers that were killed, wake those that were stopped, and let idle users' go."""
        tidied_at = time.monotonic()
        while True:
            await asyncio.sleep(1)
            self._own.link.revive()
            for user in self._known():
                home = UserHome(self._home, user)
                if pid := lock_holder(home.keeper_lock):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGCONT)
                elif user not in self._users and self._own.pump is None:
                    KeeperLink(home).revive()
            if self._users and time.monotonic() - tidied_at > _TIDY_EVERY:
                await asyncio.gather(*map(self._tidy, list(self._users.values())))
                tidied_at = time.monotonic()

    async def running_jobs(self) -> list[int]:
        """Asks on connections of its own, which displace the agent's."""
        return sorted({job for link in self._links() for job in await link.running_jobs()})

    def end_ranks(self) -> None:
        for link in self._links():
            if keeper := lock_holder(link.home.keeper_lock):
                os.kill(keeper, signal.SIGTERM)

    def any_runs(self) -> bool:
        return any(lock_holder(link.home.keeper_lock) for link in self._links())

    async def dismiss(self) -> None:
        """Have the idle ones exit."""
        self.close()
        for link in self._links():
            await link.dismiss()

    def _links(self) -> list[KeeperLink]:
        return [self._own.link, *(KeeperLink(UserHome(self._home, user)) for user in self._known())]

    def _known(self) -> list[str]:
        """The users whose keepers may run, or may have left word of how ranks ended."""
        try:
            return sorted(os.listdir(self._home.user_locks))
        except FileNotFoundError:
            return []

    def _route(self, message: protocol.ToKeeper) -> list[_Line]:
        """Whatever holds anything of a user's goes to their keeper alone."""
        if isinstance(message, protocol.Launch):
            line = self._line_of(message.start.command.user if message.start.command else None)
            line.tickets.update(task.ticket for task in message.start.tasks if line.user)
            line.launches += 1
            return [line]
        if isinstance(message, m.StartDaemon):
            line = self._line_of(message.user)
            line.daemons.update([message.dvm] if line.user else [])
            line.launches += 1
            return [line]
        users = self._users.values()
        if isinstance(message, m.Go | m.Feed | m.Stop | m.Retime):
            return [next((line for line in users if message.ticket in line.tickets), self._own)]
        if isinstance(message, m.StopDaemon | m.NeedDaemon):
            return [next((line for line in users if message.dvm in line.daemons), self._own)]
        if isinstance(message, m.Pulse):
            self._pulse = [message]
        return [self._own, *users]

    def _line_of(self, user: str | None) -> _Line:
        if user is None:
            return self._own
        if user not in self._users:
            line = self._users[user] = _Line(KeeperLink(UserHome(self._home, user)), user, [*self._pulse])
            line.pump = asyncio.create_task(self._take_on(line))
        return self._users[user]

    async def _take_on(self, line: _Line) -> None:
        try:
            greeting = await self._greet(line)
        except HirselError as error:
            del self._users[line.user or ""]
            self._news.put_nowait(
                [news for order in line.unsent or () for news in _refusals(order, str(error))]
            )
            return
        self._news.put_nowait([*greeting.reports])
        unsent, line.unsent = line.unsent or [], None
        line.send(unsent)
        await self._pump(line)

    async def _greet(self, line: _Line) -> protocol.Greeting:
        home = line.link.home
        assert isinstance(home, UserHome)
        if lock_holder(home.keeper_lock) is None:  # one that runs is heard whatever has become of the account
            home.make(await asyncio.to_thread(account_of, home.user))
        greeting = await line.link.open()
        line.tickets.update(greeting.tickets)
        line.daemons.update(greeting.daemons)
        return replace(greeting, reports=[each for x in greeting.reports if (each := _vouched(x, home.user))])

    async def _open_own(self) -> protocol.Greeting:
        greeting, pid = await self._own.link.open(), lock_holder(self._home.keeper_lock)
        self.findings = tuple(restrictions_of(pid)) if pid else ()
        return greeting

    async def _pump_own(self) -> None:
        """Relay what the agent's own keeper says, and replace an outdated one as soon as it is idle."""
        line = self._own
        try:
            while line.link.outdated:
                async with asyncio.TaskGroup() as tasks:
                    relay = tasks.create_task(self._pump(line))
                    idle = await self._until_idle(line)
                    line.unsent = [*self._pulse]
                    relay.cancel()
                for asked in line.asked.values():
                    if not asked.done():
                        asked.set_result(idle)
                await line.link.dismiss()
                self._news.put_nowait([*(await self._open_own()).reports])
                unsent, line.unsent = line.unsent, None
                line.send(unsent)
        except Exception as error:
            self._news.put_nowait(error)
        else:
            await self._pump(line)

    async def _until_idle(self, line: _Line) -> protocol.Identified:
        """Return the keeper's word that it is idle, if it has been given no work since it was asked."""
        while True:
            launches, answer = line.launches, await self._ask(line, [])
            if answer and answer.idle and line.launches == launches:
                return answer
            await asyncio.sleep(_IDLE_POLL_INTERVAL)

    async def _pump(self, line: _Line) -> None:
        try:
            while True:
                news: list[Word] = []
                for message in await line.link.receive():
                    if isinstance(message, protocol.Identified):
                        if (asked := line.asked.get(message.call)) and not asked.done():
                            asked.set_result(message)
                    elif not isinstance(message, protocol.Greeting):
                        news.append(message)
                if news:
                    self._news.put_nowait(news)
        except Exception as error:
            self._news.put_nowait(error)

    async def _ask(self, line: _Line, pids: list[int]) -> protocol.Identified | None:
        call = next(self._calls)
        line.asked[call] = asked = asyncio.get_running_loop().create_future()
        line.send([protocol.Identify(call, pids)])
        try:
            await asyncio.wait([asked], timeout=_PATIENCE if line.user else None)
        finally:
            del line.asked[call]
        return asked.result() if asked.done() else None

    async def _tidy(self, line: _Line) -> None:
        """A new keeper also reads the user's groups anew."""
        launches, answer = line.launches, await self._ask(line, [])
        if answer is None or line.launches != launches or self._users.get(line.user or "") is not line:
            return
        line.tickets = set(answer.tickets)
        if answer.idle:
            line.send([protocol.Quit()])
            _hang_up(line)
            del self._users[line.user or ""]
            remove_file(line.link.home.socket(KEEPER_SOCKET))
            remove_file(line.link.home.keeper_lock)


def _hang_up(line: _Line) -> None:
    if line.pump is not None:
        line.pump.cancel()
    line.pump = None
    line.link.close()


def _vouched(report: m.Report, user: str) -> m.Report | None:
    """These two come from the keeper's journal, which its user can write, so they say whose word they are."""
    if isinstance(report, m.Started | m.Ended):
        at = report.at if isinstance(report, m.Started) else report.exit.at
        return replace(report, by=user) if math.isfinite(at) and 0 <= at < 2**40 else None
    return report


def _refusals(order: protocol.ToKeeper, problem: str) -> list[m.News]:
    if isinstance(order, m.StartDaemon):
        return [m.DaemonEnded(order.dvm, problem)]
    if not isinstance(order, protocol.Launch):
        return []
    exit = Exit(at=time.time(), code=126, problem=problem)
    return [m.Ended(task.ticket, rank, exit) for task in order.start.tasks for rank in order.start.places]
