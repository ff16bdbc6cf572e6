"""These are the steps that make a job ready to start on a node. Each runs with the rights of its user."""

from __future__ import annotations

import contextlib
import os

from msgspec.structs import replace

from hirsel.home.disk_use import short_disk
from hirsel.home.layout import Home
from hirsel.model import messages as m
from hirsel.model.errors import HirselError
from hirsel.model.jobs.spec import Command, Snapshot
from hirsel.model.snapshots import Part, Piece
from hirsel.node.files.login import login_environment
from hirsel.node.files.redirection import Redirection
from hirsel.snapshots.trees import Tree, latest_tree


class PrepareCommand(m.Message, tag="PrepareCommand"):
    folder: str
    command: Command


class UnpackPart(m.Message, tag="UnpackPart"):
    folder: str
    part: Part
    first: bool
    snapshot: Snapshot
    umask: int
    base: str | None = None
    """This is the folder of the tree that has the pieces which were only named."""


class Prepared(m.Message, tag="Prepared"):
    """With neither a command nor a problem, the job's tree has yet to be unpacked."""

    command: Command | None = None
    tree: bytes | None = None
    origin: bytes | None = None
    warning: str = ""
    problem: str | None = None
    base: tuple[str, str] | None = None
    """This is an earlier tree of the project to copy from: its folder, and the id of its snapshot."""
    stale: bool = False
    """That tree no longer has what a part named, so nothing of the part was unpacked."""
    disk_problem: str | None = None
    """The disk was full when the `problem` came, so the job is not to blame for it."""


def prepare(home: Home, order: PrepareCommand | UnpackPart) -> Prepared:
    tree = Tree(home.trees, order.folder)
    try:
        if isinstance(order, UnpackPart):
            pieces = order.part.pieces
            filled = Tree(home.trees, order.base).fill(pieces) if order.base else pieces
            return Prepared(stale=True) if filled is None else _unpack(tree, order, filled)
        if order.command.snapshot and not tree.exists:
            return Prepared(base=latest_tree(home.trees, order.command.snapshot.root))
        return _command(tree, order.command)
    except HirselError as error:
        return _failed(home, str(error))
    except OSError as error:
        return _failed(home, f"cannot prepare it in {home.trees}: {error.strerror}")


def _failed(home: Home, problem: str) -> Prepared:
    with contextlib.suppress(OSError):
        if disk := short_disk(home.logs):
            return Prepared(problem=problem, disk_problem=disk.problem)
    return Prepared(problem=problem)


def _command(tree: Tree, command: Command) -> Prepared:
    if command.clean_env and not command.container:  # an image has an environment of its own
        command = replace(command, env=login_environment() | {b"PWD": command.cwd} | command.env)
    if command.snapshot is None:
        return Prepared(command)
    origin = command.snapshot.root
    command, warnings = Redirection(origin, tree.path).apply(command)
    return Prepared(command, tree.path, origin if os.path.isdir(origin) else None, "; ".join(warnings[:3]))


def _unpack(tree: Tree, order: UnpackPart, pieces: list[Piece]) -> Prepared:
    try:
        if order.first:
            tree.begin()
        tree.unpack(pieces, order.umask)
        if order.part.next is None:
            tree.finish(order.snapshot.id, order.snapshot.root)
    except (OSError, HirselError) as error:
        with contextlib.suppress(OSError):
            tree.delete()
        cause = error.strerror if isinstance(error, OSError) else error
        raise HirselError(f"cannot unpack its snapshot in {os.fsdecode(tree.path)}: {cause}") from None
    return Prepared()
