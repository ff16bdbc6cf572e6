"""This module routes orders to a node's keepers: the agent's own, and in a shared pool one for each user."""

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
from hirsel.model.channels import OLD_KEEPER, RANK_HAS_ENDED, Answer
from hirsel.model.errors import HirselError
from hirsel.model.gpus.cards import Finding
from hirsel.model.records import Exit
from hirsel.model.revisions import CHANNELS_REVISION, KEEPER_REVISION
from hirsel.node.inheritance import restrictions_of
from hirsel.node.keeper_client import KeeperLink
from hirsel.node.launch import protocol

KeeperReport = m.News | protocol.Contested

_ANSWER_TIMEOUT = 3.0
"""A user's keeper is waited for this long, since its user can stop it and must not hold up the node."""
_IDLE_CHECK_INTERVAL = 10.0
_IDLE_POLL_INTERVAL = 0.5
"""An outdated keeper is asked this often whether it is idle, and so can be replaced."""
_ACCOUNT_FRESH = 0.1
"""An account that was found is not looked up again for this long, so a stream of launches does not wait."""
_ACCOUNT_TIMEOUT = 1.0
"""A launch waits this long for the account's lookup, and then goes to the keeper that already runs."""


@dataclass(eq=False)
class _Connection:
    """This is the router's record of one keeper: its link, and the attempts and daemons that it holds."""

    link: KeeperLink
    user: str | None = None
    unsent: list[protocol.ToKeeper] | None = None
    """These orders wait for the link to open, or for the account's lookup. Otherwise it is `None`."""
    tickets: set[int] = field(default_factory=set)
    daemons: set[str] = field(default_factory=set)
    launches: int = 0
    pump: asyncio.Task[None] | None = None
    asked: dict[int, asyncio.Future[protocol.Identified]] = field(default_factory=dict)
    account_found_at: float = -math.inf
    lookup: asyncio.Task[str | None] | None = None
    check: asyncio.Task[None] | None = None

    def send(self, messages: list[protocol.ToKeeper]) -> None:
        self.link.send(messages) if self.unsent is None else self.unsent.extend(messages)


class Keepers:
    """This router makes all of a node's keepers look like one to the agent."""

    def __init__(self, home: Home) -> None:
        self.findings: tuple[Finding, ...] = ()
        """This is what `hirsel doctor` is to say of the limits under which ranks start here."""
        self._home = home
        self._own = _Connection(KeeperLink(home))
        self._users: dict[str, _Connection] = {}
        self._news: asyncio.Queue[Sequence[KeeperReport] | Exception] = asyncio.Queue()
        self._calls = itertools.count(1)
        self._pulse: list[protocol.ToKeeper] = []

    @property
    def older(self) -> dict[str, int]:
        """Return the revision of each keeper of an earlier release, by its user. The agent's own has none."""
        keepers = (self._own, *self._users.values())
        return {
            keeper.user or "": keeper.link.revision
            for keeper in keepers
            if keeper.link.revision < KEEPER_REVISION
        }

    @property
    def connected(self) -> bool:
        return self._own.pump is not None

    def warm_up(self) -> None:
        self._own.link.warm_up()

    async def open(self) -> protocol.Greeting:
        """Connect to every keeper, and merge their greetings. The epoch changes if any of theirs does."""
        self._news = asyncio.Queue()
        greetings = [await self._open_own()]
        self._own.unsent = None
        self._own.pump = asyncio.create_task(self._pump_own())
        for user in self._known():
            keeper = self._users[user] = _Connection(KeeperLink(UserHome(self._home, user)), user)
            try:
                greetings.append(await self._greet(keeper))
            except HirselError:  # as when the account has been deleted
                if lock_holder(keeper.link.home.keeper_lock):
                    raise OSError(f"the keeper of {user} does not answer") from None
                del self._users[user]
            else:
                keeper.pump = asyncio.create_task(self._pump(keeper))
        epochs = " ".join(greeting.epoch for greeting in greetings)
        return protocol.Greeting(
            protocol.VERSION,
            hashlib.blake2s(epochs.encode()).hexdigest()[:8] if greetings[1:] else epochs,
            [ticket for greeting in greetings for ticket in greeting.tickets],
            [report for greeting in greetings for report in greeting.reports],
            tuple(daemon for greeting in greetings for daemon in greeting.daemons),
            same_boot=greetings[0].same_boot,
            ordered=[order for greeting in greetings for order in greeting.ordered],
        )

    async def receive(self) -> Sequence[KeeperReport]:
        """Return the next reports of any keeper, or raise once the link to any of them has broken."""
        news = await self._news.get()
        if isinstance(news, Exception):
            raise news
        return news

    def send(self, messages: Sequence[protocol.ToKeeper]) -> None:
        batches: dict[_Connection, list[protocol.ToKeeper]] = {}
        for message in messages:
            for keeper in self._route(message):
                batches.setdefault(keeper, []).append(message)
        for keeper, batch in batches.items():
            keeper.send(batch)

    async def identify(self, pids: list[int]) -> tuple[dict[int, tuple[int, int]], list[int]]:
        """Return the ticket and rank of each pid that has one, and every job that has a rank running."""
        keepers = [self._own, *self._users.values()]
        answers = [each for each in await asyncio.gather(*(self._ask(x, pids) for x in keepers)) if each]
        ranks = {pid: rank for answer in answers for pid, rank in answer.ranks.items()}
        return ranks, sorted({job for answer in answers for job in answer.jobs})

    async def running_ranks(self) -> tuple[list[protocol.RunningRank], bool]:
        """Describe every running rank, and say whether every keeper answered."""
        if not self.connected:
            return [], False
        asking = (self._ask(each, [], roster=True) for each in (self._own, *self._users.values()))
        answers = await asyncio.gather(*asking)
        return [rank for answer in answers if answer for rank in answer.roster], all(answers)

    def close(self) -> None:
        for keeper in (self._own, *self._users.values()):
            _hang_up(keeper)
        self._users = {}

    async def keep_alive(self) -> None:
        """Replace keepers that were killed, wake those that were stopped, and let idle users' go."""
        checked_at = time.monotonic()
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
            if self._users and time.monotonic() - checked_at > _IDLE_CHECK_INTERVAL:
                await asyncio.gather(*map(self._dismiss_if_idle, list(self._users.values())))
                checked_at = time.monotonic()

    async def running_jobs(self) -> list[int]:
        """List the jobs that run, asking on new connections, which displace the agent's."""
        return sorted({job for link in self._links() for job in await link.running_jobs()})

    def end_ranks(self) -> None:
        for link in self._links():
            if pid := lock_holder(link.home.keeper_lock):
                os.kill(pid, signal.SIGTERM)

    def any_runs(self) -> bool:
        return any(lock_holder(link.home.keeper_lock) for link in self._links())

    async def dismiss(self) -> None:
        """Have the idle keepers exit."""
        self.close()
        for link in self._links():
            await link.dismiss()

    def _links(self) -> list[KeeperLink]:
        return [self._own.link, *(KeeperLink(UserHome(self._home, user)) for user in self._known())]

    def _known(self) -> list[str]:
        """List the users whose keepers may run, or may have left a record of how ranks ended."""
        try:
            return sorted(os.listdir(self._home.user_locks))
        except FileNotFoundError:
            return []

    def _route(self, message: protocol.ToKeeper) -> list[_Connection]:
        """Choose the keepers for an order. Whatever holds anything of a user's goes to their keeper alone."""
        if isinstance(message, protocol.Launch):
            keeper = self._keeper_of(message.start.command.user if message.start.command else None)
            stale = time.monotonic() - keeper.account_found_at > _ACCOUNT_FRESH
            if keeper.user and keeper.unsent is None and stale:
                keeper.unsent = []
                keeper.check = asyncio.create_task(self._check_account(keeper, set(keeper.tickets)))
            keeper.tickets.update(task.ticket for task in message.start.tasks if keeper.user)
            keeper.launches += 1
            return [keeper]
        if isinstance(message, m.StartDaemon):
            keeper = self._keeper_of(message.user)
            keeper.daemons.update([message.dvm] if keeper.user else [])
            keeper.launches += 1
            return [keeper]
        if isinstance(message, m.AskChannel):
            return self._route_channel(message)
        users = self._users.values()
        if isinstance(message, m.Go | m.Pin | m.Feed | m.Stop | m.Retime):
            return [next((keeper for keeper in users if message.ticket in keeper.tickets), self._own)]
        if isinstance(message, m.StopDaemon | m.NeedDaemon):
            return [next((keeper for keeper in users if message.dvm in keeper.daemons), self._own)]
        if isinstance(message, m.Pulse):
            self._pulse = [message]
        return [self._own, *users]

    def _route_channel(self, order: m.AskChannel) -> list[_Connection]:
        """Answer for a keeper that has gone, and for one that would drop its link at an unknown order."""
        keeper = self._users.get(order.user) if order.user else self._own
        if keeper and keeper.link.revision >= CHANNELS_REVISION:
            return [keeper]
        refusal = OLD_KEEPER if keeper else RANK_HAS_ENDED
        self._news.put_nowait([m.ChannelTold(order.call, Answer(refusal))])
        return []

    async def _check_account(self, keeper: _Connection, known: set[int]) -> None:
        """Send the waiting orders, but refuse new attempts if the keeper's user no longer has an account."""
        if keeper.lookup is None or keeper.lookup.done():
            keeper.lookup = asyncio.create_task(asyncio.to_thread(_why_gone, keeper.user or ""))
        await asyncio.wait([keeper.lookup], timeout=_ACCOUNT_TIMEOUT)
        problem = keeper.lookup.result() if keeper.lookup.done() else None
        keeper.account_found_at = -math.inf if problem else time.monotonic()
        waiting, keeper.unsent, allowed = keeper.unsent or [], None, []
        for order in waiting:
            if (
                problem
                and isinstance(order, protocol.Launch)
                and known.isdisjoint(task.ticket for task in order.start.tasks)
            ):
                self._news.put_nowait(_refusals(order, problem))
            else:
                allowed.append(order)
        if allowed:
            keeper.send(allowed)

    def _keeper_of(self, user: str | None) -> _Connection:
        if user is None:
            return self._own
        if user not in self._users:
            keeper = self._users[user] = _Connection(
                KeeperLink(UserHome(self._home, user)), user, [*self._pulse]
            )
            keeper.pump = asyncio.create_task(self._connect(keeper))
        return self._users[user]

    async def _connect(self, keeper: _Connection) -> None:
        try:
            greeting = await self._greet(keeper)
        except HirselError as error:
            del self._users[keeper.user or ""]
            self._news.put_nowait(
                [news for order in keeper.unsent or () for news in _refusals(order, str(error))]
            )
            return
        self._news.put_nowait([*greeting.reports])
        unsent, keeper.unsent = keeper.unsent or [], None
        keeper.send(unsent)
        await self._pump(keeper)

    async def _greet(self, keeper: _Connection) -> protocol.Greeting:
        home = keeper.link.home
        assert isinstance(home, UserHome)
        if lock_holder(home.keeper_lock) is None:  # one that runs is heard whatever has become of the account
            home.make(await asyncio.to_thread(account_of, home.user))
        greeting = await keeper.link.open()
        keeper.tickets.update(greeting.tickets)
        keeper.daemons.update(greeting.daemons)
        return replace(
            greeting, reports=[each for x in greeting.reports if (each := _attributed(x, home.user))]
        )

    async def _open_own(self) -> protocol.Greeting:
        greeting, pid = await self._own.link.open(), lock_holder(self._home.keeper_lock)
        self.findings = tuple(restrictions_of(pid)) if pid else ()
        return greeting

    async def _pump_own(self) -> None:
        """Relay what the agent's own keeper says, and replace an outdated one as soon as it is idle."""
        keeper = self._own
        try:
            while keeper.link.outdated:
                async with asyncio.TaskGroup() as tasks:
                    relay = tasks.create_task(self._pump(keeper))
                    idle = await self._until_idle(keeper)
                    keeper.unsent = [*self._pulse]
                    relay.cancel()
                for asked in keeper.asked.values():
                    if not asked.done():
                        asked.set_result(idle)
                await keeper.link.dismiss()
                self._news.put_nowait([*(await self._open_own()).reports])
                unsent, keeper.unsent = keeper.unsent, None
                keeper.send(unsent)
        except Exception as error:
            self._news.put_nowait(error)
        else:
            await self._pump(keeper)

    async def _until_idle(self, keeper: _Connection) -> protocol.Identified:
        """Return the keeper's answer that it is idle, if it has been given no work since it was asked."""
        while True:
            launches, answer = keeper.launches, await self._ask(keeper, [])
            if answer and answer.idle and keeper.launches == launches:
                return answer
            await asyncio.sleep(_IDLE_POLL_INTERVAL)

    async def _pump(self, keeper: _Connection) -> None:
        try:
            while True:
                news: list[KeeperReport] = []
                for message in await keeper.link.receive():
                    if isinstance(message, protocol.Identified):
                        if (asked := keeper.asked.get(message.call)) and not asked.done():
                            asked.set_result(message)
                    elif not isinstance(message, protocol.Greeting):
                        news.append(message)
                if news:
                    self._news.put_nowait(news)
        except Exception as error:
            self._news.put_nowait(error)

    async def _ask(
        self, keeper: _Connection, pids: list[int], roster: bool = False
    ) -> protocol.Identified | None:
        call = next(self._calls)
        keeper.asked[call] = asked = asyncio.get_running_loop().create_future()
        keeper.send([protocol.Identify(call, pids, roster)])
        try:
            await asyncio.wait([asked], timeout=_ANSWER_TIMEOUT if keeper.user or roster else None)
        finally:
            del keeper.asked[call]
        return asked.result() if asked.done() else None

    async def _dismiss_if_idle(self, keeper: _Connection) -> None:
        """Dismiss a user's keeper if it is idle. The next one also reads the user's groups anew."""
        launches, answer = keeper.launches, await self._ask(keeper, [])
        if answer is None or keeper.launches != launches or self._users.get(keeper.user or "") is not keeper:
            return
        keeper.tickets = set(answer.tickets)
        if answer.idle:
            keeper.send([protocol.Quit()])
            _hang_up(keeper)
            del self._users[keeper.user or ""]
            remove_file(keeper.link.home.socket(KEEPER_SOCKET))
            remove_file(keeper.link.home.keeper_lock)


def _why_gone(user: str) -> str | None:
    try:
        account_of(user)
    except HirselError as error:
        return str(error)
    return None


def _hang_up(keeper: _Connection) -> None:
    for task in filter(None, (keeper.pump, keeper.check)):
        task.cancel()
    keeper.pump = None
    keeper.link.close()


def _attributed(report: m.Report, user: str) -> m.Report | None:
    """Stamp a start or an exit with its user, who can write the journal that it comes from."""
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
