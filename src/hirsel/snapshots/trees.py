"""This module keeps a job's tree, which is its own copy of its snapshot on this node.

The job's folder holds the tree, `source`, which names its snapshot and its project, and `known`, a list of
files as they were unpacked or fetched. Any file that is not as it was unpacked is one that the job wrote.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import marshal
import os
import shutil
import stat
from collections.abc import Iterator

from hirsel.home.disks import free_bytes, log_margin
from hirsel.home.job_folders import job_folders
from hirsel.model.snapshots import FileRead, Kind, Piece, TreeAnswer, TreeRequest, Unreadable, WrittenFile
from hirsel.model.text import printable, readable
from hirsel.snapshots.confined import Confined
from hirsel.snapshots.ignore import Rules
from hirsel.snapshots.manifest import digest
from hirsel.snapshots.scan import NEVER_KEPT

_Known = tuple[str, bytes, int, int, int]
"""This is why a path is known, the path, its size, and its times of modification and of change."""
_BASES_TRIED = 100


class Tree:
    """This is one job's tree. It has its name only once it is whole and on disk."""

    def __init__(self, trees: str, name: str) -> None:
        self._folder = os.fsencode(os.path.join(os.path.realpath(trees), name))
        self.path, self._partial = self._folder + b"/tree", self._folder + b"/partial"

    @property
    def exists(self) -> bool:
        return os.path.isdir(self.path)

    def source(self) -> tuple[str, bytes] | None:
        """Return the id of a whole tree's snapshot, and the top of its project."""
        with contextlib.suppress(OSError), open(self._folder + b"/source", "rb") as file:
            id, _, origin = file.read().partition(b" ")
            return (id.decode("ascii", "replace"), origin) if self.exists else None
        return None

    def fill(self, pieces: list[Piece]) -> list[Piece] | None:
        """Give the pieces that this tree held their data, or return `None` if its job has changed any."""
        try:
            found = iter(self.read([piece.held for piece in pieces if piece.held]))
        except OSError:  # it was pruned
            return None
        filled = []
        for piece in pieces:
            if piece.held:
                if isinstance(data := next(found), Unreadable) or digest(data) != piece.data:
                    return None
                piece = Piece(piece.path, piece.kind, piece.offset, data)
            filled.append(piece)
        return filled

    def begin(self) -> None:
        self.delete()
        os.makedirs(os.path.dirname(self._folder), 0o700, exist_ok=True)
        os.mkdir(self._folder, 0o700)
        os.mkdir(self._partial)

    def unpack(self, pieces: list[Piece], umask: int) -> None:
        stats = os.statvfs(self._partial)
        if free_bytes(stats) - sum(len(piece.data) for piece in pieces) < log_margin(stats) // 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        known: list[_Known] = []
        with Confined(self._partial, umask) as partial:
            for piece in pieces:
                found = partial.unpack(piece)
                if not found or piece.kind == "link":
                    known.append((piece.kind, piece.path, 0, 0, 0))
                if found:
                    known.append(_known("unpacked", piece.path, found))
        self._note(known)

    def finish(self, id: str, origin: bytes) -> None:
        self._turn_links_inward(origin)
        if os.path.isdir(origin):
            self._link_to(origin)
        with open(self._folder + b"/source", "wb") as file:
            file.write(id.encode() + b" " + origin)
        descriptor = os.open(self._partial, os.O_RDONLY)
        try:
            # One call for all files, without which a power cut could leave a retry some that are empty.
            if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        finally:
            os.close(descriptor)
        os.rename(self._partial, self.path)

    def _turn_links_inward(self, origin: bytes) -> None:
        """Point each link that names a path of the project absolutely at the tree's own copy of it."""
        paths, targets = [path for why, path, *_ in self._recall() if why == "link"], dict[bytes, bytes]()
        for path in paths:
            target = os.path.normpath(os.readlink(os.path.join(self._partial, path)))
            inner = target.removeprefix(origin + b"/")
            if inner != target and os.path.lexists(os.path.join(self._partial, inner)):
                targets[path] = os.path.relpath(b"/" + inner, b"/" + os.path.dirname(path))
        self._link(targets)

    def _link_to(self, origin: bytes) -> None:
        """Link each ignored path to the original, and mend the links that lead out of the project."""
        kinds = {path: why for why, path, *_ in self._recall()}
        rules, targets = {b"": Rules().within(self._partial, b"")}, dict[bytes, bytes]()
        for folder in [b"", *(path for path, kind in kinds.items() if kind == "folder")]:
            prefix = folder and folder + b"/"
            if folder:
                outer = rules[os.path.dirname(folder)]
                rules[folder] = outer.within(os.path.join(self._partial, folder), prefix)
            with contextlib.suppress(OSError), os.scandir(os.path.join(origin, folder)) as listing:
                for entry in listing:
                    kind = kinds.get(path := prefix + entry.name)
                    if kind is None and entry.name not in NEVER_KEPT:
                        kind = "ignored" if rules[folder].ignores(path, entry.name, entry.is_dir()) else None
                    if kind == "ignored":
                        targets[path] = entry.path
                    elif kind == "unpacked" and entry.is_symlink() and (outside := self._outside(path)):
                        targets[path] = os.path.join(origin, folder, outside)
        self._link(targets)

    def _link(self, targets: dict[bytes, bytes]) -> None:
        known: list[_Known] = []
        with Confined(self._partial) as partial:
            for path, target in targets.items():
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(os.path.basename(path), dir_fd=partial.locate(path)[0])
                if found := partial.unpack(Piece(path, "link", 0, target)):
                    known.append(_known("unpacked", path, found))
        self._note(known)

    def _outside(self, path: bytes) -> bytes | None:
        """Return the target of a relative link that leads out of the tree."""
        with contextlib.suppress(OSError):
            target = os.readlink(os.path.join(self._partial, path))
            if os.path.normpath(os.path.join(os.path.dirname(path), target)).split(b"/")[0] == b"..":
                return target
        return None

    def _note(self, known: list[_Known]) -> None:
        with open(self._folder + b"/known", "ab") as file:
            data = marshal.dumps(known)
            file.write(len(data).to_bytes(8) + data)

    def _recall(self) -> Iterator[_Known]:
        """Yield what was noted. If the end was cut short, some files only count as not fetched."""
        with (
            contextlib.suppress(FileNotFoundError, EOFError, ValueError, TypeError),
            open(self._folder + b"/known", "rb") as file,
        ):
            while 0 < (size := int.from_bytes(file.read(8))) < 2**31:
                yield from marshal.loads(file.read(size))

    def written(self) -> list[WrittenFile]:
        known, written, prefixes = set(self._recall()), [], [b""] if self.exists else []
        while prefixes:
            prefix = prefixes.pop()
            for name, found in _listing(os.path.join(self.path, prefix)):
                if stat.S_ISDIR(found.st_mode):
                    prefixes += [] if name == b"__pycache__" else [prefix + name + b"/"]
                elif (kind := _kind(found)) and (
                    state := _known("unpacked", prefix + name, found)
                ) not in known:
                    written.append(WrittenFile(state[1], kind, *state[2:], ("fetched", *state[1:]) in known))
        return written

    def read(self, reads: list[FileRead]) -> list[bytes | Unreadable]:
        with Confined(self.path) as tree:
            return [_read(tree, read) for read in reads]

    def note_fetched(self, files: list[WrittenFile]) -> None:
        self._note([("fetched", file.path, file.size, file.modified_ns, file.changed_ns) for file in files])

    def delete_if_fetched(self) -> int:
        """Delete the tree, or else return how many of its files nobody has fetched."""
        if not (unfetched := sum(not file.fetched for file in self.written())):
            self.delete()
        return unfetched

    def delete(self) -> None:
        if self.exists:  # so that half a tree is never taken for a whole one
            os.rename(self.path, self._partial)
        shutil.rmtree(self._folder, ignore_errors=True)
        if os.path.exists(self._folder):  # the job may have made folders read-only
            for parent, folders, _ in os.walk(self._folder):
                for folder in (os.path.join(parent, name) for name in folders):
                    if not os.path.islink(folder):
                        os.chmod(folder, 0o700)
            shutil.rmtree(self._folder)


def latest_tree(trees: str, origin: bytes) -> tuple[str, str] | None:
    """Return the name of a recent job's tree of this project, if one is here, and the id of its snapshot."""
    jobs = job_folders(trees)
    for name in sorted(jobs, key=jobs.__getitem__, reverse=True)[:_BASES_TRIED]:
        if (source := Tree(trees, name).source()) and source[1] == origin:
            return name, source[0]
    return None


def serve(trees: str, name: str, request: TreeRequest) -> TreeAnswer:
    tree = Tree(trees, name)
    try:
        if request.act == "list":
            return TreeAnswer(files=tree.written())
        if request.act == "read":
            return TreeAnswer(data=tree.read(request.reads))
        if request.act == "delete-if-fetched":
            return TreeAnswer(unfetched=tree.delete_if_fetched())
        tree.delete() if request.act == "delete" else tree.note_fetched(request.files)
    except OSError as error:
        path = printable(readable(os.fsencode(error.filename or tree.path)))
        return TreeAnswer(problem=f"{path}: {error.strerror}")
    return TreeAnswer()


def forget_trees(trees: str, jobs: list[int]) -> None:
    """Delete the trees of jobs that were pruned while this node was away, unless they hold results."""
    for name, job in job_folders(trees).items():
        if job in jobs:
            serve(trees, name, TreeRequest("delete-if-fetched"))


def _known(why: str, path: bytes, found: os.stat_result) -> _Known:
    return why, path, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _listing(folder: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    """Yield what is in a folder, from which a running job may be deleting."""
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as listing:
        for entry in listing:
            with contextlib.suppress(FileNotFoundError):
                yield entry.name, entry.stat(follow_symlinks=False)


def _kind(found: os.stat_result) -> Kind | None:
    if stat.S_ISREG(found.st_mode):
        return "program" if found.st_mode & stat.S_IXUSR else "file"
    return "link" if stat.S_ISLNK(found.st_mode) else None


def _read(tree: Confined, read: FileRead) -> bytes | Unreadable:
    try:
        folder, name = tree.locate(read.path)
        if stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
            return os.readlink(name, dir_fd=folder)
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            return os.pread(descriptor, read.size, read.offset)
        finally:
            os.close(descriptor)
    except OSError as error:
        return Unreadable(error.strerror or str(error))
