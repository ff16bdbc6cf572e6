"""A project goes through the real client and the real store, with calls in place of HTTP."""

import os
import sqlite3

import msgspec
import pytest

from hirsel.client.snapshots import _take
from hirsel.controller.store.snapshots import UNUSED_FOR, SnapshotStore
from hirsel.model.errors import BadRequest, HirselError, Unavailable
from hirsel.model.snapshots import Entry, Piece
from hirsel.snapshots import manifest
from hirsel.snapshots.confined import Confined
from rigs.pools import eventually


class Pool:
    def __init__(self, path):
        self.path, self.store, self.calls, self.sent, self.broken = (
            path,
            SnapshotStore(str(path)),
            [],
            0,
            None,
        )
        self.store.has("")

    def __call__(self, method, path, body):
        self.calls.append(path)
        if method == "GET":
            return {"stored": bool(body["id"]) and self.store.has(body["id"])}
        if path == self.broken:
            raise Unavailable("the connection broke")
        if path.endswith("missing"):
            return b"".join(self.store.missing(manifest.split_digests(body)))
        if path.endswith("chunks"):
            self.sent += sum(map(len, chunks := msgspec.msgpack.decode(body)))
            return self.store.add_chunks(chunks, 10_000)
        return b"".join(self.store.add_snapshot(body, 10_000))

    def take(self, project):
        self.calls, self.sent = [], 0
        return _take(self, os.fsencode(project.path), None).id

    def files(self, id):
        start, files = (0, 0), {}
        while start:
            part = self.store.part(id, start)
            for piece in part.pieces:
                files[piece.path] = files.get(piece.path, b"") + piece.data
            start = part.next
        return files

    def stored_bytes(self):
        with sqlite3.connect(self.path) as sql:
            return sql.execute("SELECT total(length(data)) FROM blobs").fetchone()[0]


@pytest.fixture
def pool(tmp_path):
    return Pool(tmp_path / "store.db")


def test_only_what_changed_is_sent_and_pruning_keeps_what_is_shared(pool, project):
    large = os.urandom(5 * 2**20 + 1)
    project.commit({"large": large, "a": "one", "empty": "", os.fsdecode(b"\xff\n"): "odd"})
    first = pool.take(project)
    assert eventually(lambda: pool.take(project) == first and pool.calls == ["/v1/snapshots"])
    before = (project.path / "a").stat()
    project.write({"a": "two"})
    os.utime(project.path / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    second = pool.take(project)
    assert pool.sent == 3 and pool.files(first)[b"a"] == b"one"
    pool.store.sweep({second}, {first}, 10_000)
    assert pool.files(second) == {b"large": large, b"a": b"two", b"empty": b"", b"\xff\n": b"odd"}
    assert pool.stored_bytes() == len(large) + 6
    pool.store.sweep((), {second}, 10_000)
    assert pool.stored_bytes() == 0 and pool.path.stat().st_size < 2**20
    assert pool.take(project) == second and pool.files(second)[b"large"] == large


def test_every_kind_of_change_is_seen_after_a_project_was_remembered(pool, project):
    project.commit({"deep/er/a": "1", "b": "2", ".gitignore": "x\n"})
    changes = [
        lambda: project.write({"deep/er/new": ""}),
        lambda: project.write({"top": ""}),
        lambda: (project.path / "b").chmod(0o755),
        lambda: project.write({".git/info/exclude": "top"}),
        lambda: project.git("add", "-f", "top"),
        lambda: (project.path / "deep/er/a").unlink(),
    ]
    for change in changes:
        before = eventually(lambda: (id := pool.take(project)) and len(pool.calls) == 1 and id)
        change()
        assert pool.take(project) != before


def test_an_interrupted_upload_makes_no_snapshot_and_is_resumed_or_swept(pool, project):
    project.write({"a": "content"})
    pool.broken = "/v1/snapshots"
    with pytest.raises(Unavailable, match="interrupted, and no job was submitted"):
        pool.take(project)
    pool.store.sweep((), (), 10_001)
    pool.broken = None
    pool.take(project)
    assert pool.sent == 0
    pool.store.sweep((), (), 10_001 + UNUSED_FOR)
    assert pool.stored_bytes() == 0


def test_a_damaged_chunk_is_never_served(pool, project):
    project.write({"a": "content"})
    id = pool.take(project)
    with sqlite3.connect(pool.path) as sql:
        sql.execute("UPDATE blobs SET data = x'00'")
    with pytest.raises(HirselError, match="damaged"):
        pool.files(id)


@pytest.mark.parametrize(
    "entries",
    [
        [Entry(b"../a", "file")],
        [Entry(b"/a", "file")],
        [Entry(b"..", "folder")],
        [Entry(b"a", "link", 0, b"elsewhere"), Entry(b"a/b", "file")],
        [Entry(b"a", "link", 0, b"elsewhere"), Entry(b"a", "file")],
        [Entry(b"a", "ignored"), Entry(b"a/b", "file")],
        [Entry(b"a", "file", 5)],
        [Entry(b"a", "file", -1)],
    ],
)
def test_a_manifest_with_a_misplaced_entry_is_refused(entries):
    with pytest.raises(BadRequest, match="cannot hold"):
        manifest.parse(msgspec.msgpack.encode(entries))


def test_unpacking_follows_no_link_and_stays_in_its_folder(tmp_path):
    (inside := tmp_path / "inside").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (inside / "folder").symlink_to(outside)
    (inside / "file").symlink_to(outside / "file")
    with Confined(os.fsencode(inside)) as confined:
        for path in (b"folder/a", b"file", b"../outside/a", os.fsencode(outside / "a")):
            for offset in (0, 1):
                with pytest.raises(OSError):
                    confined.unpack(Piece(path, "file", offset, b"x"))
    assert not list(outside.iterdir())
