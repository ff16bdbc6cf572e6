"""Orders that come while a job's snapshot is on its way to the node."""

import asyncio
import errno
import os
from pathlib import Path

import msgspec
import pytest

from hirsel.controller.store.snapshots import SnapshotStore
from hirsel.home.layout import Home
from hirsel.model import messages as m
from hirsel.model.jobs.spec import Command, Snapshot
from hirsel.model.records import Placement, StopRequest
from hirsel.model.snapshots import Entry, Part, Piece
from hirsel.node.files.requests import Files
from hirsel.node.staging import Staging
from hirsel.snapshots.manifest import digest

FIRST, LAST = Part([Piece(b"a", "file", 0, b"1")], (1, 0)), Part([Piece(b"b", "file", 0, b"2")])
CANCEL = StopRequest("cancel", "it was cancelled")


class Node:
    def __init__(self, folder):
        self.home, self.news, self.launched = Home(folder), asyncio.Queue(), asyncio.Queue()
        self.staging = Staging(
            Files(self.home),
            lambda *staged: self.launched.put_nowait(staged),
            lambda news: [self.news.put_nowait(each) for each in news],
        )

    def start(self, ticket, ranks=1, job=1, id="0" * 32):
        command = Command(argv=(b"true",), cwd=b"/gone", snapshot=Snapshot(id, b"/gone"))
        tasks, places = [m.TaskOrder(ticket, ticket, 1)], {0: Placement("node", 1000)}
        start = m.Start(
            job=job, name="", grant=ticket, tasks=tasks, places=places, world_size=ranks, command=command
        )
        return self.staging.take(start)

    async def send(self, part):
        self.staging.receive(m.SnapshotPart((await self.news.get()).call, part))


@pytest.fixture
def play(tmp_path):
    return lambda story: asyncio.run(asyncio.wait_for(story(Node(tmp_path)), 60))


def test_one_task_is_stopped_and_another_retimed_while_they_wait_for_one_transfer(play):
    async def story(node):
        assert node.start(1) is None and node.start(2) is None
        await node.send(FIRST)
        want = await node.news.get()
        node.staging.obey(m.Stop(1, CANCEL))
        node.staging.obey(m.Retime(2, 5.0, 1.0))
        assert await node.news.get() == m.Returned(1)
        node.staging.receive(m.SnapshotPart(want.call, LAST))
        start, prepared = await node.launched.get()
        assert (start.tasks[0].ticket, start.time_limit, prepared.origin) == (2, 5.0, None)
        assert sorted(os.listdir(prepared.command.cwd)) == [b"a", b"b"] and node.launched.empty()
        assert node.start(3) is prepared

    play(story)


def test_a_transfer_that_nobody_waits_for_leaves_nothing(play):
    async def story(node):
        node.start(1, ranks=2)
        want = await node.news.get()
        node.staging.obey(m.Stop(1, CANCEL))
        assert (await node.news.get()).exit.halt == CANCEL
        node.staging.receive(m.SnapshotPart(want.call, FIRST))
        await asyncio.gather(*(x for x in asyncio.all_tasks() if x.get_coro().__name__ == "_stage"))
        assert os.listdir(node.home.trees) == [] and node.launched.empty() and node.news.empty()

    play(story)


@pytest.mark.parametrize("full", ["the disk is full", None])
def test_a_job_is_not_blamed_for_a_full_disk(play, monkeypatch, full):
    def unpack(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("hirsel.snapshots.trees.Tree.unpack", unpack)
    monkeypatch.setattr("hirsel.home.disk_use.shortage", lambda path: full)

    async def story(node):
        node.start(1)
        node.start(2, ranks=2)
        await node.send(FIRST)
        alone, gang = await node.news.get(), await node.news.get()
        if full:
            closing, gang = gang, await node.news.get()
            assert (alone, closing) == (m.Returned(1, full), m.Returned(0, full))
            assert gang.exit.halt.cause == "fault" and not gang.exit.problem
        else:
            assert alone.exit.code == gang.exit.code == 126

    play(story)


def test_after_a_broken_link_only_what_is_ordered_again_starts(play):
    async def story(node):
        node.start(1)
        await node.send(FIRST)
        await node.news.get()
        node.staging.drop_all()
        node.start(2)
        await node.send(FIRST)
        await node.send(LAST)
        start, prepared = await node.launched.get()
        assert start.tasks[0].ticket == 2 and len(os.listdir(prepared.tree)) == 2 and node.launched.empty()

    play(story)


def test_a_node_is_sent_only_what_its_last_tree_lacks_or_its_job_changed(play, tmp_path):
    store, ids, large = SnapshotStore(str(tmp_path / "store.db")), {}, os.urandom(2**20)

    def submit(node, job, files):
        store.add_chunks(list(files.values()), 0)
        listing = msgspec.msgpack.encode([Entry(x, "file", len(y), digest(y)) for x, y in files.items()])
        store.add_snapshot(listing, 0)
        ids[job] = digest(listing).hex()
        node.start(job, job=job, id=ids[job])

    async def story(node):
        sent = []

        async def controller():
            while want := await node.news.get():
                part = store.part(ids[want.job], want.start, want.base)
                sent.extend(piece.data for piece in part.pieces if not piece.held)
                node.staging.receive(m.SnapshotPart(want.call, part))

        async def next_tree():
            return Path(os.fsdecode((await node.launched.get())[1].tree))

        serving = asyncio.create_task(controller())
        for job in (1, 2):
            submit(node, job, {b"large": large, b"code": b"old"})
        await next_tree(), await next_tree()
        submit(node, 3, {b"renamed": large, b"code": b"new"})
        tree = await next_tree()
        assert sent == [large, b"old", b"new"] and (tree / "renamed").read_bytes() == large
        (tree / "code").write_bytes(b"odd")
        submit(node, 4, {b"renamed": large, b"code": b"new"})
        assert (await next_tree() / "code").read_bytes() == b"new"
        serving.cancel()

    play(story)
