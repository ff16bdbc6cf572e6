"""This module holds back the start of a job until its tree and its login environment are ready.

The keeper hears of the job only then. If the link breaks first, the node's next `Hello` lacks those tickets,
which tells the controller that they never ran.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from hirsel.home.background_tasks import BackgroundTasks
from hirsel.model import messages as m
from hirsel.model.jobs.folders import job_folder
from hirsel.model.jobs.spec import Command, Snapshot
from hirsel.model.records import Exit, StopRequest
from hirsel.model.snapshots import TreeRequest
from hirsel.node.files.preparation import PrepareCommand, Prepared, UnpackPart
from hirsel.node.files.requests import Files

logger = logging.getLogger(__name__)
_FRESH_FOR = 60.0
"""A job's later tasks start at once with what was prepared for an earlier one, for this many seconds."""


class Staging:
    """This prepares each job once, however many of its starts wait for that."""

    def __init__(
        self,
        files: Files,
        launch: Callable[[m.Start, Prepared], None],
        report: Callable[[list[m.News]], None],
    ) -> None:
        self._files, self._launch, self._report = files, launch, report
        self._held: dict[str, list[m.Start]] = {}
        """This holds the starts that wait, by the job's folder, while its preparation is under way."""
        self._ready: dict[str, Prepared] = {}
        self._deletions: dict[str, asyncio.Future[m.News | None]] = {}
        self._first_transfers: dict[tuple[str | None, bytes], asyncio.Event] = {}
        """While a user's project is sent whole, their other jobs of it wait to copy from that tree."""
        self._calls: dict[int, asyncio.Future[m.SnapshotPart | None]] = {}
        self._numbers = itertools.count(1)
        self._background = BackgroundTasks()

    def take(self, start: m.Start) -> Prepared | None:
        """Return how the job is to start, or else hold it and have it launched later."""
        assert start.command is not None
        folder = job_folder(start.job, start.command.tag)
        if prepared := self._ready.get(folder):
            return prepared
        if folder not in self._held:
            self._background.start(self._stage(folder, start.job, start.command))
        self._held.setdefault(folder, []).append(replace(start, tasks=list(start.tasks)))
        return None

    def obey(self, order: m.Stop | m.Recall | m.Retime) -> None:
        """Carry out, for the starts that are held, an order that the keeper will find nothing for."""
        for starts in self._held.values():
            for start in starts:
                if isinstance(order, m.Recall):
                    named = start.tasks if start.job == order.job and start.ahead else []
                else:
                    named = [task for task in start.tasks if task.ticket == order.ticket]
                if named and isinstance(order, m.Retime):
                    start.time_limit, start.grace = order.time_limit, order.grace
                elif named:
                    start.tasks = [task for task in start.tasks if task not in named]
                    if isinstance(order, m.Stop) and start.world_size > 1:
                        self._end(start, named, Exit(at=time.time(), halt=order.halt))
                    else:
                        self._report([m.Returned(task.ticket) for task in named])
            starts[:] = [start for start in starts if start.tasks]

    def receive(self, answer: m.SnapshotPart) -> None:
        if call := self._calls.pop(answer.call, None):
            call.set_result(answer)

    def drop_all(self) -> None:
        """Forget what was ordered on a link that has broken."""
        for starts in self._held.values():
            starts.clear()
        while self._calls:
            self._calls.popitem()[1].set_result(None)

    def serve(self, order: m.AskTree) -> asyncio.Future[m.News | None]:
        """Begin an order about a tree. A retry of the job waits until its deletion is over."""
        folder, work = job_folder(order.job, order.tag), asyncio.ensure_future(self._files.run(order))
        if order.request.act in ("delete", "delete-if-fetched"):
            self._ready.pop(folder, None)
            self._deletions[folder] = work
            work.add_done_callback(lambda _: self._deletions.pop(folder, None))
        return work

    async def _stage(self, folder: str, job: int, command: Command) -> None:
        prepared = None
        try:
            while self._held[folder] and prepared is None:
                prepared = await self._prepare(folder, job, command)
        except Exception as error:
            logger.exception("could not prepare job %d", job)
            prepared = Prepared(problem=f"it could not be prepared: {error!r}")
        starts = self._held.pop(folder)
        if prepared and prepared.command:
            self._ready[folder] = prepared
            asyncio.get_running_loop().call_later(_FRESH_FOR, self._ready.pop, folder, None)
        for start in starts:
            assert prepared is not None
            if prepared.command:
                self._launch(start, prepared)
            elif prepared.disk_problem and start.world_size == 1:
                self._report([m.Returned(each.ticket, prepared.disk_problem) for each in start.tasks])
            elif prepared.disk_problem:
                # This names no attempt. It only closes the node, or the gang would come straight back.
                self._report([m.Returned(0, prepared.disk_problem)])
                halt = StopRequest("fault", f"a node had no room for its files ({prepared.disk_problem})")
                self._end(start, start.tasks, Exit(at=time.time(), halt=halt))
            else:
                self._end(start, start.tasks, Exit(at=time.time(), code=126, problem=prepared.problem))

    async def _prepare(self, folder: str, job: int, command: Command) -> Prepared | None:
        """Return the command or a problem, or `None` if that has to be asked again."""
        if deletion := self._deletions.get(folder):
            await asyncio.wait([deletion])
        prepared = await self._files.prepare(command.user, PrepareCommand(folder, command))
        if prepared.command or prepared.problem or command.snapshot is None:
            return prepared
        if prepared.base:
            return await self._transfer(folder, job, command, command.snapshot, prepared.base)
        if first := self._first_transfers.get(project := (command.user, command.snapshot.root)):
            await first.wait()
            return None
        self._first_transfers[project] = asyncio.Event()
        try:
            return await self._transfer(folder, job, command, command.snapshot, None)
        finally:
            self._first_transfers.pop(project).set()

    async def _transfer(
        self, folder: str, job: int, command: Command, snapshot: Snapshot, base: tuple[str, str] | None
    ) -> Prepared | None:
        """Unpack the job's tree, and return a problem if there is one."""
        start: tuple[int, int] | None = (0, 0)
        stale = False
        while start is not None:
            base_folder, base_id = base if base and not stale else (None, None)
            answer = await self._ask(job, start, base_id) if self._held[folder] else None
            if answer is None or answer.part is None:
                clear = TreeRequest("delete-if-fetched")
                await self._files.run(m.AskTree(0, job, command.tag, clear, command.user))
                return Prepared(problem=answer.problem) if answer else None
            unpack = UnpackPart(folder, answer.part, start == (0, 0), snapshot, command.umask, base_folder)
            if (prepared := await self._files.prepare(command.user, unpack)).problem:
                return prepared
            if not (stale := prepared.stale):
                start = answer.part.next
        return None

    def _ask(
        self, job: int, start: tuple[int, int], base: str | None
    ) -> asyncio.Future[m.SnapshotPart | None]:
        self._calls[call := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self._report([m.WantSnapshot(call, job, start, base)])
        return self._calls[call]

    def _end(self, start: m.Start, tasks: list[m.TaskOrder], exit: Exit) -> None:
        self._report([m.Ended(task.ticket, rank, exit) for task in tasks for rank in start.places])
