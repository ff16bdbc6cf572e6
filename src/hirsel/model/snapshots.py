"""These types describe a snapshot of a project, and the files that a job wrote in its copy of one."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Kind = Literal["file", "program", "link", "folder", "ignored"]
"""A `program` is a file that may be executed. Of an `ignored` path, only the name is kept."""


class Entry(Struct, frozen=True, array_like=True, gc=False):
    """An entry is one path of a snapshot, relative to the top of the project."""

    path: bytes
    kind: Kind
    size: int = 0
    content: bytes = b""
    """This is a link's target, or the digests of a file's chunks, one after another."""


class FileRead(Struct, frozen=True, array_like=True):
    path: bytes
    offset: int
    size: int


class Piece(Struct, frozen=True, array_like=True, gc=False):
    """A piece is an entry on its way to be unpacked. A file has one for each of its chunks."""

    path: bytes
    kind: Kind
    offset: int = 0
    data: bytes = b""
    held: FileRead | None = None
    """An earlier snapshot that the node named has this chunk there, and `data` is only its digest."""


class Part(Struct, frozen=True):
    """A part is as many pieces of a snapshot as go in one message."""

    pieces: list[Piece]
    next: tuple[int, int] | None = None
    """The next part begins at this entry and this chunk of it."""


class WrittenFile(Struct, frozen=True, array_like=True, gc=False):
    """This is a file or a link that a job made or changed in its tree."""

    path: bytes
    kind: Kind
    size: int
    modified_ns: int
    changed_ns: int
    fetched: bool = False


class TreeRequest(Struct, frozen=True, omit_defaults=True):
    """This asks a node about the files that a job wrote there."""

    act: Literal["list", "read", "note-fetched", "delete-if-fetched", "delete"]
    reads: list[FileRead] = []
    files: list[WrittenFile] = []


class Unreadable(Struct, frozen=True):
    cause: str


class TreeAnswer(Struct, frozen=True, omit_defaults=True):
    files: list[WrittenFile] = []
    data: list[bytes | Unreadable] = []
    unfetched: int = 0
    """The tree was not deleted, since it has this many files that nobody fetched."""
    problem: str | None = None
